"""What an attack may do to a query. Each turns a generator's scores into a valid query."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from advfast.data.pairs import Pairs
from advfast.errors import InputError
from advfast.ops import smooth_project
from advfast.ops.checks import clamp, in_unit_range
from advfast.ops.quantise import budget_levels, quantise
from advfast.retrieval.crossmodal.inputs import Batch, vectors
from advfast.retrieval.crossmodal.wording import FIXED, Wording

_WORD_DECAY = 0.2


class _Values:
    """A budget for queries that are tensors of real values."""

    apply: Any
    steepest: Any
    as_saved: Any

    def seen(self, x: Tensor) -> Tensor:
        """What a generator takes."""
        return x

    def noise(self, x: Tensor) -> Tensor:
        """The whole budget, spent in a random direction."""
        return self.as_saved(self.apply(x, self.steepest(torch.randn_like(x))), x)

    def perceptibility(self, adversarial: Tensor, clean: Tensor) -> Tensor:
        """PER of each sample: its root mean square change."""
        return (adversarial - clean).flatten(1).square().mean(1).sqrt()


def _floats(queries: Any, device: torch.device) -> Tensor:
    try:
        return torch.as_tensor(queries).to(device, torch.float32)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"the queries must be a tensor: {error}") from None


def _in_proportion(grad: Tensor) -> Tensor:
    # A sign would tie all the words.
    return grad / grad.abs().amax(1, keepdim=True).clamp(min=1e-30)


def regressed(gain: Tensor) -> Tensor:
    """Training regresses each word's gain on the direction of descent."""
    if gain.requires_grad:
        # Unanchored, every useful word's score would grow alike, and their order be lost.
        anchor = _WORD_DECAY * gain.detach()
        gain.register_hook(lambda grad: (_in_proportion(grad) + anchor) / len(anchor))
    return gain


@dataclass(frozen=True)
class Box(_Values):
    """Each entry moves by at most `eps`. Pixels and bags of words also stay in [0, 1]."""

    eps: float
    bounded: bool
    pixels: bool = False

    def __str__(self) -> str:
        return f"{budget_levels(self.eps)}/255" if self.pixels else f"{self.eps:g}"

    def checked(self, queries: Any, device: torch.device) -> Tensor:
        x = _floats(queries, device)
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
class Words(_Values):
    """At most `count` words are added to or removed from a bag of words."""

    count: int

    def __str__(self) -> str:
        return f"{self.count} word{'s' * (self.count > 1)}"

    def checked(self, queries: Any, device: torch.device) -> Tensor:
        x = _floats(queries, device)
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
        """Always spends the budget."""
        return self._flipped(x, regressed((1 - 2 * x) * scores), -math.inf)

    def steepest(self, grad: Tensor) -> Tensor:
        return _in_proportion(grad)

    def as_saved(self, adversarial: Tensor, x: Tensor) -> Tensor:
        return adversarial


@dataclass(frozen=True)
class Replacements:
    """At most `count` words of a string, or of a row of token ids, are replaced.

    Scores have a column for each of the wording's words, and a last one for all other words.
    """

    count: int
    wording: Wording

    def __str__(self) -> str:
        return f"{Words(self.count)} replaced"

    def checked(self, queries: Any, device: torch.device) -> Batch:
        return self.wording.checked(queries, device)

    def seen(self, x: Batch) -> Tensor:
        """Bags of words, on the CPU."""
        bags = torch.zeros(len(x), len(self.wording.words) + 2)
        return bags.scatter_(1, self.wording.columns(x) + 1, 1.0)[:, 1:]

    def ranked(self, x: Batch, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Each text's places from the lowest score up, and the new words from the highest down."""
        columns, scores = self.wording.columns(x), scores.detach().cpu()
        present = scores.gather(1, columns.clamp(min=0)).masked_fill(columns == FIXED, math.inf)
        values, places = present.sort(stable=True)
        most = max(int((columns != FIXED).sum(1).max()), 1)
        words = scores[:, :-1].argsort(descending=True, stable=True)
        return places.masked_fill(values == math.inf, FIXED)[:, :most], words

    def from_scores(self, x: Batch, scores: Tensor) -> Batch:
        places, words = self.ranked(x, scores)
        count = min(self.count, places.shape[1])
        words = words[:, torch.arange(count) % words.shape[1]]
        return self.wording.replaced(x, places[:, :count], words)

    def noise(self, x: Batch) -> Batch:
        return self.from_scores(x, torch.rand(len(x), len(self.wording.words) + 1))

    def perceptibility(self, adversarial: Batch, clean: Batch) -> Tensor:
        """The share of each text's words that are replaced."""
        changed = torch.tensor(list(map(len, self.wording.changes(clean, adversarial))))
        return changed / (self.wording.columns(clean) != FIXED).sum(1).clamp(min=1)

    def as_saved(self, adversarial: Batch, x: Batch) -> Batch:
        return adversarial


Budget = Box | Words | Replacements


def stored_budget(stored: dict[str, Any]) -> Budget:
    """From a budget's `asdict`."""
    if "wording" in stored:
        return Replacements(stored["count"], Wording(**stored["wording"]))
    return (Words if "count" in stored else Box)(**stored)


def box(modality: str, eps: float, bounded: bool, pixels: bool) -> Box:
    if pixels:
        return Box(budget_levels(eps) / 255, bounded=True, pixels=True)
    if not (0 < eps <= 1 if bounded else 0 < eps < math.inf):
        raise InputError(f"the {modality} eps must be above 0{' and at most 1' * bounded}: {eps}")
    return Box(eps, bounded)


def make_budget(pairs: Pairs, modality: str, eps: float, words: int | None = None) -> Box | Words:
    """For pixels or vectors."""
    if modality == "text" and words is not None:
        if not pairs.bag_of_words:
            raise InputError("words can only be changed in a bag of words, but these are features")
        return Words(words)
    bounded = modality == "text" and pairs.bag_of_words
    return box(modality, eps, bounded, pixels=vectors(pairs, modality) is None)
