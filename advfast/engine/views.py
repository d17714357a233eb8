"""What lowering knows of a graph's values, for any number of images, and the ops that move data.

A `View` has the offset of each of its values within one image of a map. A reshape, a transpose or a
roll is done by torch on those offsets, so it costs nothing when the model runs. No such op may mix
images, and none repeats a value.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from advfast.engine.graph import Node
from advfast.engine.plan import require
from advfast.engine.steps import Step


@dataclass(frozen=True)
class Count:
    """A size that is `ratio` times the batch's."""

    ratio: Fraction

    def __mul__(self, other: int) -> "Count":
        require(type(other) is int and other > 0)
        return Count(self.ratio * other)

    __rmul__ = __mul__

    def __floordiv__(self, other: "int | Count") -> "int | Count":
        if isinstance(other, Count):
            return self.ratio // other.ratio
        require(type(other) is int and other > 0 and self.ratio % other == 0)
        return Count(self.ratio / other)


class Sizes(tuple[Any, ...]):
    """A `torch.Size` that may hold a `Count`."""


def flat(sizes: Sequence[Any]) -> list[Any]:
    """Given one by one, or as one sequence."""
    return list(sizes[0] if len(sizes) == 1 and isinstance(sizes[0], tuple | list) else sizes)


@dataclass(frozen=True)
class Outside:
    """A tensor that torch made. Its first dimension is taken as the batch's."""

    node: Node
    shape: Sizes
    dtype: torch.dtype


@dataclass(frozen=True, eq=False)
class Repeated:
    """A constant, expanded along the batch."""

    tensor: Tensor
    count: Count


@dataclass(frozen=True, eq=False)
class View:
    """`factor` times the values of `step` at `offsets`, where -1 stands for a zero."""

    step: Step
    offsets: Tensor
    dtype: torch.dtype  # that torch would give it
    unit: Fraction  # the region's images, over the batch's
    axis: int = 0  # along which one image follows another
    strided: bool = True  # whether `offsets` is a view of 0, 1, 2 and so on
    factor: float = 1

    @property
    def shape(self) -> Sizes:
        sizes: list[Any] = list(self.offsets.shape)
        sizes[self.axis] = Count(self.unit * sizes[self.axis])
        return Sizes(sizes)

    @property
    def complete(self) -> bool:
        """Whether it has every value of its step, and nothing else."""
        same = self.offsets.numel() == self.step.numel
        return same and (self.strided or bool(self.offsets.min() >= 0))

    def dim(self, dim: int) -> int:
        """Counted from the front."""
        return range(self.offsets.dim())[dim]

    def inner(self, dim: int) -> int:
        """`dim`, which must not be the batch's."""
        require(self.dim(dim) != self.axis)
        return self.dim(dim)

    def step_along(self, dim: int) -> int:
        """From its first offset to the next along `dim`, or 0 if there is none."""
        if self.offsets.shape[dim] == 1 or self.strided:
            return self.offsets.stride(dim) * (self.offsets.shape[dim] > 1)
        line = self.offsets.movedim(dim, -1)[(0,) * (self.offsets.dim() - 1)]
        return int(line[1] - line[0])

    def starts(self, dim: int) -> Tensor | None:
        """Where each line along `dim` starts, if each is a run of channels of one pixel."""
        lines, channels = self.offsets.movedim(dim, -1), self.step.channels
        first, length = lines[..., 0], lines.shape[-1]
        if self.strided:
            runs = length == 1 or lines.stride(-1) == 1
        else:
            runs = bool(first.min() >= 0 and (lines.diff() == 1).all())
        return first if runs and (first % channels).max() + length <= channels else None

    def moved(self, offsets: Tensor, axis: int | None = None) -> "View":
        require(offsets.numel())
        shared = offsets.untyped_storage().data_ptr() == self.offsets.untyped_storage().data_ptr()
        axis = self.axis if axis is None else axis
        return replace(self, offsets=offsets, axis=axis, strided=self.strided and shared)


def batch_reshape(tensor: Tensor, unit: Fraction, sizes: Sequence[Any]) -> Tensor:
    """One image's part of a reshape, where the batch is and stays the first dimension."""
    first, *rest = flat(sizes)
    if isinstance(first, Count):
        require(first.ratio % unit == 0)
        return tensor.reshape(first.ratio // unit, *rest)
    require(first == -1)
    return tensor.reshape(-1, *rest)


def _reshape(x: View, *sizes: Any) -> View:
    require(x.axis == 0)
    return x.moved(batch_reshape(x.offsets, x.unit, sizes))


def flatten(x: View, start_dim: int = 0, end_dim: int = -1) -> View:
    start, end = x.dim(start_dim), x.dim(end_dim)
    require(not start < x.axis <= end)
    return x.moved(x.offsets.flatten(start, end), x.axis - (end - start) * (x.axis > end))


def unflatten(x: View, dim: int, sizes: Sequence[int]) -> View:
    before = x.inner(dim) < x.axis
    return x.moved(x.offsets.unflatten(dim, tuple(sizes)), x.axis + (len(sizes) - 1) * before)


def permute(x: View, *order: Any, dims: Sequence[int] = ()) -> View:
    dims = [x.dim(dim) for dim in flat(order) or dims]
    return x.moved(x.offsets.permute(dims), dims.index(x.axis))


def transpose(x: View, dim0: int, dim1: int) -> View:
    order = list(range(x.offsets.dim()))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return permute(x, order)


def movedim(x: View, source: int, destination: int) -> View:
    order = list(range(x.offsets.dim()))
    order.insert(x.dim(destination), order.pop(source))
    return permute(x, order)


def _getitem(x: View, key: Any) -> View:
    items = list(key) if type(key) is tuple else [key]
    require(all(type(item) in (int, slice, type(None), type(...)) for item in items))
    if ... not in items:
        items.append(...)
    rest = x.offsets.dim() - sum(type(item) in (int, slice) for item in items)
    at = items.index(...)
    items[at : at + 1] = [slice(None)] * rest
    at = [index for index, item in enumerate(items) if item is not None][x.axis]
    require(items[at] == slice(None))
    return x.moved(x.offsets[tuple(items)], sum(type(item) is not int for item in items[:at]))


def _select(x: View, dim: int, index: int) -> View:
    return _getitem(x, (*[slice(None)] * x.dim(dim), index))


def _squeeze(x: View, dim: int) -> View:
    return _select(x, dim, 0) if x.offsets.shape[x.inner(dim)] == 1 else x


def _unsqueeze(x: View, dim: int) -> View:
    return _getitem(x, (*[slice(None)] * range(x.offsets.dim() + 1)[dim], None))


def _unbind(x: View, dim: int = 0) -> tuple[View, ...]:
    return tuple(_select(x, dim, index) for index in range(x.offsets.shape[x.inner(dim)]))


def chunk(x: View, chunks: int, dim: int = 0) -> tuple[View, ...]:
    return tuple(map(x.moved, x.offsets.chunk(chunks, x.inner(dim))))


def _split(x: View, sizes: Any, dim: int = 0) -> tuple[View, ...]:
    return tuple(map(x.moved, x.offsets.split(sizes, x.inner(dim))))


def _roll(x: View, shifts: Any, dims: Any) -> View:
    require(inner := [x.inner(dim) for dim in flat([dims])])
    return x.moved(x.offsets.roll(shifts, inner))


def _pad(x: View, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> View:
    require(mode == "constant" and x.axis < x.offsets.dim() - len(pad) // 2)
    if not any(map(operator.index, pad)):
        return x
    require(not value)
    return x.moved(F.pad(x.offsets, pad, value=-1))


def _cropped(x: View, like: View | Outside) -> View:
    return _getitem(x, (slice(None), slice(None), slice(like.shape[2]), slice(like.shape[3])))


def _same(x: Any, memory_format: Any = None) -> Any:
    return x


def _dropout(x: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    require(p == 0 or not training)
    return x


def _to(x: Any, dtype: Any) -> Any:
    require(dtype == x.dtype)
    return x


# By the names of torch's functions and methods. These serve attention's scores too.
COPIES: dict[str, Callable[..., Any]] = {
    "contiguous": _same,
    "clone": _same,
    "dropout": _dropout,
    "to": _to,
    "float": lambda x: _to(x, torch.float32),
    "type_as": lambda x, other: _to(x, other.dtype),
}
MOVES: dict[str, Callable[..., Any]] = COPIES | {
    "reshape": _reshape,
    "reshape_as": lambda x, other: _reshape(x, other.shape),
    "flatten": flatten,
    "unflatten": unflatten,
    "permute": permute,
    "transpose": transpose,
    "movedim": movedim,
    "getitem": _getitem,
    "select": _select,
    "squeeze": _squeeze,
    "unsqueeze": _unsqueeze,
    "unbind": _unbind,
    "chunk": chunk,
    "split": _split,
    "roll": _roll,
    "pad": _pad,
    "cropped": _cropped,
}
