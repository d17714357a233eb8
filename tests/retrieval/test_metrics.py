import itertools
import math

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from advfast import native
from advfast.retrieval import (
    HammingIndex,
    average_precision,
    chance_map,
    mean_average_precision,
    precision_recall_at_k,
    precision_recall_by_radius,
)
from advfast.retrieval.arrays import to_numpy
from advfast.retrieval.precision import expected_sums
from tests.retrieval import oracle

CONVENTIONS = ("deephash", "hashnet", "all-relevant", "dcmh")


def close(found, expected):
    assert_allclose(to_numpy(found), expected, rtol=1e-11, atol=1e-14)


def check_metrics(put, problem, k):
    queries, database, query_labels, labels = problem
    index = HammingIndex(put(database), labels=put(labels))
    asked = put(queries), put(query_labels)
    ranked = oracle.ranked_relevance(*problem)
    for cutoff, convention in [(None, "deephash"), *((k, name) for name in CONVENTIONS)]:
        close(
            index.average_precision(*asked, k=cutoff, convention=convention),
            [oracle.average_precision(row, cutoff, convention) for row in ranked],
        )

    distances, relevant = oracle.distances(queries, database), oracle.relevance(*problem[2:])
    close(
        index.average_precision(*asked, ties="average"),
        list(map(oracle.tie_averaged_precision, distances, relevant)),
    )

    ks, total = [k, 1, k // 2 + 1], np.maximum(relevant.sum(1), 1)
    precision, recall = index.precision_recall_at_k(*asked, ks)
    close(precision, [ranked[:, :each].mean() for each in ks])
    close(recall, [(ranked[:, :each].sum(1) / total).mean() for each in ks])

    precision, recall = index.precision_recall_by_radius(*asked)
    assert len(precision) == len(recall) == index.bits + 1
    radii = np.linspace(0, index.bits, 9).astype(int).tolist()
    within = distances <= np.reshape(radii, (-1, 1, 1))
    hits = (within & relevant).sum(2)
    close(precision[radii], (hits / np.maximum(within.sum(2), 1)).mean(1))
    close(recall[radii], (hits / total).mean(1))


@settings(
    max_examples=10,
    deadline=None,
    derandomize=True,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    bits=st.integers(1, 100),
    size=st.integers(1, 1500),
    classes=st.sampled_from([None, 2, 21, 32, 70]),
    flips=st.sampled_from([0.0, 0.05, 0.5]),
    k=st.integers(1, 2000),
)
def test_metrics_match_the_definitions(put, bits, size, classes, flips, k):
    check_metrics(put, oracle.problem(size, 2, size, bits, classes, flips), k)


@pytest.mark.parametrize(("bits", "size", "classes"), [(20, 2100, None), (300, 4200, 40)])
def test_metrics_across_chunks(put, bits, size, classes):
    check_metrics(put, oracle.problem(0, 2, size, bits, classes, 0.1), 1100)


@pytest.mark.parametrize("level", native.LEVELS)
@pytest.mark.parametrize(
    ("queries", "size", "bits", "classes", "flips", "k"),
    [
        (3, 100_001, 1, None, 0.5, 60_000),
        (3, 100_001, 32, 21, 0.5, 50),
        (20, 16_384, 64, 2, 0.0, 9000),
        (20, 9000, 79, None, 0.01, 500),
        (20, 9000, 128, 1000, 0.02, 3100),
        (3, 9000, 512, 33, 0.5, 500),
        (3, 2000, 4096, 5, 0.1, 900),
    ],
)
def test_metrics_across_tiles(use_simd, level, queries, size, bits, classes, flips, k):
    use_simd(level)
    check_metrics(np.asarray, oracle.problem(1, queries, size, bits, classes, flips), k)


@pytest.mark.parametrize("level", native.LEVELS)
@pytest.mark.parametrize("queries", [3, 30])
def test_results_do_not_depend_on_the_thread_count(use_simd, use_threads, level, queries):
    use_simd(level)
    codes, database, query_labels, labels = oracle.problem(2, queries, 120_000, 48, 21, 0.2)
    index, results = HammingIndex(database, labels=labels), []
    for threads in (1, 2, 5):
        use_threads(threads)
        scores = [index.average_precision(codes, query_labels, k=k) for k in (None, 20_000)]
        results.append([*scores, *index.search(codes, 300), *index.search(codes, 20_000)])
    for other in results[1:]:
        for found, expected in zip(other, results[0], strict=True):
            assert_array_equal(found, expected)


@pytest.mark.parametrize("seed", range(8))
def test_tie_average_and_chance_are_means_over_every_order(seed):
    queries, database, query_labels, labels = oracle.problem(seed, 1, 6, 2, 2)
    orders = [list(order) for order in itertools.permutations(range(6))]
    ranked = [
        oracle.ranked_relevance(queries, database[o], query_labels, labels[o])[0] for o in orders
    ]
    assert mean_average_precision(
        queries, database, query_labels, labels, ties="average"
    ) == pytest.approx(np.mean([oracle.average_precision(row) for row in ranked]), abs=1e-14)

    relevant = oracle.relevance(query_labels, labels)[0]
    shuffled = np.mean([oracle.average_precision(relevant[order]) for order in orders])
    assert chance_map(query_labels, labels) == pytest.approx(shuffled, abs=1e-14)


def test_tie_average_keeps_its_digits_deep_in_a_ranking():
    counts = np.array([[[10**9, 0], [0, 3]]], np.int32)
    exact = math.fsum(hit / (10**9 + hit) for hit in (1, 2, 3))
    assert expected_sums(counts)[0, 0] == pytest.approx(exact, rel=1e-6)


def test_a_worked_example():
    # The first query ranks relevant, irrelevant, relevant, relevant. The second has no match.
    problem = [[0, 0, 0], [0, 0, 0]], np.tri(4, 3, -1), [7, 9], [7, 8, 7, 7]
    assert mean_average_precision(*problem) == pytest.approx((1 + 2 / 3 + 3 / 4) / 3 / 2)
    at_2 = [mean_average_precision(*problem, k=2, convention=name) for name in CONVENTIONS]
    assert at_2 == pytest.approx([1 / 2, 1, 1 / 6, (1 + 2 / 3) / 4])
    assert_array_equal(average_precision(*problem, k=2, convention="hashnet"), [1, np.nan])
    assert precision_recall_at_k(*problem, 2) == pytest.approx((1 / 4, 1 / 6))
    precision, recall = precision_recall_by_radius(*problem)
    assert_allclose(2 * precision, [1, 1 / 2, 2 / 3, 3 / 4])
    assert_allclose(2 * recall, [1 / 3, 1 / 3, 2 / 3, 1])
    assert mean_average_precision(*problem[:2], [9, 9], problem[3], convention="hashnet") == 0


def test_many_cutoffs_in_little_memory(monkeypatch):
    problem = oracle.problem(3, 9, 400, 16, 40)
    monkeypatch.setattr("advfast.retrieval.index._GATHERED", 200)
    ks = [3, 40, 101, 250, 9999]
    ranked = oracle.ranked_relevance(*problem)
    close(precision_recall_at_k(*problem, ks)[0], [ranked[:, :k].mean() for k in ks])


def test_more_queries_than_one_batch(put, monkeypatch):
    problem = oracle.problem(4, 5, 90, 12, 4)
    index = HammingIndex(put(problem[1]))
    monkeypatch.setattr(type(index._backend), "_batch_size", lambda *_: 2)
    check_metrics(put, problem, 10)
    assert_array_equal(index.search(problem[0], 90)[1], oracle.ranking(*problem[:2])[1])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 0.489836),
        ({"ties": "average"}, 0.489830),
        ({"k": 50}, 0.591640),
        ({"k": 50, "convention": "hashnet"}, 0.637022),
        ({"k": 50, "convention": "all-relevant"}, 0.316075),
        ({"k": 50, "convention": "dcmh"}, 0.543179),
    ],
)
def test_learned_hmdb51_codes(real_data, options, expected):
    names = ("test_hash", "database_hash", "test_label", "database_label")
    arrays = [np.load(real_data / "hmdb51-codes" / f"{name}.npy") for name in names]
    assert mean_average_precision(*arrays, **options) == pytest.approx(expected, abs=5e-7)
