"""How each kind of layer turns into C++ calls, forward and backward."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advfast.engine.plan import Plan, require
from advfast.engine.program import Call, Floats, Map, Operand, Program, empty, round_up

Pair = tuple[int, int]


class Emitted(NamedTuple):
    """A layer's output, the calls that are to write it, and what emits its backward pass."""

    out: Map
    calls: Sequence[Call]
    backward: Callable[[Map], None]


def _vector(values: Tensor | None) -> Tensor | None:
    return None if values is None else F.pad(values.detach().float(), (0, -len(values) % 16))


@dataclass(frozen=True)
class _Weight:
    """An (outputs, inputs, rows, columns) view of a weight. Unlike torch's, it can run backward."""

    owner: object
    data: Tensor | Floats
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    def taps(self, rows: range, columns: range) -> "_Weight":
        """With outputs and inputs exchanged, and only these taps."""
        (outputs, inputs, _, _), (o, i, y, x) = self.shape, self.strides
        return replace(
            self,
            shape=(inputs, outputs, len(rows), len(columns)),
            strides=(i, o, y * rows.step, x * columns.step),
            offset=rows.start * y + columns.start * x,
        )

    def settings(self, winograd: int) -> dict[str, Any]:
        return {
            "outputs": self.shape[0],
            "inputs": self.shape[1],
            "kernel": self.shape[2:],
            "weight_strides": self.strides,
            "winograd": winograd,
        }

    def packed(self, plan: Plan, winograd: int) -> Operand:
        outputs, inputs, rows, columns = self.shape
        words = -(-inputs * plan.bits // 32)
        count = (
            round_up(outputs, 16) * ((winograd + 2) ** 2 if winograd else rows * columns) * words
        )
        if isinstance(self.data, Floats):
            out, source = plan.floats(count), replace(self.data, offset=self.offset)
            plan.emit("pack", self.settings(winograd), weight=source, out=out)
            return out
        key = (self.owner, self.shape, self.strides, self.offset, winograd)
        if key not in plan.packed:
            packed = empty(count, dtype=torch.float32)
            operands: dict[str, Operand] = {"weight": Floats("weight", self.offset), "out": packed}
            program = Program([Call("pack", operands, self.settings(winograd))], {}, plan.bits < 32)
            # A copy, since taking a tensor's address counts as writing to it.
            data = torch.empty_strided(self.data.shape, self.data.stride(), device="cpu")
            program.run({"weight": data.copy_(self.data)})
            plan.packed[key] = packed
        return plan.packed[key]


@dataclass(frozen=True)
class _Window:
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)

    def tiles(self, weight: _Weight) -> bool:
        return weight.shape[2:] == (3, 3) and self.stride == self.dilation == (1, 1)


def _convolve(plan: Plan, x: Map, weight: _Weight, window: _Window, size: Pair) -> list[Call]:
    # Winograd's tiles need enough channels to repay their transforms, and enough pixels to repay
    # their larger weights. The batch has no say, so that it changes no result.
    winograd = 0
    if window.tiles(weight) and min(weight.shape[:2]) >= 16 and min(size) >= 4:
        winograd = 4 if plan.bits == 32 and min(size) >= 16 else 2
    settings = weight.settings(winograd) | vars(window)
    return [plan.emit("convolve", settings, source=x, weight=weight.packed(plan, winograd))]


def _scatter(plan: Plan, x: Map, weight: _Weight, window: _Window, size: Pair) -> list[Call]:
    """The transpose of `_convolve`: a convolution for each phase of the stride."""
    calls = []
    for phase in product(*(range(min(pair)) for pair in zip(window.stride, size, strict=True))):
        taps, padding = [], []
        for axis, (stride, pad, dilation) in enumerate(zip(*vars(window).values(), strict=True)):
            shift, first = divmod(phase[axis] + pad, stride)
            taps.append(range(first, weight.shape[2 + axis], stride)[::-1])
            padding.append((len(taps[-1]) - 1) * dilation - shift)
        if all(taps):
            inner = _Window((1, 1), (padding[0], padding[1]), window.dilation)
            (call,) = _convolve(plan, x, weight.taps(*taps), inner, size)
        else:
            call = plan.emit("scale")
        call.phase = (
            slice(phase[0], None, window.stride[0]),
            slice(phase[1], None, window.stride[1]),
        )
        calls.append(call)
    return calls


def _pair(value: Any) -> Pair:
    values = [value] if isinstance(value, int) else list(value)
    require(all(isinstance(item, int) for item in values))
    return values[0], values[-1]


class Layer:
    def emit(self, plan: Plan, *sources: Map) -> Emitted:
        raise NotImplementedError

    def state(self) -> Hashable:
        """What a plan for training takes for granted, and the user may change between calls."""
        return None


class Convolution(Layer):
    def __init__(self, module: nn.Conv2d | nn.ConvTranspose2d | nn.Linear) -> None:
        self.module, self.transposed = module, isinstance(module, nn.ConvTranspose2d)
        self.window = _Window()
        if not isinstance(module, nn.Linear):
            require(module.groups == 1 and module.padding_mode == "zeros")
            self.window = _Window(*map(_pair, (module.stride, module.padding, module.dilation)))
            require((1, 1) in (self.window.stride, self.window.dilation))

    def state(self) -> Hashable:
        weight = self.module.weight
        return weight.shape, weight.stride(), weight.dtype, weight.is_cpu, self.module.bias is None

    def _tensor(self) -> Tensor:
        weight = self.module.weight.detach()
        return weight if weight.dim() == 4 else weight[:, :, None, None]

    def size(self, size: Sequence[int]) -> Pair:
        sides = []
        for axis, (stride, pad, gap) in enumerate(zip(*vars(self.window).values(), strict=True)):
            reach = gap * (self._tensor().shape[2 + axis] - 1) + 1 - 2 * pad
            if isinstance(self.module, nn.ConvTranspose2d):
                sides.append((size[axis] - 1) * stride + reach + self.module.output_padding[axis])
            else:
                sides.append((size[axis] - reach) // stride + 1)
        return sides[0], sides[1]

    def patch(self) -> int:
        """The side of the patches that `on_patches` takes, or 1 if it does not apply."""
        rows, columns = self.window.stride
        thin = not self.transposed and self._tensor().shape[1] < 16
        return rows if thin and rows == columns else 1

    def on_patches(self, plan: Plan, x: Map, size: Sequence[int]) -> Emitted:
        """On an image of `size` with a patch in each pixel: 3 channels would waste most lanes."""
        side, (top, left) = self.patch(), self.window.padding
        padded = F.pad(self._tensor(), (-left % side, 0, -top % side, 0))
        padded = F.pad(padded, (0, -padded.shape[3] % side, 0, -padded.shape[2] % side))
        split = padded.unflatten(3, (-1, side)).unflatten(2, (-1, side))
        tensor = split.permute(0, 3, 5, 1, 2, 4).flatten(1, 3)
        window = _Window(padding=(-(-top // side), -(-left // side)))
        return self._emit(plan, x, tensor, window, self.size(size))

    def emit(self, plan: Plan, *sources: Map) -> Emitted:
        (x,), tensor, window = sources, self._tensor(), self.window
        size = self.size(x.size)
        if size == window.dilation == (1, 1) and not self.transposed:
            # One window has no stride. With this one, its gradient takes one tap at each pixel.
            window = replace(window, stride=(tensor.shape[2], tensor.shape[3]))
        return self._emit(plan, x, tensor, window, size)

    def _emit(self, plan: Plan, x: Map, tensor: Tensor, window: _Window, size: Pair) -> Emitted:
        outputs, inputs = tensor.shape[:2][:: -1 if self.transposed else 1]
        require(x.channels == inputs and tensor.dtype is torch.float32 and tensor.is_cpu)
        out = plan.new(size, outputs)
        weight = _Weight(self, tensor, tuple(tensor.shape), tensor.stride())
        bias: Operand = _vector(self.module.bias)
        weight_grad = bias_grad = None
        if plan.training:
            data, weight_grad = plan.parameter(self.module, "weight")
            weight = replace(weight, data=data)
            if bias is not None:
                bias, bias_grad = plan.parameter(self.module, "bias")
                if outputs % 16:  # layers read whole registers
                    given, bias = bias, plan.floats(round_up(outputs, 16))
                    plan.emit("pad", {"outputs": outputs}, bias=given, out=bias)
        there, back = (_scatter, _convolve) if self.transposed else (_convolve, _scatter)
        calls = there(plan, x, weight, window, size)
        for call in calls:
            call.operands["bias"] = bias

        def backward(grad: Map) -> None:
            if bias_grad:
                plan.emit("bias_gradient", {"outputs": outputs}, source=grad, bias_grad=bias_grad)
            if weight_grad:
                seen = plan.again(x)
                source, other = (grad, seen) if self.transposed else (seen, grad)
                settings = weight.settings(2 * window.tiles(weight)) | vars(window)
                plan.emit(
                    "weight_gradient", settings, source=source, other=other, weight_grad=weight_grad
                )
            plan.accumulate(x, lambda: back(plan, grad, weight, window, x.size))

        return Emitted(out, calls, backward)


class Same(Layer):
    """Carries a sum or a ReLU that no other layer can."""

    def emit(self, plan: Plan, *sources: Map) -> Emitted:
        (x,) = sources
        call = plan.emit("scale", source=x)
        return Emitted(plan.new(x.size, x.channels), [call], lambda grad: plan.send(x, grad))


class Norm(Layer):
    """Batch norm: by the batch's statistics in training, and else by the running ones."""

    def __init__(self, module: nn.BatchNorm2d) -> None:
        require(module.affine and module.track_running_stats)
        self.module = module

    def state(self) -> Hashable:
        norm = self.module
        return norm.momentum, norm.eps, norm.weight.dtype, norm.weight.is_cpu

    def emit(self, plan: Plan, *sources: Map) -> Emitted:
        (x,), norm = sources, self.module
        require(norm.momentum is not None and norm.weight.dtype is torch.float32)
        require(norm.weight.is_cpu)
        require(x.channels == norm.num_features and norm.training == plan.training)
        if plan.training:
            require(plan.batch_size * x.size[0] * x.size[1] > 1)
            return self._training(plan, x)
        assert norm.running_mean is not None
        assert norm.running_var is not None
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        weight, bias = _vector(scale), _vector(norm.bias - norm.running_mean * scale)

        def backward(grad: Map) -> None:
            plan.accumulate(x, lambda: [plan.emit("scale", source=grad, weight=weight)])

        call = plan.emit("scale", source=x, weight=weight, bias=bias)
        return Emitted(plan.new(x.size, x.channels), [call], backward)

    def _training(self, plan: Plan, x: Map) -> Emitted:
        norm, moments = self.module, plan.floats(2 * round_up(x.channels, 16))
        (weight, weight_grad), (bias, bias_grad), (mean, _), (variance, _) = (
            plan.parameter(norm, name) for name in ("weight", "bias", "running_mean", "running_var")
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


def _pool(plan: Plan, x: Map, size: Sequence[int], settings: dict[str, Any]) -> Emitted:
    places = plan.new(size, x.channels, 8) if plan.backward and not settings["average"] else None

    def backward(grad: Map) -> None:
        plan.accumulate(x, lambda: [plan.emit("unpool", settings, source=grad, other=places)])

    call = plan.emit("pool", settings, source=x, other=places)
    return Emitted(plan.new(size, x.channels), [call], backward)


class Pool(Layer):
    """Takes the arguments of `F.max_pool2d` or `F.avg_pool2d` by name."""

    def __init__(self, average: bool, given: dict[str, Any]) -> None:
        self.average, self.ceil = average, given.get("ceil_mode", False)
        self.kernel, self.padding = _pair(given["kernel_size"]), _pair(given.get("padding", 0))
        self.stride = _pair(given.get("stride") or self.kernel)
        require(_pair(given.get("dilation", 1)) == (1, 1) and max(self.kernel) <= 16)
        require(not given.get("return_indices") and not given.get("divisor_override"))
        if average:  # every window must have the same divisor
            whole = given.get("count_include_pad", True) or self.padding == (0, 0)
            require(whole and not self.ceil)

    def emit(self, plan: Plan, *sources: Map) -> Emitted:
        (x,), size = sources, []
        for side, kernel, stride, pad in zip(
            x.size, self.kernel, self.stride, self.padding, strict=True
        ):
            require(2 * pad <= kernel and (side >= kernel or not self.average))
            steps = (side + 2 * pad - kernel + (stride - 1 if self.ceil else 0)) // stride
            size.append(steps + (steps * stride < side + pad))
        names = ("average", "kernel", "stride", "padding")
        return _pool(plan, x, size, {name: getattr(self, name) for name in names})


def cropped(x: Tensor, like: Tensor) -> Tensor:
    """The top left of `x`: odd sizes come back from a stride-2 round trip a little larger."""
    return x if x.shape[2:] == like.shape[2:] else x[:, :, : like.shape[2], : like.shape[3]]


class Crop(Layer):
    """`cropped`."""

    def emit(self, plan: Plan, *sources: Map) -> Emitted:
        x, like = sources
        return _pool(plan, x, list(map(min, x.size, like.size)), {"average": True})


class Reflect(Layer):
    def __init__(self, module: nn.ReflectionPad2d) -> None:
        self.left, self.right, self.top, self.bottom = module.padding
        require(self.left == self.right >= 0 and self.top == self.bottom >= 0)

    def emit(self, plan: Plan, *sources: Map) -> Emitted:
        (x,), settings = sources, {"padding": (self.top, self.left)}
        height, width = x.size
        require(self.top < height and self.left < width)

        def backward(grad: Map) -> None:
            plan.accumulate(x, lambda: [plan.emit("unreflect", settings, source=grad)])

        out = plan.new((height + 2 * self.top, width + 2 * self.left), x.channels)
        return Emitted(out, [plan.emit("reflect", settings, source=x)], backward)
