"""Collects a region's steps, and brings views into the layouts that layers need."""

import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from advfast.engine.graph import Node
from advfast.engine.layers import Affine, Constant, Gather, Layer, Pair
from advfast.engine.plan import Activation, require
from advfast.engine.region import Port
from advfast.engine.steps import Step
from advfast.engine.views import Outside, View


def _grid(sizes: Sequence[int]) -> Pair:
    """Pixels in any number of dimensions, as rows and columns."""
    width = sizes[-1] if len(sizes) > 2 else 1
    return math.prod(sizes) // width, width


class Builder:
    def __init__(self, dtype: torch.dtype, training: bool) -> None:
        self.dtype, self.training = dtype, training
        self.steps: list[Step] = []
        self.inputs: dict[Step, tuple[Node, Port]] = {}
        self.unit: Fraction | None = None
        self._entered: dict[tuple[Node, tuple[int, ...]], View] = {}
        self._numbers = torch.arange(0, dtype=torch.int32, device="cpu")

    def numbers(self, *shape: int) -> Tensor:
        """0, 1, 2 and so on."""
        if len(self._numbers) < math.prod(shape):
            require(math.prod(shape) < 2**31)
            self._numbers = torch.arange(math.prod(shape), dtype=torch.int32, device="cpu")
        return self._numbers[: math.prod(shape)].view(shape)

    def add(
        self,
        layer: Layer | None,
        sources: Sequence[Step],
        size: Pair,
        channels: int,
        add: Step | None = None,
        activation: Activation | None = None,
    ) -> Step:
        require(min(size) > 0)
        self.steps.append(Step(layer, sources, size, channels, add, activation))
        return self.steps[-1]

    def _dense(
        self, shape: Sequence[int], dims: Sequence[int], axis: int = 0
    ) -> tuple[Tensor, Pair]:
        """The offsets and the size of a map whose channels are `dims` of `shape`."""
        others = sorted(set(range(len(shape))) - set(dims), key=lambda dim: (dim != axis, dim))
        order = [*others, *dims]
        offsets = self.numbers(*(shape[dim] for dim in order))
        offsets = offsets.permute([order.index(dim) for dim in range(len(shape))])
        return offsets, _grid([shape[dim] for dim in others])

    def view(self, x: Any, *dims: int) -> View:
        """Without a factor. A tensor of torch's comes in with `dims` as its channels."""
        if isinstance(x, View):
            return x if x.factor == 1 else self.scaled(replace(x, factor=1), x.factor)
        require(isinstance(x, Outside) and dims)
        dims = tuple(range(len(x.shape))[dim] for dim in dims)
        if (x.node, dims) not in self._entered:
            self.unit = unit = self.unit or x.shape[0].ratio
            require(0 not in dims and x.shape[0].ratio % unit == 0)
            shape = (x.shape[0].ratio // unit, *x.shape[1:])
            offsets, size = self._dense(shape, dims)
            step = self.add(None, (), size, math.prod(shape[dim] for dim in dims))
            self.inputs[step] = x.node, Port(shape, offsets.stride(), 0)
            self._entered[x.node, dims] = View(step, offsets, x.dtype, unit)
        return self._entered[x.node, dims]

    def constant(self, like: View, values: Tensor) -> Step:
        """`values`, which broadcast to a complete view, in the layout of its step."""
        return self.add(Constant(self._laid_like(like, values.float())), (), *_extent(like.step))

    def _laid_like(self, like: View, values: Tensor) -> Tensor:
        laid = values.new_empty(like.step.numel)
        laid[like.offsets] = values.expand(like.offsets.shape)
        return laid.view(*like.step.size, like.step.channels)

    def aligned(self, x: View, like: View) -> Step:
        """The values of `x`, in the layout of the step of `like`, a complete view of its shape."""
        if _extent(x.step) == _extent(like.step) and _same_offsets(x, like):
            return x.step
        layer = Gather(self._laid_like(like, x.offsets), x.step.channels)
        return self.add(layer, [x.step], *_extent(like.step))

    def blank(self, x: View, shape: Sequence[int], dim: int) -> View:
        """A view of this shape with `dim` as its channels. Its step is only a layout."""
        offsets, size = self._dense(shape, [dim], x.axis)
        return View(Step(None, (), size, shape[dim]), offsets, x.dtype, x.unit, x.axis)

    def gathered(self, x: View, dim: int) -> View:
        """With `dim` as its channels, and its pixels in order."""
        like = self.blank(x, x.offsets.shape, x.inner(dim))
        return replace(like, step=self.aligned(x, like), factor=x.factor)

    def channel_dim(self, x: View) -> int:
        """The dimension that runs along its step's channels, or else the best to take for that."""
        dims = [dim for dim in reversed(range(x.offsets.dim())) if dim != x.axis]
        width = x.step.channels
        return max(
            dims, key=lambda dim: (x.step_along(dim) == (width > 1), x.offsets.shape[dim] == width)
        )

    def complete(self, x: View) -> View:
        return x if x.complete else self.gathered(x, self.channel_dim(x))

    def rows(self, x: Any, dim: int) -> View:
        """Complete, and with a pixel in each line along `dim`. The pixels may be in any order."""
        x = self.view(x, dim)
        fits = x.offsets.shape[x.inner(dim)] == x.step.channels and x.complete
        return x if fits and x.starts(dim) is not None else self.gathered(x, dim)

    def on_rows(self, x: View, dim: int, layer: Layer, channels: int, *others: Step) -> View:
        """`layer` treats each pixel alike, so the order of `rows` carries over to its result."""
        step, dim = self.add(layer, [x.step, *others], x.step.size, channels), x.dim(dim)
        if channels == x.step.channels:
            return replace(x, step=step)
        if x.strided:
            shape = list(x.offsets.shape)
            strides = [stride // x.step.channels * channels for stride in x.offsets.stride()]
            shape[dim], strides[dim] = channels, 1
            return replace(
                x, step=step, offsets=self.numbers(step.numel).as_strided(shape, strides)
            )
        starts = x.offsets.select(dim, 0)[..., None] // x.step.channels * channels
        return replace(x, step=step, offsets=(starts + self.numbers(channels)).movedim(-1, dim))

    def image(self, x: Any) -> View:
        """A batch of (channels, height, width), as a map of that size."""
        require(len(x.shape) == 4)
        x = self.view(x, 1)
        require(x.axis == 0 and len(x.offsets) == 1)
        return self.gathered(x, 1)

    def as_image(self, like: View, step: Step) -> View:
        return replace(self.blank(like, (1, step.channels, *step.size), 1), step=step)

    def pointwise(self, x: View, layer: Layer, *others: Step, **ending: Any) -> View:
        """On a complete view."""
        return replace(x, step=self.add(layer, [x.step, *others], *_extent(x.step), **ending))

    def scaled(self, x: View, factor: float) -> View:
        x = self.complete(x)
        return self.pointwise(
            x, Affine(torch.full((x.step.channels,), float(factor), device="cpu"))
        )

    def output(self, x: View) -> tuple[Step, Port]:
        """A step that holds `x` densely, with one image after another."""
        dims = range(x.offsets.dim())
        order = sorted(dims, key=lambda dim: (dim != x.axis, -x.step_along(dim)))
        like = replace(x, offsets=self._dense(x.offsets.shape, order[1:], x.axis)[0], strided=True)
        if not (x.complete and _same_offsets(x, like)):
            like = self.gathered(x, self.channel_dim(x))
        strides = list(like.offsets.stride())
        if x.strided and like.step is x.step:  # torch tells a layout by every stride
            strides = list(x.offsets.stride())
        strides[x.axis] = like.step.numel // x.offsets.shape[x.axis]
        return like.step, Port(tuple(x.offsets.shape), tuple(strides), x.axis)


def _extent(step: Step) -> tuple[Pair, int]:
    return step.size, step.channels


def _same_offsets(x: View, y: View) -> bool:
    if not (x.strided and y.strided):
        return torch.equal(x.offsets, y.offsets)
    same_start = bool(x.offsets.storage_offset() == y.offsets.storage_offset())
    return same_start and all(x.step_along(d) == y.step_along(d) for d in range(x.offsets.dim()))
