"""Retrieval metrics in one call. To score several query sets, keep a `HammingIndex`.

Codes and labels take the forms that `HammingIndex` describes, as do `packed`, `bits` and
`threshold`. Two items are relevant to each other when they share a label.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from advfast.retrieval.arrays import Array
from advfast.retrieval.index import HammingIndex
from advfast.retrieval.packing import check_labels
from advfast.retrieval.precision import ConventionName, Ties


def mean_average_precision(
    query_codes: Array,
    database_codes: Array,
    query_labels: Array,
    database_labels: Array,
    *,
    k: int | None = None,
    ties: Ties = "index",
    convention: ConventionName = "deephash",
    packed: bool = False,
    bits: int | None = None,
    threshold: float | None = None,
) -> float:
    """The mean over queries of the mean precision at each relevant item, by Hamming distance.

    Args:
        k: the cutoff, capped at the database size; None scores the whole ranking.
        ties: "index" ranks equal distances in database order. "average" is the expectation over
            all their orders, for the whole ranking only.
        convention: what a cutoff means. A query without a hit scores 0 unless it is dropped.
            "deephash": the top k, divided by the hits in it.
            "hashnet": the same, with queries that have no hit dropped.
            "all-relevant": the top k, divided by all relevant items.
            "dcmh": the first k relevant items, at any rank.
    """
    index = HammingIndex(
        database_codes, packed, labels=database_labels, bits=bits, threshold=threshold
    )
    return index.mean_average_precision(
        query_codes, query_labels, k=k, ties=ties, convention=convention
    )


def average_precision(
    query_codes: Array,
    database_codes: Array,
    query_labels: Array,
    database_labels: Array,
    *,
    k: int | None = None,
    ties: Ties = "index",
    convention: ConventionName = "deephash",
    **code_format: Any,
) -> Array:
    """The float64 terms of `mean_average_precision`, (Q,). A dropped query's is NaN."""
    index = HammingIndex(database_codes, labels=database_labels, **code_format)
    return index.average_precision(query_codes, query_labels, k=k, ties=ties, convention=convention)


def precision_recall_at_k(
    query_codes: Array,
    database_codes: Array,
    query_labels: Array,
    database_labels: Array,
    k: int | Sequence[int],
    **code_format: Any,
) -> tuple[Any, Any]:
    """Mean precision and recall of the top k: floats for one k, arrays for several."""
    index = HammingIndex(database_codes, labels=database_labels, **code_format)
    return index.precision_recall_at_k(query_codes, query_labels, k)


def precision_recall_by_radius(
    query_codes: Array,
    database_codes: Array,
    query_labels: Array,
    database_labels: Array,
    **code_format: Any,
) -> tuple[Array, Array]:
    """Mean precision and recall within each Hamming radius, each (bits + 1,)."""
    index = HammingIndex(database_codes, labels=database_labels, **code_format)
    return index.precision_recall_by_radius(query_codes, query_labels)


def chance_map(query_labels: Array, database_labels: Array) -> float:
    """The expected whole-ranking MAP of a random order: that of codes which are all tied."""
    query_labels, _ = check_labels(query_labels, "query labels")
    database_labels, _ = check_labels(database_labels, "database labels")
    query_codes, database_codes = (
        np.broadcast_to(False, (len(labels), 1)) for labels in (query_labels, database_labels)
    )
    return mean_average_precision(
        query_codes, database_codes, query_labels, database_labels, ties="average"
    )
