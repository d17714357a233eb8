"""A convolution whose weights get no gradient, and which so need not keep its input."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class FrozenConv(nn.Module):
    """Torch's keeps its input for the backward pass, though only the shape is used.

    Without that, compiled code keeps a ReLU's output as one byte a value, for its mask. Eager
    code keeps it whole in any case, and so runs the plain layer.
    """

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv = conv

    @staticmethod
    def takes(conv: nn.Conv2d) -> bool:
        plain = conv.padding_mode == "zeros" and not isinstance(conv.padding, str)
        return plain and conv.dilation == (1, 1)

    def forward(self, x: Tensor) -> Tensor:
        conv = self.conv
        if not (torch.compiler.is_compiling() and x.requires_grad and x.dim() == 4):
            return conv(x)
        return _Convolve.apply(x, conv.weight, conv.bias, conv.stride, conv.padding, conv.groups)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        stride: Any,
        padding: Any,
        groups: int,
    ) -> Tensor:
        ctx.save_for_backward(weight)
        # The rows and columns that the last stride leaves over.
        left = [(x.shape[2 + i] + 2 * padding[i] - weight.shape[2 + i]) % stride[i] for i in (0, 1)]
        ctx.geometry = stride, padding, left, groups
        return F.conv2d(x, weight, bias, stride, padding, 1, groups)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (weight,) = ctx.saved_tensors
        return F.conv_transpose2d(grad, weight, None, *ctx.geometry), None, None, None, None, None
