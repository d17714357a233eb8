import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from advfast import native
from advfast.retrieval import HammingIndex, pack_codes
from advfast.retrieval.arrays import to_numpy
from tests.retrieval import oracle


def check_search(put, queries, database, ks, radius):
    index = HammingIndex(put(database))
    distances, ids = oracle.ranking(queries, database)
    for k in ks:
        found = index.search(put(queries), k)
        assert_array_equal(to_numpy(found[0]), distances[:, :k].astype(np.int32), strict=True)
        assert_array_equal(to_numpy(found[1]), ids[:, :k], strict=True)

    offsets, near, near_ids = map(to_numpy, index.radius_search(put(queries), radius))
    within = distances <= radius
    assert_array_equal(offsets, [0, *within.sum(1).cumsum()])
    assert_array_equal(near, distances[within])
    assert_array_equal(near_ids, ids[within])
    assert_array_equal(to_numpy(index.distances(put(queries))), oracle.distances(queries, database))


@settings(
    max_examples=12,
    deadline=None,
    derandomize=True,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    bits=st.integers(1, 200),
    size=st.integers(1, 1500),
    queries=st.integers(1, 3),
    flips=st.sampled_from([0.0, 0.05, 0.5]),
    share=st.floats(0, 1),
)
def test_search_matches_a_stable_sort(put, bits, size, queries, flips, share):
    codes = oracle.problem(size, queries, size, bits, flips=flips)[:2]
    check_search(put, *codes, [1 + int(share**2 * size)], int(share * bits))


@pytest.mark.parametrize("level", native.LEVELS)
@pytest.mark.parametrize("bits", [1, 16, 32, 33, 64, 96, 128, 512, 993, 4096])
@pytest.mark.parametrize(("queries", "flips"), [(2, 0.5), (2, 0.0), (37, 0.05)])
def test_search_across_tiles_and_threads(use_simd, use_threads, level, bits, queries, flips):
    use_simd(level)
    use_threads(2)
    size = 300_000 // (queries * -(-bits // 32)) + 1
    codes = oracle.problem(bits, queries, size, bits, flips=flips)[:2]
    check_search(np.asarray, *codes, [1, 7, size // 8, size // 2, size + 1], bits // 3)


@pytest.mark.parametrize("level", native.LEVELS)
@pytest.mark.parametrize(("bits", "size"), [(48, 1), (64, 1001), (8, 8192), (8, 8193), (4096, 512)])
def test_whole_rankings_of_a_small_database(use_simd, use_threads, level, bits, size):
    use_simd(level)
    use_threads(2)
    check_search(np.asarray, *oracle.problem(size, 20, size, bits)[:2], [size], bits)


def test_long_codes_at_the_greatest_distance(put):
    bits = 4096 if isinstance(put(np.ones(1)), np.ndarray) else 256  # the interpreter is slow
    database = np.ones((70, bits), np.int8)
    database[::2] = -1
    check_search(put, database[:1], database, [70], bits)


@pytest.mark.parametrize("level", native.LEVELS)
@pytest.mark.parametrize("k", [1, 50, 300])
def test_a_database_that_keeps_getting_nearer(use_simd, level, k):
    use_simd(level)
    queries = np.zeros((1, 128), bool)
    database = np.repeat(np.tri(128, dtype=bool)[::-1], 400, axis=0)
    check_search(np.asarray, queries, database, [k], 2)


@pytest.mark.parametrize("bits", [8, 24, 64, 256])
def test_bytes_and_distances_are_faiss(bits):
    faiss = pytest.importorskip("faiss")
    values = np.random.default_rng(0).standard_normal((3000, bits)).astype(np.float32)
    packed = np.empty((len(values), bits // 8), np.uint8)
    faiss.fvecs2bitvecs(faiss.swig_ptr(values), faiss.swig_ptr(packed), bits, len(values))
    assert_array_equal(pack_codes(values), packed, strict=True)

    theirs = faiss.IndexBinaryFlat(bits)
    theirs.add(HammingIndex(values).packed_codes())
    ours = HammingIndex(packed, packed=True)
    expected, ids = theirs.search(packed[:20], len(values))
    assert_array_equal(ours.search(packed[:20], len(values))[0], expected, strict=True)
    assert_array_equal(np.take_along_axis(ours.distances(packed[:20]), ids, 1), expected)
    offsets = theirs.range_search(packed[:20], bits // 2)[0]  # its radius is exclusive
    assert_array_equal(ours.radius_search(packed[:20], bits // 2 - 1)[0], offsets)


@pytest.mark.parametrize("bits", [8, 24, 45, 72, 4096])
@pytest.mark.parametrize("count", [0, 1, 16, 17])
def test_packed_queries_in_any_number_and_layout(bits, count):
    queries, database, *_ = oracle.problem(bits, 17, 200, bits)
    index = HammingIndex(pack_codes(database), packed=True, bits=bits)
    packed = pack_codes(queries)[:count]
    for form in (np.asarray, np.asfortranarray, torch.tensor):
        found = index.search(form(packed), 9)
        for part, expected in zip(found, oracle.ranking(queries, database), strict=True):
            assert type(part) is type(form(packed))
            assert_array_equal(part, expected[:count, :9])


def test_no_queries_find_nothing(put):
    index, none = HammingIndex(put(np.ones((5, 8)))), put(np.ones((0, 8)))
    assert [tuple(part.shape) for part in index.search(none, 3)] == [(0, 3), (0, 3)]
    assert [len(part) for part in index.radius_search(none, 3)] == [1, 0, 0]
    assert tuple(index.distances(none).shape) == (0, 5)


def test_answers_follow_the_queries(put):
    queries, database, query_labels, labels = oracle.problem(0, 2, 50, 16)
    index = HammingIndex(put(database), labels=labels)
    for given_as, kind in [(np.asarray, np.ndarray), (torch.tensor, torch.Tensor)]:
        codes = given_as(queries)
        results = [
            *index.search(codes, 3),
            *index.radius_search(codes, 3),
            index.distances(codes),
            index.average_precision(codes, query_labels),
            *index.precision_recall_at_k(codes, query_labels, [1, 2]),
            *index.precision_recall_by_radius(codes, query_labels),
            pack_codes(codes),
        ]
        assert {type(result) for result in results} == {kind}
    assert type(index.packed_codes()) is type(put(database))
