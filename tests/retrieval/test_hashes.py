import numpy as np
import pytest
import torch

from advfast.errors import InputError
from advfast.retrieval import HammingIndex, mean_average_precision

HASHES = np.random.default_rng(0).integers(0, 2**64, 40, dtype=np.uint64)


def distances(hashes):
    return [[(int(a) ^ int(b)).bit_count() for b in hashes] for a in hashes[:3]]


FORMS = {
    "uint64": lambda x: x,
    "a column": lambda x: x[:, None],
    "int64": lambda x: x.view(np.int64),
    "big-endian": lambda x: x.astype(">u8"),
    "tensor": lambda x: torch.from_numpy(x.view(np.int64)),
    "list": lambda x: x.tolist(),
    "signed list": lambda x: x.view(np.int64).tolist(),
    "words": lambda x: x.view(np.uint32).reshape(-1, 2),
    "bytes": lambda x: x.view(np.uint8).reshape(-1, 8),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_one_integer_each(form):
    for database, queries in ((form(HASHES), HASHES[:3]), (HASHES, form(HASHES[:3]))):
        assert HammingIndex(database, packed=True).distances(queries).tolist() == distances(HASHES)


@pytest.mark.parametrize("bits", [12, 48, 100])
def test_other_lengths(bits):
    hashes = [(int(x) << 64 | int(x)) % 2**bits for x in HASHES]
    index = HammingIndex(hashes if bits > 64 else np.array(hashes), packed=True, bits=bits)
    assert index.distances(hashes[:3]).tolist() == distances(hashes)
    with pytest.raises(InputError, match="bits"):
        HammingIndex([2**bits, 1], packed=True, bits=bits)


@pytest.mark.parametrize("shape", [(-1,), (-1, 1), (-1, 2)])
@pytest.mark.parametrize("dtype", [np.int64, np.uint64, np.int32])
def test_hashes_are_never_read_as_signs(shape, dtype):
    with pytest.raises(InputError, match="packed=True"):
        HammingIndex(HASHES.view(dtype).reshape(shape))


@pytest.mark.parametrize("dtype", ["i1", "u1", "i4", "u4", ">i4", "u8", "f4"])
def test_labels_of_any_type(dtype):
    ids = np.arange(40) % 3

    def score(labels, database):
        return mean_average_precision(HASHES[:9], HASHES, labels[:9], database, packed=True)

    for labels in (ids, np.eye(3, dtype=int)[ids]):
        given = labels.astype(dtype)
        assert score(given, torch.from_numpy(labels).int()) == score(ids, ids)
        assert score(labels.tolist(), given) == score(ids, ids)
