"""MAP and search on random ±1 codes."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from advfast import retrieval
from advfast.bench import plain
from advfast.bench.case import Case, Contenders, Device, Work, check_counts
from advfast.training.hardware import pick_device

_CLASSES, _SHARE = 21, 0.1  # about as in NUS-WIDE


def _codes(device: torch.device, bits: int, *counts: int) -> list[Tensor]:
    return [torch.randint(2, (count, bits), device=device) * 2.0 - 1 for count in counts]


def mean_average_precision(
    device: Device = None, *, queries: int = 2100, database: int = 183_321, bits: int = 32
) -> Case:
    """Packing is part of the work."""
    check_counts(queries=queries, database=database, bits=bits)
    where = pick_device(device)

    def make(function: Callable[..., float]) -> Work:
        draws = (torch.rand(count, _CLASSES, device=where) for count in (queries, database))
        labels = [(draw < _SHARE).float() for draw in draws]
        return partial(function, *_codes(where, bits, queries, database), *labels)

    contenders: Contenders = {
        "advfast": partial(make, retrieval.mean_average_precision),
        "eager": partial(make, plain.sorted_map),
    }
    if where.type == "cpu":
        contenders["numpy"] = partial(make, plain.numpy_map)
    return Case(f"MAP, {queries:,} × {database:,} codes of {bits} bits", where, contenders)


def search(
    device: Device = None,
    *,
    queries: int = 1000,
    database: int = 1_000_000,
    bits: int = 64,
    k: int = 100,
) -> Case:
    """The index is built beforehand."""
    check_counts(queries=queries, database=database, bits=bits, k=k)
    where = pick_device(device)

    def indexed() -> Work:
        wanted, stored = _codes(where, bits, queries, database)
        return partial(retrieval.HammingIndex(stored).search, wanted, k)

    def eager() -> Work:
        wanted, stored = _codes(where, bits, queries, database)
        return partial(plain.top_k, wanted, stored, k)

    def by_faiss(use_heap: bool) -> Work:
        import faiss

        wanted, stored = map(retrieval.pack_codes, _codes(where, bits, queries, database))
        index: Any = faiss.IndexBinaryFlat(8 * stored.shape[1])
        index.use_heap = use_heap
        index.add(stored.numpy())
        faiss.omp_set_num_threads(torch.get_num_threads())
        return partial(index.search, wanted.numpy(), min(k, database))

    contenders: Contenders = {"advfast": indexed, "eager": eager}
    if where.type == "cpu" and find_spec("faiss"):
        contenders["faiss"] = partial(by_faiss, use_heap=True)
        contenders["faiss counting"] = partial(by_faiss, use_heap=False)
    title = f"top {k:,}, {queries:,} × {database:,} codes of {bits} bits"
    return Case(title, where, contenders)
