import numpy as np
import pytest
import scipy.sparse
import torch
from numpy.testing import assert_array_equal

from advfast.errors import InputError
from advfast.retrieval import HammingIndex, chance_map, mean_average_precision, pack_codes
from advfast.retrieval.arrays import to_numpy
from tests.retrieval import oracle

QUERIES, DATABASE, QUERY_LABELS, LABELS = PROBLEM = oracle.problem(0, 9, 130, 45, 5)
EXPECTED = np.mean([oracle.average_precision(row) for row in oracle.ranked_relevance(*PROBLEM)])


def raw(codes):
    return codes * np.random.default_rng(0).uniform(0.1, 9, codes.shape)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def packed(codes):
    return np.packbits(codes > 0, axis=1, bitorder="little")


FORMS = {
    "bool": lambda x: x > 0,
    "0/1 bytes": lambda x: (x > 0).astype(np.uint8),
    "0/1 floats": lambda x: (x > 0).astype(np.float32),
    "float16": lambda x: x.astype(np.float16),
    "big-endian": lambda x: x.astype(">f8"),
    "lists": lambda x: x.tolist(),
    "fortran": np.asfortranarray,
    "reversed": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "read-only": read_only,
    "bfloat16": lambda x: torch.tensor(x).bfloat16(),
    "requires grad": lambda x: torch.tensor(x).float().requires_grad_(),
    "strided tensor": lambda x: torch.tensor(x).repeat_interleave(2, 1)[:, ::2],
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_form_gives_one_map(form):
    assert mean_average_precision(*map(form, PROBLEM)) == pytest.approx(EXPECTED, abs=1e-14)


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint8", "int64", "float16", "bfloat16", "float32", "float64"]
)
def test_packing_strided_tensors(put, dtype):
    values = raw(DATABASE) if "float" in dtype else DATABASE > 0
    tensor = torch.as_tensor(put(values)).to(getattr(torch, dtype)).T.contiguous().T
    assert_array_equal(to_numpy(pack_codes(tensor)), packed(DATABASE), strict=True)


@pytest.mark.parametrize("bits", [45, 48, 64])
def test_packing_more_rows_than_one_piece(bits):
    values = np.random.default_rng(bits).standard_normal((7001, bits))
    assert_array_equal(pack_codes(values), packed(values), strict=True)


def test_tiny_and_infinite_values_keep_their_sign(put):
    values = np.array([[1e-300, -1e-300, np.inf, -np.inf, 0.0, -0.0, 1e-45, 1.0]])
    assert to_numpy(pack_codes(put(values))).tolist() == [[0b11000101]]


def test_packed_codes_and_thresholds(put):
    labels = put(QUERY_LABELS), put(LABELS)
    for convert, options in [
        (packed, {"packed": True}),
        (packed, {"packed": True, "bits": 45}),
        (lambda x: 1 / (1 + np.exp(-raw(x))), {"threshold": 0.5}),
        (lambda x: (x > 0) * np.uint8(255), {"threshold": 0}),
    ]:
        codes = put(convert(QUERIES)), put(convert(DATABASE))
        assert mean_average_precision(*codes, *labels, **options) == pytest.approx(EXPECTED)


def test_queries_may_differ_in_form_from_the_database(put):
    expected = oracle.distances(QUERIES, DATABASE)
    index = HammingIndex(put(packed(DATABASE)), packed=True, bits=45)
    assert_array_equal(index.distances(QUERIES, packed=False), expected)
    assert_array_equal(to_numpy(index.packed_codes()), packed(DATABASE))
    assert_array_equal(
        HammingIndex(put(DATABASE)).distances(packed(QUERIES), packed=True), expected
    )


def test_class_ids_in_every_form():
    query_ids, ids = QUERY_LABELS.argmax(1), LABELS.argmax(1)
    one_hot = mean_average_precision(QUERIES, DATABASE, np.eye(5)[query_ids], np.eye(5)[ids])
    for form in (np.uint8, np.float32, lambda x: x[:, None], torch.tensor, lambda x: x - 2**62):
        assert mean_average_precision(QUERIES, DATABASE, form(query_ids), form(ids)) == one_hot


def test_one_positive_query_is_not_mistaken_for_sigmoid_output():
    assert HammingIndex([[1, 1, -1]]).distances([[0.3, 0.9, 0.2]]).tolist() == [[1]]


def test_the_index_keeps_no_view_of_its_input():
    codes = packed(DATABASE[:64, :32])
    index = HammingIndex(codes, packed=True)
    codes[:] = 0
    assert_array_equal(index.packed_codes(), packed(DATABASE[:64, :32]))


def with_last(array, value):
    array = array.astype(float)
    array.flat[-1] = value
    return array


IDS = {"query_labels": np.arange(9), "database_labels": np.arange(130)}
PACKED = {"query_codes": packed(QUERIES), "database_codes": packed(DATABASE)}
MISTAKES = [
    ({"database_codes": with_last(DATABASE, np.nan)}, "database codes contain NaN"),
    ({"query_codes": with_last(QUERIES, np.nan)}, "query codes contain NaN"),
    ({"database_codes": DATABASE * 0.4 + 0.5}, "database codes .* sigmoid .* threshold"),
    ({"query_codes": QUERIES * 0.4 + 0.5}, "query codes .* sigmoid"),
    (PACKED, "packed=True"),
    ({"query_codes": packed(QUERIES)}, "6 bits each, but 45 .* packed=True"),
    ({"database_codes": packed(DATABASE).astype(int)}, "packed=True"),
    ({"packed": True}, "must be uint8"),
    ({**PACKED, "packed": True, "bits": 64}, "6 bytes each, but 64 bits"),
    ({**PACKED, "packed": True, "bits": 42}, "beyond the first 42"),
    ({"query_codes": QUERIES[:, :44]}, "44 bits each, but 45"),
    ({"query_codes": QUERIES[0]}, r"code\[None\]"),
    ({"database_codes": np.ones((130, 4097))}, "1 to 4,096"),
    ({"database_codes": DATABASE[:, :0]}, "0 bits"),
    ({"database_codes": DATABASE[:0], "database_labels": LABELS[:0]}, "database is empty"),
    ({"query_codes": QUERIES[:0], "query_labels": QUERY_LABELS[:0]}, "no queries"),
    ({"database_labels": LABELS[1:]}, "129 database labels for 130 codes"),
    ({"query_labels": QUERY_LABELS.T.copy()}, "5 query labels for 9 codes; are they transposed"),
    ({"query_labels": QUERY_LABELS[:, :4]}, "over 4 classes, but .* over 5"),
    ({"query_labels": np.arange(9)}, "query labels are class ids, but"),
    ({"database_labels": with_last(LABELS, np.nan)}, "database labels contain NaN"),
    ({"database_labels": with_last(LABELS, 0.1)}, "must be 0 and 1"),
    ({"database_labels": with_last(LABELS, 3)}, "must be 0 and 1"),
    ({**IDS, "query_labels": with_last(np.arange(9), 0.5)}, "whole numbers"),
    ({**IDS, "query_labels": with_last(np.arange(9), np.nan)}, "query labels contain NaN"),
    ({"database_codes": DATABASE * 1j}, "real numbers"),
    ({"k": 0}, "k must be at least 1"),
    ({"k": 2.5}, "k must be a whole number"),
    ({"k": 5, "ties": "average"}, "whole ranking only"),
    ({"ties": "random"}, "ties must be one of index, average"),
    ({"convention": "best"}, "convention must be one of deephash"),
    ({"threshold": float("nan")}, "threshold must be finite"),
]


@pytest.mark.parametrize(("change", "message"), MISTAKES, ids=[text for _, text in MISTAKES])
@pytest.mark.parametrize("put", ["portable", "triton"], indirect=True)
def test_mistakes_are_named(put, change, message):
    names = ("query_codes", "database_codes", "query_labels", "database_labels")
    arguments = dict(zip(names, PROBLEM, strict=True)) | change
    with pytest.raises(InputError, match=message):
        mean_average_precision(
            **{key: put(value) if key in names else value for key, value in arguments.items()}
        )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: HammingIndex([]), "empty"),
        (lambda: HammingIndex([[1, 0], [1]]), "rectangular"),
        (lambda: HammingIndex(np.broadcast_to(True, (2**31, 8))), "limit is 2,000,000,000"),
        (lambda: HammingIndex(DATABASE).mean_average_precision(QUERIES, QUERY_LABELS), "labels="),
        (lambda: HammingIndex(DATABASE).radius_search(QUERIES, -1), "radius must be at least 0"),
        (lambda: chance_map(["cat"], ["dog"]), "real numbers"),
        (lambda: chance_map(QUERY_LABELS, scipy.sparse.csr_array(LABELS)), "dense .* csr_array"),
    ],
)
def test_other_mistakes_are_named(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_a_mistake_is_found_in_any_piece_of_a_large_database():
    codes = np.ones((20_000, 32), np.float32)
    codes[10_000, 0] = 0.5
    with pytest.raises(InputError, match="sigmoid"):
        HammingIndex(codes)
    codes[-1, -1] = -1
    assert len(HammingIndex(codes)) == 20_000
    codes[15_000, 3] = np.nan
    with pytest.raises(InputError, match="NaN"):
        HammingIndex(codes)
