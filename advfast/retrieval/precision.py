"""The conventions of average precision, and the metrics that follow from counts per distance."""

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from advfast.errors import InputError
from advfast.retrieval.arrays import whole_number

Ties = Literal["index", "average"]
ConventionName = Literal["deephash", "hashnet", "all-relevant", "dcmh"]


@dataclass(frozen=True)
class Convention:
    """One meaning of average precision."""

    k: int | None = None
    ties: str = "index"
    name: str = "deephash"

    def __post_init__(self) -> None:
        for what, value, known in (
            ("ties", self.ties, get_args(Ties)),
            ("convention", self.name, get_args(ConventionName)),
        ):
            if value not in known:
                raise InputError(f"{what} must be one of {', '.join(known)}, not {value!r}")
        if self.k is not None:
            whole_number(self.k, "k", 1)

    def limits(self, size: int) -> tuple[int, int]:
        """The last rank and the last hit that count, in a database of `size` items."""
        k = size if self.k is None else min(int(self.k), size)
        if self.ties == "average" and k < size:
            raise InputError('ties="average" is defined for the whole ranking only; leave k out')
        return (size, k) if self.name == "dcmh" else (k, size)

    def score(self, sums: np.ndarray) -> np.ndarray:
        """AP from columns of summed precisions, their number and the relevant items."""
        total, hits, relevant = sums.T
        scores = ratio(total, relevant if self.name == "all-relevant" else hits)
        return np.where(hits > 0, scores, np.nan) if self.name == "hashnet" else scores

    def __str__(self) -> str:
        ties = "ties in index order" if self.ties == "index" else "ties averaged"
        dropped = "; queries without a hit dropped" if self.name == "hashnet" else ""
        if self.k is None:
            return f"whole ranking{dropped}; {ties}"
        if self.name == "dcmh":
            return f"dcmh: the first {self.k} relevant items at any rank; {ties}"
        divisor = "all relevant items" if self.name == "all-relevant" else "the hits in it"
        return f"{self.name}: top {self.k}, divided by {divisor}{dropped}; {ties}"


def ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """`part / whole` for a count `whole`, and 0 where there is nothing to count."""
    return part / np.maximum(whole, 1)


# H(n) - log(n + 1) - Euler's constant, for the n at which its series is not yet exact.
_SMALL = np.arange(1.0, 65.0)
_EXCESS = np.cumsum(1 / _SMALL) - 1 / _SMALL - np.log(_SMALL) - np.euler_gamma


def _harmonic_excess(n: np.ndarray) -> np.ndarray:
    x = 1 / (n + 1.0)
    square = x * x
    series = -x / 2 - square * (1 / 12 - square * (1 / 120 - square / 252))
    return np.where(n < len(_EXCESS), _EXCESS.take(n, mode="clip"), series)


def expected_sums(counts: np.ndarray) -> np.ndarray:
    """The columns that `Convention.score` takes, averaged over every order of the ties.

    Take n tied items, r of them relevant, after N items with R relevant. The j-th is relevant
    with probability r / n, and then has R + 1 + (j - 1)(r - 1) / (n - 1) hits on average, at
    rank N + j (McSherry and Najork, 2008). The sum over j is a difference of harmonic numbers.
    """
    hits = counts[..., 1]
    items = counts[..., 0] + hits
    where = np.nonzero(hits)
    n, r = items[where], hits[where]
    before, hits_before = items.cumsum(1)[where] - n, hits.cumsum(1)[where] - r
    # log1p keeps the digits that subtracting two harmonic numbers would lose.
    harmonic = np.log1p(n / (before + 1)) + _harmonic_excess(before + n) - _harmonic_excess(before)
    slope = ratio(r - 1, n - 1)
    terms = r * (slope + (hits_before + 1 - slope * (before + 1)) * harmonic / n)
    relevant = hits.sum(1)
    return np.column_stack([np.bincount(where[0], terms, len(counts)), relevant, relevant])


def by_radius(counts: np.ndarray) -> np.ndarray:
    """(2, bits + 1): precision and recall within each radius, summed over the queries."""
    hits, items = counts[..., 1].cumsum(1), counts.sum(2).cumsum(1)
    return np.stack([ratio(hits, items).sum(0), ratio(hits, hits[:, -1:]).sum(0)])
