"""`CosineIndex`: real-valued embeddings, ranked by cosine in pieces of bounded size."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from advfast.errors import InputError
from advfast.ops.precision import ieee_fp32
from advfast.retrieval.arrays import Array, to_numpy, whole_number
from advfast.retrieval.packing import check_labels
from advfast.retrieval.precision import expected_sums, ratio

_PIECE = 1 << 24  # cosines in memory at once
_GROUPS = 1 << 17  # groups of ties that are scored at once, which then fit the cache


def _unit(embeddings: Array, name: str) -> Tensor:
    x = torch.as_tensor(embeddings).detach().float()
    if x.dim() != 2 or not x.numel():
        raise InputError(f"{name} must have the shape (N, width), not {tuple(x.shape)}")
    peak = x.abs().amax(1, keepdim=True)
    if not peak.isfinite().all():
        raise InputError(f"{name} must be finite")
    x = x / peak.clamp(min=torch.finfo().tiny)  # so that no square overflows or vanishes
    return x.div_(x.norm(dim=1, keepdim=True).clamp(min=1))


class CosineIndex:
    """(N, width) embeddings, with class ids (N,) or multi-hot labels (N, classes).

    Scores are expectations over all orders of tied items, so the database's order does not count.
    """

    def __init__(self, embeddings: Array, *, labels: Array) -> None:
        self._items = _unit(embeddings, "database embeddings")
        labels, self._classes = check_labels(labels, "database labels", len(self._items))
        # A row for each class, so that a query reads only its own.
        self._labels = np.ascontiguousarray(self._plain(labels).T)

    def __len__(self) -> int:
        return len(self._items)

    def search(self, queries: Array, k: int) -> tuple[Tensor, Tensor]:
        """The cosines and ids of the nearest items, each (Q, min(k, N))."""
        k = min(whole_number(k, "k", 1), len(self))
        cosines, ids = zip(*(piece.topk(k) for piece in self._cosines(queries)), strict=True)
        return torch.cat(cosines), torch.cat(ids)

    def scores(
        self, queries: Array, labels: Array, ks: Sequence[int] = (1, 5, 10)
    ) -> tuple[float, list[float]]:
        """MAP, and for each k the share of queries with a relevant item among their top k."""
        ks = [whole_number(k, "k", 1) for k in ks]
        labels, classes = check_labels(labels, "query labels", len(queries))
        if classes != self._classes:
            raise InputError("the query labels must have the form of the database's")
        rows = (row for piece in self._cosines(queries) for row in piece.cpu().numpy())
        sums, waiting, widest = np.zeros(1 + len(ks)), [], 0
        for cosines, own in zip(rows, self._plain(labels), strict=True):
            relevant = self._labels == own if classes is None else self._labels[own].any(0)
            waiting.append(_counts(cosines, relevant))
            widest = max(widest, len(waiting[-1]))
            if len(waiting) * widest >= _GROUPS:
                sums, waiting, widest = sums + _summed(waiting, ks), [], 0
        if waiting:
            sums += _summed(waiting, ks)
        mean_precision, *recall = (sums / len(queries)).tolist()
        return mean_precision, recall

    def _plain(self, labels: Array) -> np.ndarray:
        return to_numpy(labels).ravel() if self._classes is None else to_numpy(labels) > 0

    def _cosines(self, queries: Array) -> Iterator[Tensor]:
        queries = _unit(queries, "query embeddings").to(self._items.device)
        if (width := queries.shape[1]) != self._items.shape[1]:
            raise InputError(f"queries have {width} values, and items {self._items.shape[1]}")
        for piece in queries.split(max(_PIECE // len(self), 1)):
            with ieee_fp32(), torch.autocast(piece.device.type, enabled=False):
                cosines = piece @ self._items.T
            yield cosines


def _counts(cosines: np.ndarray, relevant: np.ndarray) -> np.ndarray:
    """(groups, 2): other and relevant items, nearest first. Each odd group is one set of ties.

    Only values are sorted, which is many times faster than finding their order.
    """
    levels, hits = np.unique(cosines.compress(relevant), return_counts=True)
    others = cosines.compress(~relevant)
    others.sort()
    edges = np.empty(2 * len(levels) + 2, np.int64)
    edges[0], edges[-1] = 0, len(others)
    edges[1:-1:2] = edges[2:-1:2] = below = others.searchsorted(levels)
    if len(others):
        (tied,) = np.nonzero(others.take(below, mode="clip") == levels)
        edges[2 * tied + 2] = others.searchsorted(levels[tied], "right")
    counts = np.zeros((len(edges) - 1, 2), np.int64)
    counts[:, 0], counts[1::2, 1] = np.diff(edges), hits
    return counts[::-1]


def _summed(queries: list[np.ndarray], ks: Sequence[int]) -> np.ndarray:
    """AP and recall at each k, summed over the queries' counts."""
    counts = np.zeros((len(queries), max(2, *map(len, queries)), 2), np.int64)
    for padded, own in zip(counts, queries, strict=True):
        padded[: len(own)] = own
    precisions, relevant, _ = expected_sums(counts).T
    before, (others, hits) = counts[:, 0, :1], counts[:, 1].T[:, :, None]
    # The chance that the first relevant item's group has shown only other items by each rank.
    drawn = np.arange(min(max(ks, default=1), counts.sum((1, 2)).max())) - before
    miss = np.where(drawn < 0, 1, ratio(np.maximum(others - drawn, 0), others + hits - drawn))
    found = (1 - miss.cumprod(1)) * (hits > 0)
    recall = found[:, np.minimum(ks, found.shape[1]).astype(int) - 1].sum(0)
    return np.array([ratio(precisions, relevant).sum(), *recall])
