"""Logits from whatever a classifier returns."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from advfast.errors import InputError

_KEYS = ("logits", "logit", "out", "output", "scores", "probs", "probabilities")
_SQUASHES = ("softmax", "log_softmax", "sigmoid", "special_softmax", "special_expit")
_LEAST = 1e-36  # a probability whose logarithm still has a finite gradient

Network = Callable[[Tensor], Any]
Place = tuple[int | str, ...]


class _LastSquash(TorchFunctionMode):
    """Keeps what went into the last softmax or sigmoid, and what came out."""

    before: Tensor | None = None
    after: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if args and getattr(func, "__name__", "") in _SQUASHES:
            self.before, self.after = args[0], result
        return result


@dataclass(frozen=True)
class Output:
    """Where a model's scores lie in its result, and what they are."""

    place: Place = ()
    width: int = 0
    kind: Literal["logits", "probabilities", "log-probabilities"] = "logits"
    # Probabilities round to 0 and 1, and then have no gradient, so their logits are taken instead.
    squashed: bool = False

    @property
    def classes(self) -> int:
        return max(self.width, 2)

    def logits(self, network: Network, x: Tensor) -> Tensor:
        """(N, classes). A single score is that of class 1 against class 0."""
        if self.squashed:
            with _LastSquash() as last:
                scores = self._scores(network(x), len(x))
            if last.before is not None and last.before.numel() == scores.numel():
                return _both_classes(last.before.reshape(scores.shape))
        else:
            scores = self._scores(network(x), len(x))
        if self.kind == "logits":
            return _both_classes(scores)
        scores = scores.float()
        if self.kind == "probabilities":
            scores = torch.cat([1 - scores, scores], 1) if self.width == 1 else scores
            scores = scores.clamp(min=_LEAST).log()
        # Logits lie around 0, which the cosine loss relies on.
        return scores - scores.nan_to_num(neginf=0).mean(1, keepdim=True)

    def _scores(self, result: Any, count: int) -> Tensor:
        for key in self.place:
            result = _items(result)[key]
        shape = (count, self.width)
        return result if result.shape == shape else result.reshape(shape)


def _both_classes(logits: Tensor) -> Tensor:
    return logits if logits.shape[1] > 1 else torch.cat([-logits, logits], 1) / 2


@torch.no_grad()
def find_output(name: str, model: nn.Module, x: Tensor, result: Any) -> Output:
    """How to read `model`, whose `result` for the batch `x` is given."""
    place, scores = _choose(name, model, result, len(x))
    output = Output(place, scores.numel() // len(x))
    scores = output._scores(result, len(x)).float()
    if ((scores >= 0) & (scores <= 1)).all():
        if output.width == 1:  # a logit would leave [0, 1] on wilder inputs
            wild = [output._scores(model(gain * (x - 0.5)), len(x)) for gain in (-50, 50)]
            sums_to_one = not any(((p < 0) | (p > 1)).any() for p in wild)
        else:
            sums_to_one = bool(((scores.sum(1) - 1).abs() < 1e-3).all())
        output = replace(output, kind="probabilities" if sums_to_one else "logits")
    elif output.width > 1 and (scores.logsumexp(1).abs() < 1e-4).all():
        output = replace(output, kind="log-probabilities")
    else:
        return output
    with _LastSquash() as last:
        scores = output._scores(model(x), len(x))
    if last.after is None or last.after.numel() != scores.numel():
        return output
    after = last.after.reshape(scores.shape)
    return replace(output, squashed=torch.equal(after, scores) or torch.equal(after.log(), scores))


def _items(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple | list):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    names = getattr(value, "__slots__", None) or getattr(value, "__dict__", ())
    return {name: getattr(value, name, None) for name in names}


def _tensors(value: Any, place: Place = ()) -> Iterator[tuple[Place, Tensor]]:
    if isinstance(value, Tensor):
        yield place, value
    elif len(place) < 3:
        for key, item in _items(value).items():
            yield from _tensors(item, (*place, key))


def _choose(name: str, model: nn.Module, result: Any, count: int) -> tuple[Place, Tensor]:
    tensors = dict(_tensors(result))
    rows = {
        place: x
        for place, x in tensors.items()
        if x.is_floating_point() and x.shape[:1] == (count,) and x.squeeze().dim() <= 2
    }
    for key in _KEYS:
        if named := [place for place in rows if place and str(place[-1]).lower() == key]:
            return named[0], rows[named[0]]
    widths = {place: x.numel() // count for place, x in rows.items()}
    # Features go into a linear layer, and logits come out of one.
    linear = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    final = {layer.out_features for layer in linear} - {layer.in_features for layer in linear}
    found = set(widths.values())
    found = found & final or found - {1} or found
    if len(found) != 1:
        shapes = ", ".join(f"{x.dtype} {tuple(x.shape)}" for x in tensors.values())
        raise InputError(
            f"cannot tell the logits of {name}, which for {count} images returns"
            f" {shapes or type(result).__name__}: have it return (N, classes) logits"
        )
    return next((place, rows[place]) for place in rows if widths[place] in found)


def check_finite(name: str, logits: Tensor) -> None:
    """Refuse NaN and infinite logits. -inf may mask a class, so long as one is left."""
    largest = logits.detach().amax(1)
    if largest.isnan().any():
        raise FloatingPointError(f"{name} gave NaN logits")
    if largest.isinf().any():
        raise InputError(f"{name} gave infinite logits, so it has no prediction")
