"""Retrieval by brute force, straight from the definitions."""

import numpy as np


def distances(queries, database):
    return np.array([((query > 0) != (database > 0)).sum(1) for query in queries])


def relevance(query_labels, database_labels):
    if query_labels.ndim == 1:
        return query_labels[:, None] == database_labels
    return query_labels.astype(float) @ database_labels.T.astype(float) > 0


def ranking(queries, database):
    matrix = distances(queries, database)
    ids = np.argsort(matrix, axis=1, kind="stable")
    return np.take_along_axis(matrix, ids, 1), ids


def ranked_relevance(queries, database, query_labels, database_labels):
    _, ids = ranking(queries, database)
    return np.take_along_axis(relevance(query_labels, database_labels), ids, 1)


def average_precision(relevant, k=None, convention="deephash"):
    """Of one ranked list of booleans."""
    ranks = np.flatnonzero(relevant) + 1
    precisions = np.arange(1, len(ranks) + 1) / ranks
    if k is not None:
        precisions = precisions[:k] if convention == "dcmh" else precisions[ranks <= k]
    if len(precisions) == 0:
        return np.nan if convention == "hashnet" else 0.0
    return precisions.sum() / (len(ranks) if convention == "all-relevant" else len(precisions))


def tie_averaged_precision(distance, relevant):
    """Each rank's expected contribution, added one by one."""
    total, items, hits = 0.0, 0, 0
    for value in np.unique(distance):
        n, r = (distance == value).sum(), relevant[distance == value].sum()
        earlier = np.arange(n)
        expected_hits = hits + 1 + earlier * (r - 1) / max(n - 1, 1)
        total += (r / n * expected_hits / (items + 1 + earlier)).sum()
        items, hits = items + n, hits + r
    return total / max(hits, 1)


def problem(seed, queries, size, bits, classes=None, flips=0.5):
    """±1 codes near a few centres, with class ids or multi-hot labels over `classes`."""
    rng = np.random.default_rng(seed)
    centres = rng.random((3, bits)) < 0.5
    centres[1] = ~centres[0]
    count = queries + size
    codes = centres[rng.integers(0, 3, count)] ^ (rng.random((count, bits)) < flips)
    codes = codes.astype(np.int8) * 2 - 1
    if classes is None:
        labels = rng.integers(-2, 3, count) + (rng.integers(0, 2, count) << 40)
    else:
        labels = rng.random((count, classes)) < 0.6 / classes**0.5
    return codes[:queries], codes[queries:], labels[:queries], labels[queries:]
