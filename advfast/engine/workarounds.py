"""Stand-ins for the torch ops whose gradients are wrong, or need too much memory."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

Size = int | Sequence[int]


def _pair(size: Size) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[-1])


def avg_pool2d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """`F.avg_pool2d`, whose gradient flows only through a pool without padding or overhang.

    Before torch 2.14, CUDA's channels-last gradient is wrong with padding (pytorch/pytorch#188344).
    Inductor's is wrong with `ceil_mode` (pytorch/pytorch#198119). Their forward passes are right.
    """
    kernel, step, (top, left) = _pair(kernel_size), _pair(stride or kernel_size), _pair(padding)
    settings = kernel, step, (top, left), ceil_mode, count_include_pad, divisor_override
    exposed = input.requires_grad and (not input.is_cpu or torch.compiler.is_compiling())
    if not (exposed and (top or left or ceil_mode)):
        return F.avg_pool2d(input, *settings)
    if count_include_pad and not ceil_mode:
        padded = F.pad(input, (left, left, top, top))
        return F.avg_pool2d(padded, kernel, step, divisor_override=divisor_override)
    # The divisors differ from window to window. Pooling ones both ways gives their ratio.
    ones = torch.ones(1, *input.shape[-2:], device=input.device)
    wanted = F.avg_pool2d(ones, *settings)
    bottom, right = (
        (wanted.shape[1 + axis] - 1) * step[axis] + kernel[axis] - ones.shape[1 + axis] - before
        for axis, before in enumerate((top, left))
    )
    pooled, cover = (
        F.avg_pool2d(F.pad(x, (left, right, top, bottom)), kernel, step) for x in (input, ones)
    )
    return (pooled * (wanted / cover)).to(pooled.dtype)


def _avg_pool1d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    kernel, step, pad = (_pair(size)[0] for size in (kernel_size, stride or kernel_size, padding))
    settings = (1, kernel), (1, step), (0, pad), ceil_mode, count_include_pad
    return avg_pool2d(input.unsqueeze(-2), *settings).squeeze(-2)


_POOLS: dict[Any, Any] = {F.avg_pool2d: avg_pool2d, F.avg_pool1d: _avg_pool1d}


class RightPools(TorchFunctionMode):
    """For a network that trains in channels-last, and so is not frozen."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _POOLS.get(func, func)(*args, **(kwargs or {}))


class _FrozenConvolution(torch.autograd.Function):
    """Torch's keeps its input for the backward pass, though only the shape is used.

    Without that, compiled code keeps a ReLU's output as one byte a value, for its mask.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, pad: Any, groups: int
    ) -> Tensor:
        ctx.save_for_backward(weight)
        # The rows and columns that the last stride leaves over.
        left = [(x.shape[2 + i] + 2 * pad[i] - weight.shape[2 + i]) % stride[i] for i in (0, 1)]
        ctx.geometry = stride, pad, left, groups
        return F.conv2d(x, weight, bias, stride, pad, 1, groups)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (weight,) = ctx.saved_tensors
        return F.conv_transpose2d(grad, weight, None, *ctx.geometry), None, None, None, None, None


def _conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Any = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Tensor:
    frozen = not weight.requires_grad and (bias is None or not bias.requires_grad)
    plain = input.dim() == 4 and not isinstance(padding, str) and _pair(dilation) == (1, 1)
    if not (frozen and plain and input.requires_grad):
        return F.conv2d(input, weight, bias, stride, padding, dilation, groups)
    if torch.is_autocast_enabled(input.device.type):  # which does not reach the backward pass
        weight = weight.to(torch.get_autocast_dtype(input.device.type))
    return _FrozenConvolution.apply(input, weight, bias, _pair(stride), _pair(padding), groups)


class UnderCompile(TorchFunctionMode):
    """For a frozen module that `torch.compile` traces. Only a pure one may go `channels_last`."""

    def __init__(self, channels_last: bool) -> None:
        super().__init__()
        self.channels_last = channels_last

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.conv2d:
            if self.channels_last and len(args) > 1:
                args = (args[0], args[1].contiguous(memory_format=torch.channels_last), *args[2:])
            return _conv2d(*args, **kwargs)
        if self.channels_last and func in (Tensor.view, Tensor.view_as):
            args = (args[0].contiguous(), *args[1:])
        return _POOLS.get(func, func)(*args, **kwargs)
