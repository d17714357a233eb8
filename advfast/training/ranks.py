"""The processes of a `torchrun` job. With a single process, nothing here communicates."""

import atexit
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from advfast.errors import InputError

# Outside training steps, a rank may wait for another to encode a data set or to score its share.
_PATIENCE, _STEP_PATIENCE = timedelta(days=1), timedelta(minutes=10)
_SHARED_ERRORS = (InputError, FloatingPointError, OSError)
_alone = ContextVar("alone", default=False)
_timeout = ContextVar("timeout", default=_PATIENCE)


@contextmanager
def _setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def alone() -> AbstractContextManager[None]:
    """In this block, advfast works as if this process were the only one."""
    return _setting(_alone, True)


def in_step() -> AbstractContextManager[None]:
    """In this block, a rank that stays silent for ten minutes is taken for dead."""
    return _setting(_timeout, _STEP_PATIENCE)


def _place() -> tuple[int, int]:
    if _alone.get():
        return 0, 1
    if dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


def rank() -> int:
    return _place()[0]


def count() -> int:
    return _place()[1]


def is_first() -> bool:
    """Whether this is the rank that prints and writes."""
    return rank() == 0


def check_single(what: str) -> None:
    if count() > 1:
        raise InputError(f"{what} runs in one process: start it without torchrun")


def part(length: int) -> slice:
    """This rank's stretch of `length` items. The first ranks get one more, if any are left over."""
    size, left = divmod(length, count())
    return slice(*(index * size + min(index, left) for index in (rank(), rank() + 1)))


def _leave() -> None:
    if dist.is_initialized():  # the program may have left already
        dist.destroy_process_group()


def _world() -> Any:
    if not dist.is_initialized():
        dist.init_process_group("gloo")
        atexit.register(_leave)
    return dist.group.WORLD


@cache
def _group(world: Any, device: str, timeout: timedelta) -> Any:
    """advfast's own group, so that its messages never mix with those of the calling program."""
    return dist.new_group(backend=dist.get_default_backend_for_device(device), timeout=timeout)


def _reduce(tensor: Tensor, op: Any = dist.ReduceOp.SUM) -> Tensor:
    if count() > 1:
        # Long waits always fall on a CPU message, so one NCCL group is enough.
        timeout = _timeout.get() if tensor.is_cpu else _STEP_PATIENCE
        try:
            dist.all_reduce(tensor, op, _group(_world(), tensor.device.type, timeout))
        except RuntimeError as error:
            raise ConnectionError(f"lost contact with another rank: {error}") from error
    return tensor


def largest(*values: float) -> list[float]:
    """Each value's maximum over the ranks."""
    if count() == 1:
        return list(values)
    return _reduce(torch.tensor(values, dtype=torch.float64), dist.ReduceOp.MAX).tolist()


def all_reduce(tensors: Sequence[Tensor]) -> None:
    """Replace each tensor by its sum over the ranks, in one message."""
    if count() > 1 and tensors:
        flat = _reduce(torch.cat([tensor.flatten() for tensor in tensors]))
        for tensor, total in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
            tensor.copy_(total.view_as(tensor))


def _sizes(own: int) -> list[int]:
    sizes = torch.zeros(count(), dtype=torch.int64)
    sizes[rank()] = own
    return _reduce(sizes).tolist()


def _concatenated(own: Tensor, sizes: list[int]) -> Tensor:
    # A sum over zeros, since gloo gathers only parts of one size.
    whole = own.new_zeros(sum(sizes), *own.shape[1:])
    whole.split(sizes)[rank()].copy_(own)
    return _reduce(whole)


def gather_bytes(content: bytes) -> list[bytes]:
    """Every rank's content, in order."""
    if count() == 1:
        return [content]
    sizes = _sizes(len(content))
    whole = _concatenated(torch.frombuffer(bytearray(content), dtype=torch.uint8), sizes)
    return [piece.numpy().tobytes() for piece in whole.split(sizes)]


def gather(value: Any) -> list[Any]:
    """Every rank's value, in order. It travels as JSON: nothing received is unpickled."""
    return [json.loads(text) for text in gather_bytes(json.dumps(value).encode())]


class _Joined(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor) -> Tensor:
        ctx.sizes, ctx.rank = _sizes(len(own)), rank()
        return _concatenated(own, ctx.sizes)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        total = _reduce(gradient.clone(memory_format=torch.contiguous_format))
        return total.split(ctx.sizes)[ctx.rank]


def all_gather(own: Tensor) -> Tensor:
    """The rows of every rank, differentiably, for a loss that compares the samples of a batch."""
    if count() == 1:
        return own
    if own.dtype == torch.bool:
        return _Joined.apply(own.byte()).bool()
    return _Joined.apply(own)


def check_same(what: str, value: Any) -> None:
    first, *others = gather(value)
    if any(other != first for other in others):
        raise InputError(f"the ranks have different {what}: they must all be given the same")


@contextmanager
def together() -> Iterator[None]:
    """The ranks leave this block together, and if it fails on one, it fails on all.

    They must not communicate within it.
    """
    try:
        yield
    except Exception as error:
        gather([[isinstance(error, kind) for kind in _SHARED_ERRORS], str(error)])
        raise
    for index, failure in enumerate(gather(None)):
        if failure:
            kinds, message = failure
            kind = _SHARED_ERRORS[kinds.index(True)] if any(kinds) else RuntimeError
            raise kind(f"{message} (on rank {index})")
