"""Whether an attack's failure on a victim says anything about that victim."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from scipy.stats import binom
from torch import Tensor

from advfast.evasion.objective import Objective
from advfast.models.ensemble import Surrogate
from advfast.ops.seeds import seeded
from advfast.training import ranks
from advfast.transfer.attacks.searches import searched
from advfast.transfer.evaluation.passes import Make

NOISE, SURROGATE = "it does no better than noise", "it fails on its own surrogate"
_SAMPLE, _PIECE, _STEPS = 32, 8, 10
_LEVEL = 0.05
_AS_GOOD = 0.75  # of what a few steps of PGD win


def mostly_fails(hits: Tensor, when_clean: Tensor) -> bool:
    """On the images that were not successes before the attack."""
    return bool(2 * (hits & ~when_clean).sum() < (~when_clean).sum())


def beats(hits: Tensor, control: Tensor) -> bool:
    """A one-sided sign test over the images on which the two differ."""
    gained, lost = int((hits & ~control).sum()), int((control & ~hits).sum())
    return bool(binom.cdf(lost, gained + lost, 0.5) < _LEVEL)


@dataclass
class Sample:
    """Makes images as `make` does, and keeps a few from all over a set of `count`."""

    make: Make
    count: int
    kept: dict[int, Tensor] = field(default_factory=dict)

    def __call__(self, rows: Sequence[int], clean: Tensor) -> Tensor:
        images, every = self.make(rows, clean), -(-self.count // _SAMPLE)
        for row, *pair in zip(rows, clean, images, strict=True):
            if row % every == 0:
                self.kept[row] = torch.stack(pair)
        return images

    @torch.no_grad()
    def fails_on(
        self, model: Surrogate, classes: Tensor, targeted: bool, eps: float, seed: int
    ) -> bool:
        """Whether it mostly fails there, and by its own fault: PGD does clearly better."""
        objective, rows, counts = Objective(model, targeted=targeted), list(self.kept), [0, 0, 0]

        def won(images: Tensor, own: Tensor) -> Tensor:
            return objective.margin(objective.logits(images), own) < 0

        with ranks.together():
            for piece in (rows[start : start + _PIECE] for start in range(0, len(rows), _PIECE)):
                clean, made = torch.stack([self.kept[row] for row in piece]).unbind(1)
                own = classes[piece].to(clean.device)
                with seeded(seed, clean.device):
                    open_ = ~won(clean, own)
                    ours = by_pgd = open_ & won(made, own)
                    if (left := open_ & ~ours).any():
                        steps = searched(
                            "pgd", objective, clean[left], own[left], eps, _STEPS, seed
                        )
                        by_pgd = ours.index_put((left,), won(steps, own[left]))
                counts = [
                    n + int(x.sum()) for n, x in zip(counts, (open_, ours, by_pgd), strict=True)
                ]
        possible, wins, reachable = map(sum, zip(*ranks.gather(counts), strict=True))
        return 2 * wins < possible and wins < _AS_GOOD * reachable
