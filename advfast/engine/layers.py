"""How each kind of layer turns into C++ calls, forward and backward."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advfast.engine.plan import Plan, require
from advfast.engine.program import Buffer, Call, Map, round_up

Pair = tuple[int, int]


class Emitted(NamedTuple):
    """A layer's output, the calls that are to write it, and what emits its backward pass."""

    out: Map
    calls: Sequence[Call]
    backward: Callable[[Map], None]


def vector(values: Tensor | None) -> Tensor | None:
    """A copy, with zeros up to whole registers."""
    return None if values is None else F.pad(values.detach().float(), (0, -len(values) % 16))


def places(offsets: Tensor, channels: int) -> Tensor:
    """The pixel and the channel of each offset into an image, as csrc's `Place`."""
    return torch.stack([offsets // channels, offsets % channels], -1).int().contiguous()


def pair(value: Any) -> Pair:
    values = [value] if isinstance(value, int) else list(value)
    require(len(values) <= 2 and all(isinstance(item, int) for item in values))
    return values[0], values[-1]


class Layer:
    has_ending = True  # which can add a map and apply an activation
    takes_any_activation = False  # and not only a ReLU

    def emit(self, plan: Plan, *sources: Map) -> Emitted:
        raise NotImplementedError

    def state(self) -> Hashable:
        """What a plan for training takes for granted, and the user may change between calls."""
        return None


@dataclass(eq=False)
class Constant(Layer):
    """A map that all images share, from a tensor of (height, width, channels)."""

    values: Tensor

    has_ending = False

    def place(self, plan: Plan) -> Map:
        height, width, channels = self.values.shape
        dtype = torch.bfloat16 if plan.bits == 16 else torch.float32
        padded = F.pad(self.values.to(dtype), (0, -channels % 16)).contiguous()
        buffer = Buffer(height, width, padded.shape[2], plan.bits, constant=padded)
        plan.constant.add(buffer)
        return Map(buffer, channels)


class Concatenation(Layer):
    """Of whole sixteens of channels, which `Plan.concatenate` places."""

    has_ending = False


@dataclass(eq=False)
class Affine(Layer):
    """By channel. With neither term, it carries a sum or an activation that no other layer can."""

    scale: Tensor | None = None
    shift: Tensor | None = None

    takes_any_activation = True

    def emit(self, plan: Plan, *sources: Map) -> Emitted:
        (x,), weight = sources, vector(self.scale)

        def backward(grad: Map) -> None:
            if weight is None:
                plan.send(x, grad)
            else:
                plan.accumulate(x, lambda: [plan.emit("scale", source=grad, weight=weight)])

        call = plan.emit("scale", source=x, weight=weight, bias=vector(self.shift))
        return Emitted(plan.new(x.size, x.channels), [call], backward)


class Product(Layer):
    """Of two maps. The second may have one pixel, as a squeeze-and-excite gate has."""

    def emit(self, plan: Plan, *sources: Map) -> Emitted:
        x, y = sources

        def backward(grad: Map) -> None:
            kind = "multiply" if y.size == x.size else "total"
            plan.accumulate(y, lambda: [plan.emit(kind, source=grad, other=x)])
            plan.accumulate(x, lambda: [plan.emit("multiply", source=grad, other=y)])

        call = plan.emit("multiply", source=x, other=y)
        return Emitted(plan.new(x.size, x.channels), [call], backward)


class Mean(Layer):
    """Over all pixels."""

    def emit(self, plan: Plan, *sources: Map) -> Emitted:
        (x,) = sources
        share = 1 / math.prod(x.size)
        weight = vector(torch.full((x.channels,), share, device="cpu"))

        def backward(grad: Map) -> None:
            plan.accumulate(x, lambda: [plan.emit("scale", source=grad, weight=weight)])

        call = plan.emit("total", {"factor": share}, source=x)
        return Emitted(plan.new((1, 1), x.channels), [call], backward)


@dataclass(eq=False)
class Gather(Layer):
    """`offsets` is (height, width, channels), into the source. None repeats; -1 gives a zero."""

    offsets: Tensor
    channels: int  # of the source

    @cached_property
    def _run(self) -> int:
        """How many neighbouring channels always stay together."""
        flat = self.offsets.flatten().numpy()
        follows = np.where(flat[:-1] < 0, flat[1:] < 0, flat[1:] == flat[:-1] + 1)
        breaks = np.flatnonzero(~follows) + 1
        starts = np.append(flat[breaks], flat[0])
        widths = [self.channels, self.offsets.shape[2]]
        return int(np.gcd.reduce(np.concatenate([breaks, starts[starts >= 0], widths])))

    def emit(self, plan: Plan, *sources: Map) -> Emitted:
        (x,), run, (height, width, channels) = sources, self._run, self.offsets.shape
        starts = self.offsets.flatten()[::run]

        def call(source: Map, offsets: Tensor, outputs: int) -> list[Call]:
            settings, table = {"inputs": run, "outputs": outputs}, places(offsets, source.channels)
            return [plan.emit("gather", settings, source=source, table=table)]

        def backward(grad: Map) -> None:
            (taken,) = (starts >= 0).nonzero(as_tuple=True)
            inverse = taken.new_full((math.prod(x.size) * x.channels // run,), -1)
            inverse[starts[taken] // run] = taken * run
            plan.accumulate(x, lambda: call(grad, inverse, x.channels))

        return Emitted(plan.new((height, width), channels), call(x, starts, channels), backward)


@dataclass(eq=False)
class LayerNorm(Layer):
    """Over the channels of each pixel."""

    weight: Tensor
    bias: Tensor | None
    eps: float

    def emit(self, plan: Plan, *sources: Map) -> Emitted:
        (x,) = sources
        settings = {"outputs": x.channels, "eps": self.eps}
        moments = Map(Buffer(*x.size, 2, 32), 2) if plan.backward else None
        emit = partial(plan.emit, settings=settings, weight=vector(self.weight), moments=moments)

        def backward(grad: Map) -> None:
            plan.accumulate(x, lambda: [emit("layer_denorm", source=grad, other=x)])

        call = emit("layer_norm", source=x, bias=vector(self.bias))
        return Emitted(plan.new(x.size, x.channels), [call], backward)


@dataclass(eq=False)
class BatchNorm(Layer):
    """By the batch's statistics, in training."""

    module: nn.BatchNorm2d

    def state(self) -> Hashable:
        norm = self.module
        return norm.momentum, norm.eps, norm.weight.dtype, norm.weight.is_cpu

    def emit(self, plan: Plan, *sources: Map) -> Emitted:
        (x,), norm = sources, self.module
        require(norm.momentum is not None and norm.weight.dtype is torch.float32)
        require(norm.weight.is_cpu and plan.batch_size * x.size[0] * x.size[1] > 1)
        plan.counters.append(norm.get_buffer("num_batches_tracked"))
        moments = plan.floats(2 * round_up(x.channels, 16))
        (weight, weight_grad), (bias, bias_grad), (mean, _), (variance, _) = (
            plan.parameter(getattr(norm, name))
            for name in ("weight", "bias", "running_mean", "running_var")
        )
        settings = {"outputs": x.channels, "eps": norm.eps, "momentum": norm.momentum}
        shared: dict[str, Any] = {"weight": weight, "moments": moments}
        call = plan.emit(
            "normalise", settings, source=x, bias=bias, mean=mean, variance=variance, **shared
        )

        def backward(grad: Map) -> None:
            require(plan.wants(x))
            grads: dict[str, Any] = {"weight_grad": weight_grad, "bias_grad": bias_grad} | shared
            emit = partial(plan.emit, "denormalise", settings, source=grad, other=x, **grads)
            if plan.may_overwrite(grad):
                emit(out=grad)
                plan.send(x, grad)
            else:
                plan.accumulate(x, lambda: [emit()])

        return Emitted(plan.new(x.size, x.channels), [call], backward)


@dataclass(eq=False)
class Pool(Layer):
    average: bool
    kernel: Pair
    stride: Pair
    padding: Pair = (0, 0)
    ceil: bool = False

    def size(self, size: Pair) -> Pair:
        sides = []
        for side, kernel, stride, pad in zip(
            size, self.kernel, self.stride, self.padding, strict=True
        ):
            require(0 <= 2 * pad <= kernel <= 16 and min(kernel, stride) > 0)
            require(side >= kernel or not self.average)
            steps = (side + 2 * pad - kernel + (stride - 1 if self.ceil else 0)) // stride
            sides.append(steps + (steps * stride < side + pad))
        return sides[0], sides[1]

    def emit(self, plan: Plan, *sources: Map) -> Emitted:
        (x,), settings = sources, vars(self)
        size = self.size(x.size)
        maxima = plan.new(size, x.channels, 8) if plan.backward and not self.average else None

        def backward(grad: Map) -> None:
            plan.accumulate(x, lambda: [plan.emit("unpool", settings, source=grad, other=maxima)])

        call = plan.emit("pool", settings, source=x, other=maxima)
        return Emitted(plan.new(size, x.channels), [call], backward)


@dataclass(eq=False)
class Reflect(Layer):
    padding: Pair

    def size(self, size: Pair) -> Pair:
        require(all(0 <= pad < side for pad, side in zip(self.padding, size, strict=True)))
        return size[0] + 2 * self.padding[0], size[1] + 2 * self.padding[1]

    def emit(self, plan: Plan, *sources: Map) -> Emitted:
        (x,), settings = sources, vars(self)

        def backward(grad: Map) -> None:
            plan.accumulate(x, lambda: [plan.emit("unreflect", settings, source=grad)])

        call = plan.emit("reflect", settings, source=x)
        return Emitted(plan.new(self.size(x.size), x.channels), [call], backward)


def cropped(x: Tensor, like: Tensor) -> Tensor:
    """The top left of `x`: odd sizes come back from a stride-2 round trip a little larger."""
    return x if x.shape[2:] == like.shape[2:] else x[:, :, : like.shape[2], : like.shape[3]]
