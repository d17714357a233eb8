"""MAP and search on random ±1 codes."""

from collections.abc import Callable
from functools import partial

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

    title = f"top {k:,}, {queries:,} × {database:,} codes of {bits} bits"
    return Case(title, where, {"advfast": indexed, "eager": eager})
