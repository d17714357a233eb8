"""CBLA's three views of a batch, normalised and cast for the surrogate."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from advfast.errors import InputError
from advfast.native import extension
from advfast.ops.checks import (
    can_read,
    check_images,
    check_tensor,
    clamp,
    empty_like_images,
    widened,
)
from advfast.ops.dispatch import Kernel, backend_for, strided
from advfast.ops.sample_views import COLUMNS
from advfast.ops.uploads import per_channel

_TURNS = COLUMNS.index("turns")
_KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def sic_views(
    images: Tensor,
    params: Tensor,
    *,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """The plain, appearance and spatial views of (N, C, H, W) images (CBLA, Eq. 28).

    The appearance view is crop, flip, brightness, contrast, saturation, hue and greyscale in that
    order, each as in torchvision. The spatial view is `torch.rot90`. `params` comes from
    `sample_views` and gets no gradient. Unless there are three channels, each is a grey image:
    contrast is about its own mean, and saturation, hue and greyscale leave it alone.

    Returns (view - mean) / std as one channels-last (3N, C, H, W) batch of `dtype`, which defaults
    to that of the images. The arithmetic is in fp32 or wider.
    """
    check_images("images", images)
    check_tensor("params", params, (images.shape[0], len(COLUMNS)), images.device)
    dtype = dtype or images.dtype
    if not dtype.is_floating_point:
        raise InputError(f"dtype must be a float type, not {dtype}")
    channels = images.shape[1]
    means, stds = _each("mean", mean, 0.0, channels), _each("std", std, 1.0, channels)
    if not all(value > 0 for value in stds):
        raise InputError(f"std must be positive, not {stds}")
    scale = [1 / value for value in stds]
    shift = [-value * factor for value, factor in zip(means, scale, strict=True)]
    params, backend = params.detach().float(), backend_for(images)
    # Square images take any turn, so a GPU need not be waited for.
    if backend != "cpp" and (images.is_cpu or not _is_square(images)) and can_read(params):
        _check_turns(images, params)
    if backend == "reference" or dtype not in _KERNEL_DTYPES:
        return reference(widened(images), params, scale, shift, dtype)
    if backend == "cpp" and dtype is torch.float16:
        return _forward(widened(images), params, scale, shift, torch.float32).half()
    return _forward(widened(images), params, scale, shift, dtype)


def reference(
    images: Tensor,
    params: Tensor,
    scale: list[float],
    shift: list[float],
    dtype: torch.dtype,
    crop: bool = True,
) -> Tensor:
    """The specification. `crop=False` skips the resampling, for boxes known to be whole."""
    if not images.numel():
        return images.repeat(3, 1, 1, 1).to(dtype, memory_format=torch.channels_last)
    columns = params.to(images.dtype)[:, :, None, None, None].unbind(1)
    flip, brightness, contrast, saturation, hue, grey, turns, top, left, height, width = columns

    x = _enlarge(_enlarge(images, 2, top, height), 3, left, width) if crop else images
    x = torch.where(flip != 0, x.flip(3), x)
    x = clamp(brightness * x, 0.0, 1.0)
    x = clamp(contrast * x + (1 - contrast) * _luma(x).mean((2, 3), keepdim=True), 0.0, 1.0)
    if images.shape[1] == 3:
        x = clamp(saturation * x + (1 - saturation) * _luma(x), 0.0, 1.0)
        x = torch.where(hue != 0, _shift_hue(x, hue), x)
        x = torch.where(grey != 0, _luma(x), x)

    spatial = torch.where(turns == 0, images, torch.nan)
    for k in (1, 2, 3) if _is_square(images) else (2,):
        spatial = torch.where(turns == k, images.rot90(k, (2, 3)), spatial)

    views = torch.cat([images, x, spatial])
    views = views * per_channel(scale, images) + per_channel(shift, images)
    return views.to(dtype).contiguous(memory_format=torch.channels_last)


def _enlarge(x: Tensor, dim: int, position: Tensor, fraction: Tensor) -> Tensor:
    """Bilinear enlargement of a whole-pixel span of one axis, as in `resized_crop`."""
    size = x.shape[dim]
    exact = torch.float32 if x.is_mps else torch.float64
    span = (fraction.to(exact) * size + 0.5).floor().long().clamp(1, size)
    start = (position.to(exact) * (size - span) + 0.5).floor().long().clamp(min=0)
    start = start.minimum(size - span)
    place = torch.arange(size, device=x.device).view([-1] + [1] * (3 - dim))
    scaled = ((2 * place + 1) * span - size).clamp(min=0)
    low = scaled // (2 * size)
    weight = (scaled - low * 2 * size).to(x.dtype) / (2 * size)
    first = x.gather(dim, (start + low).expand_as(x))
    second = x.gather(dim, (start + (low + 1).minimum(span - 1)).expand_as(x))
    return torch.where(span == size, x, first + weight * (second - first))


def _luma(x: Tensor) -> Tensor:
    if x.shape[1] != 3:
        return x
    return 0.2989 * x[:, :1] + 0.587 * x[:, 1:2] + 0.114 * x[:, 2:]


def _shift_hue(x: Tensor, shift: Tensor) -> Tensor:
    """RGB to HSV and back in closed form. Ties go to the first channel, as in torchvision."""
    r, g, b = x.split(1, dim=1)
    upper, lower = torch.where(g >= b, g, b), torch.where(g <= b, g, b)
    top = torch.where(r >= upper, r, upper)
    spread = top - torch.where(r <= lower, r, lower)
    divisor = torch.where(spread > 0, spread, 1.0)
    sextant = torch.where(
        r >= upper,
        (g - b) / divisor,
        torch.where(g >= b, 2 + (b - r) / divisor, 4 + (r - g) / divisor),
    )
    phase = (torch.cat([sextant + 5, sextant + 3, sextant + 1], dim=1) + 6 * shift) % 6
    falling = torch.where(phase < 3, 1.0, torch.where(phase < 4, 4 - phase, 0.0))
    return top - spread * torch.where(phase < 1, phase, falling)


def _each(name: str, values: Sequence[float] | None, default: float, count: int) -> list[float]:
    if values is None:
        return [default] * count
    if len(values) != count:
        raise InputError(f"{name} needs one value for each of {count} channels, not {len(values)}")
    return [float(value) for value in values]


def _is_square(images: Tensor) -> bool:
    return images.shape[2] == images.shape[3]


def _check_turns(images: Tensor, params: Tensor) -> None:
    if not set(params[:, _TURNS].tolist()) <= ({0, 1, 2, 3} if _is_square(images) else {0, 2}):
        raise InputError(
            "turns must be 0 to 3, and 0 or 2 for images that are not square:"
            " use sample_views(n, square=False) for those"
        )


def _means_shape(images: Tensor) -> tuple[int, ...]:
    """A mean for each RGB image, or else a row of them for each channel."""
    count, channels = images.shape[:2]
    return (count,) if channels == 3 else (channels, count)


def _check(
    images: Tensor, params: Tensor, dtype: torch.dtype, *by_channel: list[float]
) -> tuple[int, ...]:
    """Returns the shape of the views."""
    check_images("images", images)
    if any(len(values) != images.shape[1] for values in by_channel):
        raise InputError("scale and shift need a value for each channel")
    check_tensor("images", images, images.shape, images.device, torch.float32)
    check_tensor("params", params, (images.shape[0], len(COLUMNS)), images.device, torch.float32)
    if dtype not in _KERNEL_DTYPES:
        raise InputError(f"the kernels do not write {dtype}")
    return (3 * images.shape[0], *images.shape[1:])


def _allocate(
    images: Tensor, params: Tensor, scale: list[float], shift: list[float], dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    shape = _check(images, params, dtype, scale, shift)
    out = torch.empty(shape, dtype=dtype, device=images.device, memory_format=torch.channels_last)
    return out, images.new_empty(_means_shape(images))


def _cpp(
    images: Tensor,
    params: Tensor,
    scale: list[float],
    shift: list[float],
    dtype: torch.dtype,
    out: Tensor,
    grey_means: Tensor,
) -> None:
    check_tensor("views", out, out.shape, out.device, torch.float32, torch.bfloat16)
    _check_turns(images, params)
    params = params.contiguous()
    if not out.numel():
        grey_means.zero_()
        return
    extension.sic_views(
        images.shape, strided(images), params.data_ptr(), scale, shift, strided(out),
        grey_means.data_ptr(), torch.get_num_threads(),
    )  # fmt: skip


def _allocate_backward(
    grad: Tensor, images: Tensor, params: Tensor, grey_means: Tensor, scale: list[float]
) -> Tensor:
    check_tensor("grad", grad, _check(images, params, grad.dtype, scale), images.device)
    check_tensor("grey_means", grey_means, _means_shape(images), images.device, torch.float32)
    return empty_like_images(images, torch.float32)


def _cpp_backward(
    grad: Tensor,
    images: Tensor,
    params: Tensor,
    grey_means: Tensor,
    scale: list[float],
    out: Tensor,
) -> None:
    check_tensor("grad", grad, grad.shape, grad.device, torch.float32, torch.bfloat16)
    params, grey_means = params.contiguous(), grey_means.contiguous()
    if out.numel():
        extension.sic_views_backward(
            images.shape, strided(grad), strided(images), params.data_ptr(), grey_means.data_ptr(),
            scale, strided(out), torch.get_num_threads(),
        )  # fmt: skip


def _save(ctx: Any, inputs: tuple[Any, ...], grey_means: Tensor) -> None:
    images, params, ctx.scale = inputs[:3]
    ctx.save_for_backward(images, params, grey_means)


def _gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _backward(grad, *ctx.saved_tensors, ctx.scale), None, None, None, None


_forward = Kernel(
    "sic_views(Tensor images, Tensor params, float[] scale, float[] shift, ScalarType dtype)"
    " -> (Tensor, Tensor)",
    _allocate,
    _cpp,
)
_backward = Kernel(
    "sic_views_backward(Tensor grad, Tensor images, Tensor params, Tensor grey_means,"
    " float[] scale) -> Tensor",
    _allocate_backward,
    _cpp_backward,
)
_forward.differentiate(_save, _gradient)
