"""`HammingIndex`: a packed database, searched and scored without a sort."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from advfast.errors import InputError
from advfast.retrieval import packing
from advfast.retrieval.arrays import Array, in_kind, is_tensor, to_numpy, whole_number
from advfast.retrieval.backend import BLOCK, HOST, Database, Queries
from advfast.retrieval.dispatch import backend_of
from advfast.retrieval.precision import (
    Convention,
    ConventionName,
    Ties,
    by_radius,
    expected_sums,
    ratio,
)

# The label words gathered at once to read the hits off a search.
_GATHERED = 1 << 20


class HammingIndex:
    """Binary codes, packed once. Items at one distance always come in index order.

    Args:
        codes: (N, bits) of ±1, 0/1, bool or raw outputs: a bit is set where a value is above 0.
            The index lives on their device.
        packed: whether `codes` are bytes, low bit first, as in faiss, or one integer each.
            Queries are then packed too, unless a call says otherwise.
        labels: class ids, (N,) or (N, 1), or multi-hot (N, classes). The metrics need them.
        bits: the length of packed codes that do not fill their last byte.
        threshold: replaces the 0 above, for the queries too: 0.5 for sigmoid outputs.

    Results are tensors where the queries are tensors, and NumPy arrays otherwise.
    """

    def __init__(
        self,
        codes: Array,
        packed: bool = False,
        *,
        labels: Array | None = None,
        bits: int | None = None,
        threshold: float | None = None,
    ) -> None:
        codes, bits = packing.check_codes(codes, "database codes", packed, bits)
        size, classes = len(codes), None
        if size == 0:
            raise InputError("the database is empty")
        if size > packing.MAX_SIZE:
            raise InputError(f"the database has {size:,} codes; the limit is {packing.MAX_SIZE:,}")
        self._backend = backend_of(codes)
        self._packed, self._threshold = packed, threshold
        self._given = codes.new_empty(0) if is_tensor(codes) else None
        if labels is not None:
            labels, classes = packing.check_labels(labels, "database labels", size)
            labels = packing.encode_labels(labels, "database labels", self._backend, database=True)
        words = self._encode(codes, bits, packed, database=True)
        self._database = Database(words, size, bits, labels, classes)

    def __len__(self) -> int:
        return self._database.size

    def __repr__(self) -> str:
        return f"HammingIndex({len(self):,} codes of {self.bits} bits on {self._backend.device})"

    @property
    def bits(self) -> int:
        return self._database.bits

    def packed_codes(self) -> Array:
        """The database as uint8 (N, ceil(bits / 8)), which faiss's binary indexes take."""
        blocks = self._database.codes
        rows = self._backend.empty((len(blocks), BLOCK, blocks.shape[1]), "int32")
        rows[...] = blocks.swapaxes(1, 2)
        rows = rows.reshape(-1, blocks.shape[1])[: len(self)]
        return in_kind(self._backend.to_bytes(rows, self.bits), self._given)

    def search(self, queries: Array, k: int, *, packed: bool | None = None) -> tuple[Array, Array]:
        """The int32 distances and int64 ids of the nearest items, each (Q, min(k, N))."""
        k = min(whole_number(k, "k", 1), self._database.size)
        if (self._packed if packed is None else packed) and self._backend is HOST:
            found = HOST.search_few(self._database, queries, k)
            if found is not None:
                return found
        distances, ids = self._top(self._query_codes(queries, packed), k)
        return in_kind(distances, queries), in_kind(ids, queries)

    def radius_search(
        self, queries: Array, radius: int, *, packed: bool | None = None
    ) -> tuple[Array, Array, Array]:
        """`offsets`, `distances` and `ids` of the items at `radius` or nearer, nearest first.

        Query q's items are `ids[offsets[q]:offsets[q + 1]]`.
        """
        radius = min(whole_number(radius, "radius", 0), self.bits)
        codes, backend = self._query_codes(queries, packed), self._backend
        counts = backend.empty(len(codes) + 1, "int64")
        counts[0] = 0
        for rows in backend.batches(self._database, len(codes)):
            counts[1:][rows] = backend.count_within(self._database, codes[rows], radius)
        offsets = counts.cumsum(0)
        distances, ids = self._nearest(codes, radius, offsets, int(offsets[-1]))
        return in_kind(offsets, queries), in_kind(distances, queries), in_kind(ids, queries)

    def distances(self, queries: Array, *, packed: bool | None = None) -> Array:
        """The int32 distance matrix, (Q, N)."""
        codes = self._query_codes(queries, packed)
        out = self._backend.empty((len(codes), len(self)), "int32")
        for rows in self._backend.batches(self._database, len(codes)):
            self._backend.distances(self._database, codes[rows], out[rows])
        return in_kind(out, queries)

    def average_precision(
        self,
        queries: Array,
        labels: Array,
        *,
        k: int | None = None,
        ties: Ties = "index",
        convention: ConventionName = "deephash",
        packed: bool | None = None,
    ) -> Array:
        """Each query's AP, as `advfast.retrieval.average_precision` defines it."""
        scores = self._scores(queries, labels, Convention(k, ties, convention), packed)
        return in_kind(scores, queries)

    def mean_average_precision(
        self,
        queries: Array,
        labels: Array,
        *,
        k: int | None = None,
        ties: Ties = "index",
        convention: ConventionName = "deephash",
        packed: bool | None = None,
    ) -> float:
        """MAP, as `advfast.retrieval.mean_average_precision` defines it."""
        scores = self._scores(queries, labels, Convention(k, ties, convention), packed)
        kept = scores[~np.isnan(scores)]
        return float(kept.mean()) if len(kept) else 0.0

    def precision_recall_at_k(
        self, queries: Array, labels: Array, k: int | Sequence[int], *, packed: bool | None = None
    ) -> tuple[Any, Any]:
        """Mean precision and recall of the top k: floats for one k, arrays for several."""
        single = np.ndim(k) == 0
        given: Any = [k] if single else k
        ks = np.array([min(whole_number(each, "k", 1), len(self)) for each in given], np.int64)
        if len(ks) == 0:
            raise InputError("k is empty")
        batches = self._labelled(queries, labels, packed)
        precision, recall = _mean((self._at_k(batch, ks) for batch in batches), len(queries))
        if single:
            return precision.item(), recall.item()
        return in_kind(precision, queries), in_kind(recall, queries)

    def precision_recall_by_radius(
        self, queries: Array, labels: Array, *, packed: bool | None = None
    ) -> tuple[Array, Array]:
        """Mean precision and recall within each radius from 0 to `bits`.

        A query that retrieves nothing has precision 0.
        """
        batches = self._labelled(queries, labels, packed)
        sums = (by_radius(self._backend.count(self._database, batch)) for batch in batches)
        precision, recall = _mean(sums, len(queries))
        return in_kind(precision, queries), in_kind(recall, queries)

    def _encode(self, codes: Array, bits: int, packed: bool, *, database: bool) -> Array:
        name = "database codes" if database else "query codes"
        if packed:
            return packing.encode_bytes(codes, name, bits, self._backend, database=database)
        return packing.encode_values(codes, name, self._threshold, self._backend, database=database)

    def _query_codes(self, queries: Array, packed: bool | None) -> Array:
        packed = self._packed if packed is None else packed
        codes, bits = packing.check_codes(queries, "query codes", packed, self.bits)
        return self._encode(codes, bits, packed, database=False)

    def _labelled(self, queries: Array, labels: Array, packed: bool | None) -> Iterator[Queries]:
        database = self._database
        if database.labels is None:
            raise InputError("metrics need the database's labels: HammingIndex(codes, labels=...)")
        codes = self._query_codes(queries, packed)
        if len(codes) == 0:
            raise InputError("there are no queries")
        labels, classes = packing.check_labels(labels, "query labels", len(codes))
        if classes != database.classes:
            ours, theirs = (
                "class ids" if width is None else f"multi-hot over {width} classes"
                for width in (classes, database.classes)
            )
            raise InputError(f"query labels are {ours}, but database labels are {theirs}")
        words = packing.encode_labels(labels, "query labels", self._backend, database=False)
        for rows in self._backend.batches(database, len(codes)):
            yield Queries(codes[rows], words[rows])

    def _nearest(self, codes: Array, radius: int, offsets: Array, size: int) -> tuple[Array, Array]:
        backend = self._backend
        distances, ids = backend.empty(size, "int32"), backend.empty(size, "int64")
        for rows in backend.batches(self._database, len(codes)):
            bounds = offsets[rows.start : rows.stop + 1]
            backend.nearest(self._database, codes[rows], radius, bounds, distances, ids)
        return distances, ids

    def _top(self, codes: Array, k: int) -> tuple[Array, Array]:
        backend, size = self._backend, len(codes) * k
        offsets = backend.xp.arange(0, size + 1, k, device=backend.device)
        distances, ids = self._nearest(codes, self.bits, offsets, size)
        return distances.reshape(-1, k), ids.reshape(-1, k)

    def _scores(
        self, queries: Array, labels: Array, convention: Convention, packed: bool | None
    ) -> np.ndarray:
        backend, database = self._backend, self._database
        limits = convention.limits(len(self))
        sums = [
            expected_sums(backend.count(database, batch))
            if convention.ties == "average"
            else backend.sum_precisions(database, batch, *limits)
            for batch in self._labelled(queries, labels, packed)
        ]
        return convention.score(np.concatenate(sums))

    def _at_k(self, batch: Queries, ks: np.ndarray) -> np.ndarray:
        """(2, len(ks)): precision and recall, summed over the queries."""
        hits = np.empty((len(batch.codes), len(ks)))
        # The largest k takes a counting pass, which also finds the number of relevant items.
        # One search serves all the others that fit in memory.
        searched = (ks < ks.max()) & (ks * batch.labels.shape[1] <= _GATHERED)
        for k in np.unique(ks[~searched]):
            sums = self._backend.sum_precisions(self._database, batch, int(k), len(self))
            hits[:, ks == k] = sums[:, 1:2]
        if searched.any():
            hits[:, searched] = self._searched_hits(batch, ks[searched])
        return np.stack([hits.sum(0) / ks, ratio(hits, sums[:, 2:]).sum(0)])

    def _searched_hits(self, batch: Queries, ks: np.ndarray) -> np.ndarray:
        database, k, parts = self._database, int(ks.max()), []
        assert database.labels is not None
        step = _GATHERED // (k * batch.labels.shape[1])
        for start in range(0, len(batch.codes), step):
            _, ids = self._top(batch.codes[start : start + step], k)
            theirs = database.labels.swapaxes(1, 2)[ids // BLOCK, ids % BLOCK]
            ours = batch.labels[start : start + step, None]
            relevant = (theirs == ours).all(2) if database.class_ids else (theirs & ours).any(2)
            parts.append(to_numpy(relevant).cumsum(1)[:, ks - 1])
        return np.concatenate(parts)


def _mean(sums: Iterator[np.ndarray], count: int) -> np.ndarray:
    return sum(sums, np.zeros(1)) / count
