"""The fused ops, forward and backward."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from advfast import ops
from advfast.bench import plain
from advfast.bench.case import (
    Case,
    Compiler,
    Contenders,
    Device,
    Work,
    check_counts,
    compiled,
    uncompiled,
)
from advfast.training.hardware import pick_device

_EPS = 16 / 255


def _with_gradient(function: Callable[..., Tensor], x: Tensor, *rest: Any) -> Work:
    x.requires_grad_()
    y = function(x, *rest)
    outer = torch.empty_like(y).copy_(torch.randn(y.shape))  # the same values in any layout
    return lambda: torch.autograd.grad(function(x, *rest), x, outer)


def _shape(batch: int, size: int) -> tuple[tuple[int, ...], str, int]:
    """A batch's shape, its name and its number of values."""
    check_counts(batch=batch, size=size)
    return (batch, 3, size, size), f"{batch}×3×{size}×{size}", batch * 3 * size**2


def copy(device: Device = None, *, batch: int = 16, size: int = 224) -> Case:
    """The memory's bandwidth, which bounds that of the ops."""
    where, (shape, name, values) = pick_device(device), _shape(batch, size)

    def contender() -> Work:
        return partial(torch.zeros(shape, device=where).copy_, torch.rand(shape, device=where))

    return Case(f"copy {name}", where, {"copy": contender}, 8 * values)


def smooth_project(
    device: Device = None, *, batch: int = 16, size: int = 224, channels_last: bool = False
) -> Case:
    where, (shape, name, values) = pick_device(device), _shape(batch, size)

    def make(function: Callable[..., Tensor], *rest: Tensor) -> Work:
        layout = plain.Form(channels_last=channels_last).layout
        clean = torch.rand(shape, device=where).contiguous(memory_format=layout)
        return _with_gradient(function, torch.rand_like(clean), clean, _EPS, *rest)

    def baseline(compiler: Compiler) -> Work:
        return make(compiler(plain.smooth_project), plain.gaussian(where))

    def as_channels(compiler: Compiler) -> Work:
        """Only the projection is compiled: the compiler would reorder the convolution's memory."""
        project, kernel = compiler(plain.project), plain.gaussian(where)
        return make(lambda x, *rest: project(plain.smooth_as_channels(x, kernel), *rest))

    contenders: Contenders = {
        "advfast": partial(make, ops.smooth_project),
        "eager": partial(baseline, uncompiled),
        **compiled(where, baseline),
        **compiled(where, lambda compiler: make(compiler(plain.smooth_project_slices)), " slices"),
        **compiled(where, as_channels, " channels"),
    }
    # Three images forward and two backward, and a byte a value that passes between them.
    title = f"smooth_project {name}{', channels-last' * channels_last}"
    return Case(title, where, contenders, (5 * 4 + 2) * values)


def sic_views(
    device: Device = None,
    *,
    batch: int = 16,
    size: int = 224,
    dtype: torch.dtype = torch.float32,
    crop: float | None = None,
) -> Case:
    where, (shape, name, values) = pick_device(device), _shape(batch, size)

    def make(function: Callable[..., Tensor], *rest: Any) -> Work:
        draws = torch.Generator().manual_seed(0)
        params = ops.sample_views(batch, crop=crop, generator=draws, device=where)
        return _with_gradient(function, torch.rand(shape, device=where), params, *rest)

    def baseline(compiler: Compiler) -> Work:
        return make(compiler(plain.sic_views), dtype, crop is not None)

    fused = partial(ops.sic_views, mean=plain.MEAN, std=plain.STD, dtype=dtype)
    contenders: Contenders = {
        "advfast": partial(make, fused),
        "eager": partial(baseline, uncompiled),
        **compiled(where, baseline),
    }
    title = f"sic_views {name} to {str(dtype).removeprefix('torch.')}{', cropped' * bool(crop)}"
    # The images twice and their gradient; three views and their gradients.
    return Case(title, where, contenders, (3 * 4 + 6 * dtype.itemsize) * values)


def cosine_loss(device: Device = None, *, batch: int = 48, classes: int = 1000) -> Case:
    check_counts(batch=batch, classes=classes)
    where = pick_device(device)

    def make(function: Callable[..., Tensor]) -> Work:
        return _with_gradient(function, torch.randn(batch, classes, device=where), 0)

    contenders: Contenders = {
        "advfast": partial(make, ops.cosine_loss),
        "eager": partial(make, plain.cosine_loss),
        **compiled(where, lambda compiler: make(compiler(plain.cosine_loss))),
    }
    return Case(f"cosine_loss {batch}×{classes}", where, contenders, 8 * batch * classes)


def projected_step(
    device: Device = None, *, batch: int = 16, size: int = 224, norm: str = "linf"
) -> Case:
    where, (shape, name, values) = pick_device(device), _shape(batch, size)

    def make(function: Callable[..., Tensor]) -> Work:
        images, grad, clean, previous = torch.rand(4, *shape, device=where)
        step = torch.rand(batch, device=where)
        options = {"previous": previous, "momentum": 0.25, "norm": norm}
        return partial(function, images, grad - 0.5, clean, _EPS, step, **options)

    contenders: Contenders = {
        "advfast": partial(make, ops.projected_step),
        "eager": partial(make, plain.projected_step),
        **compiled(where, lambda compiler: make(compiler(plain.projected_step))),
    }
    return Case(f"projected_step {name}, {norm}", where, contenders, 5 * 4 * values)
