"""What an attack may do to a query. Each turns a direction in [-1, 1] into a valid query."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from advfast.data.pairs import Pairs
from advfast.errors import InputError
from advfast.ops import smooth_project
from advfast.ops.checks import clamp, in_unit_range
from advfast.ops.quantise import budget_levels, quantise
from advfast.retrieval.crossmodal.inputs import vectors

_WORD_DECAY = 0.2


@dataclass(frozen=True)
class Box:
    """Each entry moves by at most `eps`. Pixels and bags of words also stay in [0, 1]."""

    eps: float
    bounded: bool
    pixels: bool = False

    def __str__(self) -> str:
        return f"{budget_levels(self.eps)}/255" if self.pixels else f"{self.eps:g}"

    def checked(self, x: Tensor) -> Tensor:
        if not x.isfinite().all():
            raise InputError("queries must be finite")
        return in_unit_range("queries", x) if self.bounded else x

    def apply(self, x: Tensor, direction: Tensor) -> Tensor:
        moved = x.add(direction, alpha=self.eps)
        if self.pixels:  # with no budget of its own, this is the clamp below in one pass
            return smooth_project(moved, x, 1.0, sigma=None)
        return clamp(moved, 0.0, 1.0) if self.bounded else moved

    def from_scores(self, x: Tensor, scores: Tensor) -> Tensor:
        return self.apply(x, scores.tanh())

    def steepest(self, grad: Tensor) -> Tensor:
        return grad.sign()

    def as_saved(self, adversarial: Tensor, x: Tensor) -> Tensor:
        return quantise(adversarial, x, self.eps) / 255 if self.pixels else adversarial


@dataclass(frozen=True)
class Words:
    """At most `count` words are added to or removed from a bag of words."""

    count: int

    def __str__(self) -> str:
        return f"{self.count} word{'s' * (self.count > 1)}"

    def checked(self, x: Tensor) -> Tensor:
        if not ((x == 0) | (x == 1)).all():
            raise InputError("a bag of words must hold only 0 and 1")
        return x

    def _flipped(self, x: Tensor, gain: Tensor, threshold: float) -> Tensor:
        """Flips the words that gain most. The gradient goes straight through to `gain`."""
        best = gain.topk(min(self.count, x.shape[1]))
        flips = torch.zeros_like(x).scatter(1, best.indices, (best.values > threshold).to(x.dtype))
        return x + (1 - 2 * x) * (flips + (gain - gain.detach()))

    def apply(self, x: Tensor, direction: Tensor) -> Tensor:
        return self._flipped(x, (1 - 2 * x) * direction, 0)

    def from_scores(self, x: Tensor, scores: Tensor) -> Tensor:
        """Always spends the budget. Training regresses the scores on the direction of descent."""
        gain = (1 - 2 * x) * scores
        if gain.requires_grad:
            # Unanchored, every useful word's score would grow alike, and their order be lost.
            anchor = _WORD_DECAY * gain.detach()
            gain.register_hook(lambda grad: (self.steepest(grad) + anchor) / len(x))
        return self._flipped(x, gain, -math.inf)

    def steepest(self, grad: Tensor) -> Tensor:
        # A sign would tie all the words.
        return grad / grad.abs().amax(1, keepdim=True).clamp(min=1e-30)

    def as_saved(self, adversarial: Tensor, x: Tensor) -> Tensor:
        return adversarial


Budget = Box | Words


def make_budget(pairs: Pairs, modality: str, eps: float, words: int | None = None) -> Budget:
    if modality == "text" and words is not None:
        if not pairs.bag_of_words:
            raise InputError("words can only be changed in a bag of words, but these are features")
        if words < 1:
            raise InputError(f"words must be at least 1, not {words}")
        return Words(words)
    if vectors(pairs, modality) is None:
        return Box(budget_levels(eps) / 255, bounded=True, pixels=True)
    bounded = modality == "text" and pairs.bag_of_words
    if not (0 < eps <= 1 if bounded else 0 < eps < math.inf):
        raise InputError(f"the {modality} eps must be above 0{' and at most 1' * bounded}: {eps}")
    return Box(eps, bounded)
