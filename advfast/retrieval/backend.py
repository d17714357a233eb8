"""The packed database and queries, and the C++ kernels that run on them."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from advfast.native import extension, on_live_threads
from advfast.retrieval.arrays import Array, is_tensor, kind, to_numpy

BLOCK = 64
"""The database is (blocks, words, BLOCK) int32; see csrc/hamming/hamming.h."""
UNITS = {32: "int32", 8: "uint8"}
"""The dtype of packed bits, by width: words for the kernels, and bytes for users."""


@dataclass
class Database:
    codes: Array
    size: int
    bits: int
    labels: Array | None = None
    classes: int | None = None
    """The width of multi-hot labels; None for class ids."""
    host_copy: "Database | None" = None

    @property
    def class_ids(self) -> bool:
        return self.classes is None


class Queries(NamedTuple):
    """Rows of int32 words."""

    codes: Array
    labels: Array


class Host:
    """The C++ kernels. Each method that takes queries takes one of `batches`."""

    xp: Any = np
    device: Any = "cpu"
    pack_elements = 1 << 17
    """Input is packed in pieces of this size, which stay in cache across the checks."""

    def adopt(self, array: Array) -> Array:
        return to_numpy(array)

    def empty(self, shape: int | tuple[int, ...], dtype: str) -> Array:
        return np.empty(shape, dtype)

    def zero_words(self, shape: tuple[int, int, int]) -> Array:
        """Zeros that start on a cache line, so that no vector load spans two."""
        size = shape[0] * shape[1] * shape[2]
        spare = np.zeros(size + 16, np.int32)
        return spare[-spare.ctypes.data % 64 // 4 :][:size].reshape(shape)

    def widen(self, chunk: Array) -> Array:
        """A piece of input that this backend can read; 16-bit floats become 32-bit ones."""
        if chunk.itemsize < 4 and kind(chunk) == "f":
            chunk = on_live_threads(chunk.float) if is_tensor(chunk) else chunk.astype(np.float32)
        return self.adopt(chunk)

    def pack(self, values: Array, threshold: float, unit: int = 32) -> Array:
        """Rows of one of `UNITS`, with a bit set where a value is above `threshold`."""
        rows, width = values.shape
        count = -(-width // unit)
        # Whole units let one flat call pack every row, several times faster than by axis.
        bits = (np.zeros if width % unit else np.empty)((rows, unit * count), bool)
        if values.dtype == bool and not threshold:
            bits[:, :width] = values  # a comparison would widen them first
        else:
            np.greater(values, threshold, out=bits[:, :width])
        return np.packbits(bits, bitorder="little").view(UNITS[unit]).reshape(rows, count)

    def to_bytes(self, words: Array, bits: int) -> Array:
        """Rows of words as contiguous rows of `ceil(bits / 8)` bytes."""
        out = self.empty((len(words), -(-bits // 8)), "uint8")
        out[...] = words.view(self.xp.uint8)[:, : out.shape[1]]
        return out

    def batches(self, database: Database, count: int) -> Iterator[slice]:
        """Slices of the queries, small enough that Ctrl-C works and scratch memory is bounded."""
        step = self._batch_size(database)
        return (slice(start, min(count, start + step)) for start in range(0, count, step))

    def _batch_size(self, database: Database) -> int:
        words = database.codes.size + (0 if database.labels is None else database.labels.size)
        return min(max(16, (1 << 28) // words), (1 << 17) // database.bits)

    def distances(self, database: Database, codes: Array, out: Array) -> None:
        extension.hamming_distances(*_pairs(database, codes), out, _threads())

    def count_within(self, database: Database, codes: Array, radius: int) -> Array:
        out = np.empty(len(codes), np.int64)
        extension.hamming_count_within(*_pairs(database, codes), radius, out, _threads())
        return out

    def nearest(
        self,
        database: Database,
        codes: Array,
        radius: int,
        offsets: Array,
        distances: Array,
        ids: Array,
    ) -> None:
        """Fill `offsets[q]:offsets[q + 1]` of both outputs with query q's nearest items."""
        pairs = _pairs(database, codes)
        extension.hamming_nearest(*pairs, radius, offsets, distances, ids, _threads())

    def search_few(self, database: Database, queries: Any, k: int) -> tuple[Array, Array] | None:
        """A search in one native call, if `queries` are a few packed rows in a NumPy array."""
        return extension.hamming_search_few(
            database.codes, database.size, database.bits, queries, k, _threads()
        )

    def count(self, database: Database, queries: Queries) -> np.ndarray:
        """(queries, bits + 1, 2): the irrelevant and the relevant items at each distance."""
        out = np.empty((len(queries.codes), database.bits + 1, 2), np.int32)
        extension.hamming_count(*_labelled_pairs(database, queries), out, _threads())
        return out

    def sum_precisions(
        self, database: Database, queries: Queries, max_rank: int, max_hits: int
    ) -> np.ndarray:
        """(queries, 3): the precisions at the hits within both limits, summed; the number of
        those hits; the number of relevant items."""
        out = np.empty((len(queries.codes), 3))
        pairs = _labelled_pairs(database, queries)
        extension.hamming_sum_precisions(*pairs, max_rank, max_hits, out, _threads())
        return out


HOST = Host()


def _pairs(database: Database, codes: Array) -> tuple[Array, int, int, Array]:
    return database.codes, database.size, database.bits, codes


def _labelled_pairs(
    database: Database, queries: Queries
) -> tuple[Array, int, int, Array, Array, Array, bool]:
    return *_pairs(database, queries.codes), database.labels, queries.labels, database.class_ids


def _threads() -> int:
    """torch's thread count where torch is in use, or else 0 for OpenMP's."""
    torch = sys.modules.get("torch")
    return torch.get_num_threads() if torch else 0
