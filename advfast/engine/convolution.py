"""How convolutions and linear layers turn into C++ calls, forward and backward."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from advfast.engine.layers import Emitted, Layer, Pair, vector
from advfast.engine.mixing import OTHER, RECORD, SHARES, Site
from advfast.engine.plan import Plan, require
from advfast.engine.program import Arena, Call, Floats, Map, Operand, Program, empty, round_up

_WIDEST_MERGE = 256  # channels of the groups that are merged; past it, torch wastes less


def _merged_groups(groups: int, outputs: int, inputs: int) -> int:
    """How many groups of these sizes to take as one, so that each starts at a whole sixteen."""
    step = 16 // math.gcd(16, outputs, inputs)
    for count in range(step, groups, step):
        if all(round_up(groups, count) * x <= round_up(groups * x, 16) for x in (outputs, inputs)):
            return count
    return groups


@dataclass(frozen=True)
class _Weight:
    """Some taps of a weight, in any order. If `swapped`, outputs and inputs are exchanged."""

    owner: "Convolution"
    taps: tuple[range, range]
    swapped: bool = False
    live: Floats | None = None  # where it is read at each run, in training

    @property
    def shape(self) -> tuple[int, ...]:
        """The outputs and inputs of a group, rows and columns."""
        outputs, inputs = self.owner.tensor.shape[:2]
        sides = (outputs // self.owner.groups, inputs)[:: -1 if self.swapped else 1]
        return (*sides, *map(len, self.taps))

    @property
    def merged(self) -> int:
        return _merged_groups(self.owner.groups, *self.shape[:2])

    def settings(self, winograd: int) -> dict[str, Any]:
        (outputs, inputs, *kernel), groups, merged = self.shape, self.owner.groups, self.merged
        return {
            "outputs": outputs * groups,
            "inputs": inputs * merged,
            "group": outputs * merged if merged < groups else 0,
            "kernel": kernel,
            "winograd": winograd,
        }

    def walk(self, tensor: Tensor) -> tuple[int, dict[str, Any]]:
        """Where it starts in `tensor`, and its strides, which unlike torch's may be negative."""
        (rows, columns), (o, i, y, x) = self.taps, tensor.stride()
        strides = (*((i, o) if self.swapped else (o, i)), y * rows.step, x * columns.step)
        return rows.start * y + columns.start * x, {"weight_strides": strides}

    def packed(self, plan: Plan, winograd: int) -> Operand:
        if self.live:
            (offset, strides), out = (
                self.walk(self.owner.tensor),
                plan.floats(self._size(plan, winograd)),
            )
            source = replace(self.live, offset=offset)
            plan.emit("pack", self.settings(winograd) | strides, weight=source, out=out)
            return out
        key = (self.owner.identity, self.taps, self.swapped, winograd)
        if key not in plan.packed:  # with the weight, whose id is in the key
            packed = self._by_channel() if self.owner.depthwise else self._in_panels(plan, winograd)
            plan.packed[key] = packed, self.owner.weight
        return plan.packed[key][0]

    def _size(self, plan: Plan, winograd: int) -> int:
        settings = self.settings(winograd)
        positions = (winograd + 2) ** 2 if winograd else math.prod(settings["kernel"])
        words = -(-settings["inputs"] * plan.bits // 32)
        return round_up(settings["outputs"], 16) * positions * words

    def _by_channel(self) -> Tensor:
        taps = self.owner.values[:, 0, list(self.taps[0])][:, :, list(self.taps[1])].flatten(1)
        return F.pad(taps, (0, 0, 0, -len(taps) % 16)).unflatten(0, (-1, 16)).mT.contiguous()

    def _in_panels(self, plan: Plan, winograd: int) -> Tensor:
        values, (offset, strides) = self.owner.values, self.walk(self.owner.values)
        if self.owner.groups > 1:
            values = self._block_diagonal()
            offset, strides = replace(self, swapped=False).walk(values)
        packed = empty(self._size(plan, winograd), dtype=torch.float32)
        operands: dict[str, Operand] = {"weight": Floats("weight", offset), "out": packed}
        call = Call("pack", operands, self.settings(winograd) | strides)
        Program([call], {}, plan.bits < 32, whole_batch=True).run({"weight": values}, 1, Arena())
        return packed

    def _block_diagonal(self) -> Tensor:
        """(outputs, inputs of the merged groups, rows, columns)."""
        groups, merged = self.owner.groups, self.merged
        blocks = self.owner.values.unflatten(0, (groups, -1))
        blocks = blocks.transpose(1, 2) if self.swapped else blocks
        wide = blocks.new_zeros(*blocks.shape[:2], merged, *blocks.shape[2:])
        for place in range(merged):
            wide[place::merged, :, place] = blocks[place::merged]
        return wide.flatten(2, 3).flatten(0, 1)


@dataclass(frozen=True)
class Window:
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)

    def tiles(self, weight: _Weight) -> bool:
        return weight.shape[2:] == (3, 3) and self.stride == self.dilation == (1, 1)


def _trimmed(x: Map, weight: _Weight, window: Window, size: Pair) -> tuple[_Weight, Window]:
    """Without the taps that meet only padding, as most do on the smallest maps."""
    taps, padding = [], []
    for axis, (stride, pad, gap) in enumerate(zip(*vars(window).values(), strict=True)):
        first = max(-(((size[axis] - 1) * stride - pad) // gap), 0)
        taps.append(weight.taps[axis][first : max((x.size[axis] - 1 + pad) // gap + 1, 0)])
        padding.append(pad - first * gap)
    if not all(taps):
        return weight, window
    return replace(weight, taps=(taps[0], taps[1])), replace(
        window, padding=(padding[0], padding[1])
    )


def _convolve(plan: Plan, x: Map, weight: _Weight, window: Window, size: Pair) -> list[Call]:
    weight, window = _trimmed(x, weight, window, size)
    # Winograd's tiles need enough channels to repay their transforms, and enough pixels to repay
    # their larger weights. The batch has no say, so that it changes no result.
    winograd, depthwise = 0, weight.owner.depthwise
    wide = not depthwise and min(weight.shape[:2]) * weight.merged >= 16
    if window.tiles(weight) and wide and min(size) >= 4:
        winograd = 4 if plan.bits == 32 and min(size) >= 16 else 2
    kind, settings = "depthwise" if depthwise else "convolve", weight.settings(winograd)
    return [
        plan.emit(kind, settings | vars(window), source=x, weight=weight.packed(plan, winograd))
    ]


def _scatter(plan: Plan, x: Map, weight: _Weight, window: Window, size: Pair) -> list[Call]:
    """The transpose of `_convolve`: a convolution for each phase of the stride."""
    calls = []
    for phase in product(*(range(min(pair)) for pair in zip(window.stride, size, strict=True))):
        taps, padding = [], []
        for axis, (stride, pad, dilation) in enumerate(zip(*vars(window).values(), strict=True)):
            shift, first = divmod(phase[axis] + pad, stride)
            taps.append(range(first, weight.shape[2 + axis], stride)[::-1])
            padding.append((len(taps[-1]) - 1) * dilation - shift)
        if all(taps):
            inner = Window((1, 1), (padding[0], padding[1]), window.dilation)
            turned = replace(weight, taps=(taps[0], taps[1]), swapped=True)
            (call,) = _convolve(plan, x, turned, inner, size)
        else:
            call = plan.emit("scale")
        call.phase = (
            slice(phase[0], None, window.stride[0]),
            slice(phase[1], None, window.stride[1]),
        )
        calls.append(call)
    return calls


def _shares(plan: Plan, place: int, channels: int) -> tuple[Map, Map]:
    """What a mixed layer keeps of each of its channels, and what it takes in."""
    padded = round_up(channels, 16)
    both = plan.external((SHARES, place), (1, 1), 2 * padded).buffer
    return Map(both, channels), Map(both, channels, padded)


def _mixable(plan: Plan, place: int, out: Map, emit: Callable[[], list[Call]]) -> list[Call]:
    """The layer twice: as it is, and with its ending held back, for the runs that mix it."""
    with plan.only((SHARES, place), given=False):
        calls = emit()
    with plan.only((SHARES, place)):
        raw, (kept, taken) = plan.new(out.size, out.channels), _shares(plan, place, out.channels)
        record, other = (
            plan.external((role, place), raw.size, raw.buffer.channels) for role in (RECORD, OTHER)
        )
        for call in emit():
            call.operands["out"] = raw
        with plan.only((RECORD, place)):
            plan.emit("scale", source=raw, out=record)
        with plan.only((OTHER, place)):
            plan.emit("multiply", source=raw, other=kept, out=raw)
            plan.emit("multiply", source=other, other=taken, add=raw, out=raw)
        return [*calls, plan.emit("scale", source=raw)]


def _mixable_back(
    plan: Plan, place: int, grad: Map, emit: Callable[[Map], list[Call]]
) -> list[Call]:
    with plan.only((SHARES, place), given=False):
        calls = emit(grad)
    with plan.only((SHARES, place)):
        rest, (kept, _) = plan.new(grad.size, grad.channels), _shares(plan, place, grad.channels)
        plan.emit("multiply", source=grad, other=kept, out=rest)
        return [*calls, *emit(rest)]


@dataclass(eq=False)
class Convolution(Layer):
    """It is transposed if it has an `output_padding`, and linear if its weight is a matrix."""

    weight: Tensor
    bias: Tensor | None
    window: Window = Window()
    groups: int = 1
    output_padding: Pair | None = None
    scale: Tensor | None = None  # of each output, before the bias
    patches: tuple[int, ...] = ()  # the side of those that `on_patches` takes, and their padding
    place: int | None = None  # of its node in the graph, if it may be mixed

    takes_any_activation = True

    def __post_init__(self) -> None:
        window, (outputs, inputs) = self.window, self.weight.shape[:2]
        require((1, 1) in (window.stride, window.dilation) and min(window.padding) >= 0)
        require(min(*window.stride, *window.dilation, self.groups, self.weight.numel()) > 0)
        require(self.bias is None or self.bias.shape == (self.channels[0],))
        if self.groups > 1 and not self.depthwise:
            require(not self.transposed and outputs % self.groups == 0)
            merged = _merged_groups(self.groups, outputs // self.groups, inputs)
            require(merged <= 2 or merged * inputs <= _WIDEST_MERGE)

    @property
    def transposed(self) -> bool:
        return self.output_padding is not None

    @property
    def depthwise(self) -> bool:
        return self.groups > 1 and self.weight.shape[:2] == (self.groups, 1)

    @property
    def channels(self) -> Pair:
        """Outputs and inputs."""
        first, second = self.weight.shape[0], self.weight.shape[1] * self.groups
        return (second, first) if self.transposed else (first, second)

    @cached_property
    def identity(self) -> Hashable:
        """What its packed weights depend on."""
        scale = None if self.scale is None else self.scale.numpy().tobytes()
        return id(self.weight), scale, self.patches, self.groups, self.transposed

    @cached_property
    def tensor(self) -> Tensor:
        """The weight, with four dimensions."""
        tensor = self.weight.detach()
        if not self.patches:
            return tensor if tensor.dim() == 4 else tensor[:, :, None, None]
        side, top, left = self.patches
        padded = F.pad(tensor, (-left % side, 0, -top % side, 0))
        padded = F.pad(padded, (0, -padded.shape[3] % side, 0, -padded.shape[2] % side))
        split = padded.unflatten(3, (-1, side)).unflatten(2, (-1, side))
        return split.permute(0, 3, 5, 1, 2, 4).flatten(1, 3)

    @cached_property
    def values(self) -> Tensor:
        """`tensor` times `scale`. Always a copy, since taking an address counts as a write."""
        if self.scale is None:
            return self.tensor.to(torch.float32, copy=True)
        shape = (1, -1, 1, 1) if self.transposed and self.groups == 1 else (-1, 1, 1, 1)
        return self.tensor.float() * self.scale.view(shape)

    def followed_by(self, scale: Tensor | None, shift: Tensor | None) -> "Convolution":
        bias = self.bias
        if scale is not None:
            bias = None if bias is None else bias * scale
            scale = scale if self.scale is None else scale * self.scale
        if shift is not None:
            bias = shift if bias is None else bias + shift
        return replace(self, bias=bias, scale=self.scale if scale is None else scale)

    def state(self) -> Hashable:
        return self.weight.shape, self.weight.stride(), self.weight.dtype, self.weight.is_cpu

    def size(self, size: Sequence[int]) -> Pair:
        sides, kernel = [], (*self.weight.shape[2:], 1, 1)
        for axis, (stride, pad, gap) in enumerate(zip(*vars(self.window).values(), strict=True)):
            reach = gap * (kernel[axis] - 1) + 1 - 2 * pad
            if self.output_padding:
                sides.append((size[axis] - 1) * stride + reach + self.output_padding[axis])
            else:
                sides.append((size[axis] - reach) // stride + 1)
        return sides[0], sides[1]

    def patch(self) -> int:
        """The side of the patches that `on_patches` takes, or 1 if it does not apply."""
        rows, columns = self.window.stride
        thin = not self.transposed and self.groups == 1 and self.weight.shape[1] < 16
        return rows if thin and rows == columns else 1

    def on_patches(self, plan: Plan, x: Map, size: Sequence[int]) -> Emitted:
        """On an image of `size` with a patch in each pixel: 3 channels would waste most lanes."""
        side, (top, left) = self.patch(), self.window.padding
        window = Window(padding=(-(-top // side), -(-left // side)))
        return replace(self, patches=(side, top, left))._emit(plan, x, window, self.size(size))

    def emit(self, plan: Plan, *sources: Map) -> Emitted:
        (x,), window = sources, self.window
        size = self.size(x.size)
        if size == window.dilation == (1, 1) and not self.transposed:
            # One window has no stride. With this one, its gradient takes one tap at each pixel.
            window = replace(window, stride=(self.tensor.shape[2], self.tensor.shape[3]))
        return replace(self)._emit(plan, x, window, size)  # whose `values` go with the plan's tape

    def _emit(self, plan: Plan, x: Map, window: Window, size: Pair) -> Emitted:
        outputs, (rows, columns) = self.channels[0], self.tensor.shape[2:]
        weight = _Weight(self, (range(rows), range(columns)))
        bias: Operand = vector(self.bias)
        weight_grad = bias_grad = None
        if plan.training:
            require(self.weight.dtype is torch.float32 and self.weight.is_cpu)
            require(self.groups == 1 and x.channels == self.channels[1])
            live, weight_grad = plan.parameter(self.weight)
            weight = replace(weight, live=live)
            if self.bias is not None:
                bias, bias_grad = plan.parameter(self.bias)
                if outputs % 16:  # layers read whole registers
                    given, bias = bias, plan.floats(round_up(outputs, 16))
                    plan.emit("pad", {"outputs": outputs}, bias=given, out=bias)
        there, back = (_scatter, _convolve) if self.transposed else (_convolve, _scatter)
        out, place = plan.new(size, outputs), self.place if plan.mixing else None

        def forward() -> list[Call]:
            calls = there(plan, x, weight, window, size)
            for call in calls:
                call.operands["bias"] = bias
            return calls

        def backward(grad: Map) -> None:
            if bias_grad:
                plan.emit("bias_gradient", {"outputs": outputs}, source=grad, bias_grad=bias_grad)
            if weight_grad:
                seen = plan.again(x)
                source, other = (grad, seen) if self.transposed else (seen, grad)
                settings = weight.settings(2 * window.tiles(weight)) | vars(window)
                settings |= weight.walk(self.tensor)[1]
                plan.emit(
                    "weight_gradient", settings, source=source, other=other, weight_grad=weight_grad
                )
            emit = partial(back, plan, weight=weight, window=window, size=x.size)
            plan.accumulate(
                x, lambda: emit(grad) if place is None else _mixable_back(plan, place, grad, emit)
            )

        if place is None:
            return Emitted(out, forward(), backward)
        width = size[1] if self.weight.dim() == 4 else 0
        plan.sites[place] = Site(math.prod(size), outputs, width, padded=True)
        return Emitted(out, _mixable(plan, place, out, forward), backward)
