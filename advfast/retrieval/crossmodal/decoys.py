"""The adversarial label that ReGeNet steers a query to."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advfast.retrieval.crossmodal.losses import row_shares


class Decoys(nn.Module):
    """A few classes, of which each query gets the one whose codes lie farthest from its own.

    Each decoy is a direction that the generators must learn, so a few are learnt sooner than all.
    """

    def __init__(self, classes: int, count: int, aim: int | None = None) -> None:
        super().__init__()
        self.fixed = aim is not None or not classes
        self.affinity = nn.Buffer(torch.zeros(classes, classes))
        self.chosen = nn.Buffer(
            torch.arange(min(count, classes)) if aim is None else torch.tensor([aim])
        )

    def choose(self, codes: Tensor, labels: Tensor) -> None:
        """Choose the decoys greedily, to lie as far as they can from the training rows."""
        if self.fixed:
            return
        centres = F.normalize(row_shares(labels.T) @ codes)
        self.affinity.copy_(centres @ centres.T)
        costs = self._costs(labels)
        lowest, taken = torch.full_like(costs[:, :1], torch.inf), torch.zeros_like(costs[0])
        for slot in range(len(self.chosen)):
            self.chosen[slot] = best = (costs.minimum(lowest).sum(0) + taken).argmin()
            lowest, taken[best] = lowest.minimum(costs[:, best, None]), torch.inf

    def _costs(self, labels: Tensor) -> Tensor:
        # Affinities lie in [-1, 1], so a query's own classes always come last.
        return row_shares(labels) @ self.affinity + 6 * labels

    def forward(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        """A one-hot label that is disjoint from `labels`, and its columns for the decoys alone.

        A query that has every decoy gets another class, and one that has every class gets none.
        """
        if self.fixed:
            slots = torch.ones(len(labels), len(self.chosen), device=labels.device)
            return torch.zeros_like(labels).float().index_fill(1, self.chosen, 1), slots
        costs = self._costs(labels)
        costs[:, self.chosen] -= 3
        classes = torch.arange(labels.shape[1], device=labels.device)
        adversarial = ((classes == costs.argmin(1, keepdim=True)) & ~labels).float()
        return adversarial, adversarial[:, self.chosen]
