"""MAP against NumPy's radix sort, and search against both of faiss's modes, on the CPU."""

import functools
import itertools
import os
import statistics
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from advfast.bench.plain import numpy_map
from advfast.retrieval import HammingIndex, mean_average_precision, pack_codes

faiss = pytest.importorskip("faiss")

QUERIES, SIZE, BITS = 2100, 183_321, 32
CODES = ("correlated", "uniform")


@functools.cache
def nus_wide(kind):
    """Real labels, with ±1 codes that are a noisy projection of them or that ignore them."""
    if not os.environ.get("ADVFAST_DATA"):
        pytest.skip("ADVFAST_DATA is not set")
    rng = np.random.default_rng(0)
    labels = np.load(Path(os.environ["ADVFAST_DATA"], "nuswide", "labels.npz"))["labels"]
    labels = rng.permutation(labels)[: QUERIES + SIZE].astype(np.float32)
    values = rng.standard_normal((len(labels), BITS))
    if kind == "correlated":
        values = labels @ rng.standard_normal((labels.shape[1], BITS)) + 0.5 * values
    codes = np.sign(values).astype(np.float32)
    parts = codes[:QUERIES], codes[QUERIES:], labels[:QUERIES], labels[QUERIES:]
    return tuple(map(torch.from_numpy, parts))


@pytest.mark.parametrize("name", ["advfast", "advfast, ties averaged", "numpy"])
@pytest.mark.parametrize("kind", CODES)
def test_map(measure, kind, name):
    problem = nus_wide(kind)
    work = {
        "advfast": lambda: mean_average_precision(*problem),
        "advfast, ties averaged": lambda: mean_average_precision(*problem, ties="average"),
        "numpy": lambda: numpy_map(*problem),
    }[name]
    group = f"MAP, {QUERIES:,} x {SIZE:,}, {BITS} bits, {kind}"
    score = measure(group, name, work, rounds=1 if name == "numpy" else 9, device="cpu")
    tolerance = 1e-3 if "averaged" in name else 1e-6
    assert score == pytest.approx(mean_average_precision(*problem), abs=tolerance)


def uniform(count, bits, seed):
    return np.random.default_rng(seed).integers(0, 256, (count, bits // 8), np.uint8)


def searchers(database):
    found = {"advfast": HammingIndex(database, packed=True)}
    for name, use_heap in [("faiss heap", True), ("faiss counting", False)]:
        found[name] = faiss.IndexBinaryFlat(8 * database.shape[1])
        found[name].use_heap = use_heap
        found[name].add(database)
    return found


@pytest.mark.parametrize("name", ["advfast", "faiss heap", "faiss counting"])
@pytest.mark.parametrize("case", ["million", *CODES])
def test_search(measure, case, name):
    if case == "million":
        queries, database, k = uniform(1000, 64, 0), uniform(1_000_000, 64, 1), 100
    else:
        queries, database, k = *(pack_codes(codes.numpy()) for codes in nus_wide(case)[:2]), 5000
    indexes = searchers(database)
    group = f"Top {k:,}, {len(queries):,} x {len(database):,}, {8 * queries.shape[1]} bits, {case}"
    found = measure(group, name, lambda: indexes[name].search(queries, k), rounds=5, device="cpu")
    assert np.array_equal(found[0], indexes["advfast"].search(queries, k)[0])


def best_seconds(index, queries, k, budget=0.06):
    """The fastest run within a budget that outlasts the other library's spinning threads.

    There are at least two, since the first to need a large output pays for fresh memory.
    """
    times, end = [], time.perf_counter() + budget
    while (start := time.perf_counter()) < end or len(times) < 2:
        index.search(queries, k)
        times.append(time.perf_counter() - start)
    return min(times)


@pytest.mark.parametrize("size", [1000, 100_000])
def test_search_grid(capsys, size):
    """Speed-up over the faster faiss mode, for each length, number of queries and k."""
    ks, ratios = (1, 100, min(size, 5000)), []
    lines = [f"\n{size:,} codes\n{'bits':>5}{'queries':>9}" + "".join(f"{f'k={k}':>9}" for k in ks)]
    for bits, count in itertools.product((16, 32, 64, 128, 256, 512), (1, 10, 100, 10_000)):
        ours, *modes = searchers(uniform(size, bits, 1)).values()
        queries = uniform(count, bits, 0)
        for k in ks:
            mine = best_seconds(ours, queries, k)
            peers = modes
            if count > 100:  # a sample shows which mode is faster; the other takes minutes
                sampled = [best_seconds(mode, queries[:128], k) for mode in modes]
                peers = [modes[np.argmin(sampled)]]
            ratios.append(min(best_seconds(peer, queries, k) for peer in peers) / mine)
        lines.append(f"{bits:5}{count:9}" + "".join(f"{r:8.1f}x" for r in ratios[-len(ks) :]))
    with capsys.disabled():
        print(*lines, sep="\n")
        print(f"geometric mean {statistics.geometric_mean(ratios):.1f}x, least {min(ratios):.1f}x")


@pytest.mark.parametrize("job", ["top 100", "MAP, 21 labels", "MAP, class ids"])
def test_ten_million(measure, job):
    """The peak includes the packed copy."""
    size, rng = 10_000_000, np.random.default_rng(0)
    codes = rng.integers(0, 2, (size, 64), bool)
    labels = rng.integers(0, 100, size) if "ids" in job else rng.integers(0, 2, (size, 21), bool)

    def work():
        if job == "top 100":
            return HammingIndex(codes).search(codes[:100], 100)[0][:, 0].max() == 0
        return mean_average_precision(codes[:100], codes, labels[:100], labels) > 0

    assert measure(f"100 x {size:,}, 64 bits, {job}", "advfast", work, rounds=1, device="cpu")
