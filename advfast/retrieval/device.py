"""The kernels for CUDA tensors: Triton counts items per distance, and CUDA ranks them."""

import contextlib
import functools
import importlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from advfast.retrieval.arrays import Array, to_numpy
from advfast.retrieval.backend import HOST, Database, Host, Queries
from advfast.triton_probe import why_no_triton

# Counters of (query, chunk, distance) in one batch. With the prefix sums each takes 32 bytes.
_COUNTERS = 1 << 22


class Device(Host):
    """`walk` launches the CUDA kernel that ranks. Without it, the host ranks."""

    xp = torch
    pack_elements = 1 << 23

    def __init__(self, device: torch.device, walk: Callable[..., None] | None) -> None:
        from advfast.kernels import hamming

        self.device, self._walk, self._kernels = device, walk, hamming

    def adopt(self, array: Array) -> Array:
        return torch.as_tensor(array, device=self.device)

    def empty(self, shape: int | tuple[int, ...], dtype: str) -> Array:
        return torch.empty(shape, dtype=getattr(torch, dtype), device=self.device)

    def zero_words(self, shape: tuple[int, int, int]) -> Array:
        return self.empty(shape, "int32").zero_()

    def pack(self, values: Array, threshold: float, unit: int = 32) -> Array:
        with self._current():
            words = self._kernels.pack(values > threshold if threshold else values)
        return words if unit == 32 else self.to_bytes(words, values.shape[1])

    def _batch_size(self, database: Database) -> int:
        counters = -(-database.size // _chunk(database)) * (database.bits + 1)
        return max(1, _COUNTERS // counters)

    def distances(self, database: Database, codes: Array, out: Array) -> None:
        with self._current():
            self._kernels.distances(database.codes, codes, out)

    def count_within(self, database: Database, codes: Array, radius: int) -> Array:
        return self._counts(database, codes, None)[:, :, : radius + 1].sum((1, 2, 3))

    def nearest(
        self,
        database: Database,
        codes: Array,
        radius: int,
        offsets: Array,
        distances: Array,
        ids: Array,
    ) -> None:
        if self._walk is None:
            self._nearest_on_host(database, codes, radius, offsets, distances, ids)
            return
        cursors = _cursors(self._counts(database, codes, None))
        self._launch(database, codes, cursors, offsets=offsets, distances=distances, ids=ids)

    def _nearest_on_host(
        self, database: Database, codes: Array, radius: int, offsets: Array, *outputs: Array
    ) -> None:
        host, codes, offsets = _on_host(database), to_numpy(codes), to_numpy(offsets)
        # Few enough queries that the host's copy of their results stays small.
        step = max(1, _COUNTERS // max(1, np.diff(offsets).max()))
        step = min(step, HOST._batch_size(host))
        for start in range(0, len(codes), step):
            bounds = offsets[start : start + step + 1]
            found = [np.empty(bounds[-1] - bounds[0], dtype) for dtype in (np.int32, np.int64)]
            HOST.nearest(host, codes[start : start + step], radius, bounds - bounds[0], *found)
            for output, part in zip(outputs, found, strict=True):
                output[bounds[0] : bounds[-1]].copy_(torch.from_numpy(part))

    def count(self, database: Database, queries: Queries) -> np.ndarray:
        return to_numpy(self._counts(database, *queries).sum(1))

    def sum_precisions(
        self, database: Database, queries: Queries, max_rank: int, max_hits: int
    ) -> np.ndarray:
        if self._walk is None:
            host, (codes, labels) = _on_host(database), map(to_numpy, queries)
            parts = [
                HOST.sum_precisions(host, Queries(codes[rows], labels[rows]), max_rank, max_hits)
                for rows in HOST.batches(host, len(codes))
            ]
            return np.concatenate(parts)
        counts = self._counts(database, *queries)
        sums = self.empty((*counts.shape[:2], 2), "float64")
        self._launch(
            database,
            queries.codes,
            _cursors(counts),
            labels=database.labels,
            query_labels=queries.labels,
            label_words=queries.labels.shape[1],
            class_ids=database.class_ids,
            max_rank=max_rank,
            max_hits=max_hits,
            sums=sums,
        )
        return to_numpy(torch.column_stack([sums.sum(1), counts[..., 1].sum((1, 2))]))

    def _counts(self, database: Database, codes: Array, labels: Array | None) -> torch.Tensor:
        with self._current():
            return self._kernels.count(
                database.codes,
                codes,
                None if labels is None else (database.labels, labels),
                size=database.size,
                bits=database.bits,
                chunk=_chunk(database),
                class_ids=database.class_ids,
            )

    def _launch(self, database: Database, codes: Array, cursors: Array, **more: Any) -> None:
        assert self._walk is not None
        given = {"codes": database.codes, "queries": codes, "cursors": cursors, **more}
        cuda = self.device.type == "cuda"
        with self._current():
            self._walk(
                size=database.size,
                query_count=len(codes),
                bits=database.bits,
                chunk=_chunk(database),
                stream=torch.cuda.current_stream().cuda_stream if cuda else 0,
                **{k: v.data_ptr() if torch.is_tensor(v) else v for k, v in given.items()},
            )

    def _current(self) -> contextlib.AbstractContextManager[Any]:
        """Make the tensors' device the current one, which is where kernels launch."""
        cuda = self.device.type == "cuda"
        return torch.cuda.device(self.device) if cuda else contextlib.nullcontext()


def _chunk(database: Database) -> int:
    """The items that one thread walks: a power of two that outweighs its counters."""
    counters = database.bits + 1
    least = max(1024, 8 * counters, 4 * database.size * counters // _COUNTERS)
    return 1 << (least - 1).bit_length()


def _cursors(counts: torch.Tensor) -> torch.Tensor:
    """Where each (query, chunk, distance) starts in its ranking, as csrc's `Cursor`."""
    steps = counts[..., 1].long().mul_((1 << 32) + 1).add_(counts[..., 0])
    in_rank_order = steps.transpose(1, 2).clone(memory_format=torch.contiguous_format)
    in_rank_order.view(len(steps), -1).cumsum_(1)
    return torch.sub(in_rank_order.transpose(1, 2), steps, out=steps)


def _on_host(database: Database) -> Database:
    if database.host_copy is None:
        labels = None if database.labels is None else to_numpy(database.labels)
        database.host_copy = replace(database, codes=to_numpy(database.codes), labels=labels)
    return database.host_copy


@functools.cache
def cuda_backend(device: torch.device) -> Host:
    """The best kernels that this install has for a CUDA device."""
    if why_no_triton():
        return HOST
    try:
        module = importlib.import_module("advfast._cuda")
    except ImportError:
        return Device(device, None)
    with torch.cuda.device(device):
        usable = torch.version.hip is None and module.usable()
    return Device(device, module.hamming_walk if usable else None)
