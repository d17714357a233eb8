"""Argument checks and small rules that the ops share."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from advfast.errors import InputError
from advfast.shapes import MAX_SIDE

_trusted = ContextVar("trusted", default=False)


def check_images(name: str, images: Tensor) -> None:
    if not isinstance(images, Tensor):
        raise InputError(f"{name} must be a tensor, not {type(images).__name__}")
    if images.dim() != 4 or not images.shape[1]:
        raise InputError(f"{name} must have shape (N, C, H, W), not {tuple(images.shape)}")
    if not images.is_floating_point():
        raise InputError(f"{name} must be floats in [0, 1], not {images.dtype}")
    if images.shape[2] > MAX_SIDE or images.shape[3] > MAX_SIDE:
        raise InputError(f"{name} may be at most {MAX_SIDE} pixels a side")
    if images.shape[1] * images.shape[2] * images.shape[3] >= 2**31:
        raise InputError(f"{name} may hold at most 2³¹ values each, not {tuple(images.shape[1:])}")


def in_unit_range(name: str, values: Tensor) -> Tensor:
    """`values` in [0, 1], which round-off may have left by a little."""
    slack = max(1e-5, torch.finfo(values.dtype).eps)
    if not ((values >= -slack) & (values <= 1 + slack)).all():
        raise InputError(f"{name} must lie in [0, 1], before any normalisation")
    return values.clamp(0, 1)


def check_tensor(
    name: str, tensor: Tensor, shape: tuple[int, ...], device: torch.device, *dtypes: torch.dtype
) -> None:
    if tensor.shape != shape:
        raise InputError(f"{name} must have shape {tuple(shape)}, not {tuple(tensor.shape)}")
    if tensor.device != device:
        raise InputError(f"{name} is on {tensor.device}, but the other inputs are on {device}")
    if dtypes and tensor.dtype not in dtypes:
        raise InputError(f"{name} must be {' or '.join(map(str, dtypes))}, not {tensor.dtype}")


@contextmanager
def trusted() -> Iterator[None]:
    """In this block, no op reads values for a check: on a GPU that would wait for it."""
    token = _trusted.set(True)
    try:
        yield
    finally:
        _trusted.reset(token)


def can_read(tensor: Tensor) -> bool:
    """Whether the values can be fetched for a check. Where not, bad ones give NaN."""
    if torch.compiler.is_compiling() or type(tensor) is not Tensor or tensor.is_meta:
        return False
    return not (_trusted.get() or (tensor.is_cuda and torch.cuda.is_current_stream_capturing()))


def empty_like_images(images: Tensor, dtype: torch.dtype) -> Tensor:
    """A dense batch that is channels-last if `images` is, and is RGB."""
    packed = images.shape[1] == 3 and images.stride(1) == 1
    layout = torch.channels_last if packed else torch.contiguous_format
    return torch.empty(images.shape, dtype=dtype, device=images.device, memory_format=layout)


def widened(tensor: Tensor) -> Tensor:
    """At least fp32: bf16's spacing above 0.5 is about one grey level."""
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()


def clamp(value: Tensor, low: Tensor | float, high: Tensor | float) -> Tensor:
    """A clamp whose gradient passes on the bounds; `torch.clamp`'s depends on the version."""
    return torch.where(value < low, low, torch.where(value > high, high, value))
