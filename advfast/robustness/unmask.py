"""A model's gradient through whatever hides it (BPDA; Athalye et al. 2018)."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from advfast.models.classifier import FrozenClassifier
from advfast.torch_internals import sets_grad_mode

_STEPS = {"round", "floor", "ceil", "trunc", "sign", "detach"}
_CASTS = {"to", "type", "byte", "short", "int", "long"}


class _StraightThrough(TorchFunctionMode):
    """Steps and casts to integers get the identity's gradient, and `no_grad` does nothing.

    It keeps each differentiable result of the given `shape`.
    """

    def __init__(self, shape: tuple[int, int]) -> None:
        super().__init__()
        self.shape = shape
        self.scores: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if sets_grad_mode(func):
            return None
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        x = args[0] if args and isinstance(args[0], Tensor) and args[0].requires_grad else None
        if x is not None and name.endswith("_") and name[:-1] in _STEPS:
            func(x.data, *args[1:], **kwargs)
            return x
        result = func(*args, **kwargs)
        if not isinstance(result, Tensor):
            return result
        if x is not None and (name in _STEPS or (name in _CASTS and not result.requires_grad)):
            result = result.detach() + (x - x.detach())
        if result.requires_grad and result.shape == self.shape:
            self.scores.append(result)
        return result


@dataclass(frozen=True)
class Unmasked:
    """A surrogate for `model`: its plain module, cut off before anything saturates its scores."""

    model: FrozenClassifier

    def __call__(self, images: Tensor) -> Tensor:
        normalised = self.model.normalise(images).contiguous()
        with _StraightThrough((len(images), self.model.classes)) as seen:
            logits = self.model.through(self.model.source, normalised)
        # The first scores whose best class is, in every row, one of the model's best.
        best = logits.detach() == logits.detach().amax(1, keepdim=True)
        alike = (x for x in seen.scores if best.gather(1, x.argmax(1, keepdim=True)).all())
        return next(alike, logits)
