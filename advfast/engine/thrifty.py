"""Frozen layers for torch to run. Its own keep inputs that only a weight's gradient needs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.grad import conv2d_input

from advfast.engine.mixing import mixed
from advfast.engine.region import unobserved

Function = Callable[[Tensor], Tensor]


class _Affine(torch.autograd.Function):
    """An affine function, whose gradient does not depend on its input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, function: Function, transpose: Function) -> Tensor:
        ctx.transpose = transpose
        return function(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transpose(grad), None, None


def _applies(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled() and x.dim() == 4 and unobserved([x])


def convolve(layer: nn.Conv2d, x: Tensor) -> Tensor:
    """For a copy of a layer, whose weight never changes."""
    if not _applies(x) or isinstance(layer.padding, str) or layer.padding_mode != "zeros":
        return layer.forward(x)
    window = {name: getattr(layer, name) for name in ("stride", "padding", "dilation", "groups")}
    transpose = partial(conv2d_input, x.shape, layer.weight, **window)
    return mixed(_Affine.apply(x, layer.forward, transpose))


def normalise(norm: nn.BatchNorm2d, scale: Tensor, x: Tensor) -> Tensor:
    """For a copy of a layer in evaluation mode, which multiplies its channels by `scale`."""
    if not _applies(x):
        return norm.forward(x)
    return _Affine.apply(x, norm.forward, lambda grad: grad * scale.to(grad.dtype))
