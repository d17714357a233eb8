"""Replace a hashing script's MAP function with one import, and get the same number.

    python examples/hashing_map.py

Scripts disagree on what a cutoff means. `calc_map` takes the first k relevant items at any rank,
which advfast calls "dcmh"; docs/hamming.md has the other conventions.
"""

import time

import torch

from advfast.retrieval import mean_average_precision


def calc_map(queries, database, query_labels, labels, k=None):
    """The loop that most cross-modal hashing scripts have in some form."""
    total = 0.0
    for code, wanted in zip(queries, query_labels, strict=True):
        distances = (len(code) - database @ code) / 2
        relevant = (labels @ wanted > 0)[distances.argsort(stable=True)]
        ranks = relevant.nonzero()[:k, 0] + 1
        if len(ranks):
            total += (torch.arange(1, len(ranks) + 1) / ranks).mean().item()
    return total / len(queries)


def main(queries: int = 200, database: int = 20_000, bits: int = 48) -> list[tuple[float, float]]:
    labels = (torch.rand(queries + database, 24) < 0.1).float()
    codes = (labels @ torch.randn(24, bits) + torch.randn(len(labels), bits)).sign()
    arrays = codes[:queries], codes[queries:], labels[:queries], labels[queries:]

    scores = []
    for k in (None, 50):
        start = time.perf_counter()
        before = calc_map(*arrays, k=k)
        middle = time.perf_counter()
        after = mean_average_precision(*arrays, k=k, convention="dcmh")
        end = time.perf_counter()
        print(f"k={k}: {before:.6f} in {middle - start:.3f} s, {after:.6f} in {end - middle:.3f} s")
        scores.append((before, after))
    return scores


if __name__ == "__main__":
    main()
