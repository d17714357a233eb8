"""sic_views on square tiles. Contrast needs a mean over the image, so each way is two launches.

`p` points at an image's row of `table`, the op's `params` (a name that Triton's launcher keeps
for itself), with the columns of `advfast.ops.sample_views.COLUMNS`.

Images that are not RGB go a channel at a time, with CHANNELS = 1. That channel is read as red,
green and blue alike, and the compiler drops the work on the two that are never stored.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as T

from advfast.kernels.colour import (
    clamp01,
    from_luma,
    grey_jitter,
    jitter,
    jitter_backward,
    luma,
    unclamped,
)
from advfast.kernels.tiles import TILE, WARPS, gather, is_packed, pixels, read, read_turned, write


@triton.jit
def _tile(table: T, height: T, width: T) -> T:
    """The image, its parameters, and the tile's first row and column."""
    across = tl.cdiv(width, TILE)
    tiles = across * tl.cdiv(height, TILE)
    n, tile = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles
    return n, table + 11 * n, tile // across * TILE, tile % across * TILE


@triton.jit
def _image(batch: T, strides: T, n: T) -> T:
    return batch + n * strides[0], strides[1], strides[2], strides[3]


@triton.jit
def _rounded(fraction: T, size: T, least: T) -> T:
    """In float64, where the product is exact, so that every backend crops the same box."""
    value = tl.floor(fraction.to(tl.float64) * size + 0.5)
    return tl.where(value >= size, size, tl.where(value > least, value, least)).to(tl.int32)


@triton.jit
def _box(p: T, height: T, width: T) -> T:
    rows, columns = _rounded(tl.load(p + 9), height, 1), _rounded(tl.load(p + 10), width, 1)
    top = _rounded(tl.load(p + 7), height - rows, 0)
    return top, _rounded(tl.load(p + 8), width - columns, 0), rows, columns


@triton.jit
def _taps(place: T, span: T, size: T) -> T:
    """The two pixels of a span that an enlarged pixel mixes, and the weight of the second."""
    scaled = tl.maximum((2 * place + 1) * span - size, 0)
    low = scaled // (2 * size)
    return low, tl.minimum(low + 1, span - 1), (scaled - low * 2 * size) / (2.0 * size)


@triton.jit
def _mix(first: T, second: T, weight: T) -> T:
    return (
        first[0] + weight * (second[0] - first[0]),
        first[1] + weight * (second[1] - first[1]),
        first[2] + weight * (second[2] - first[2]),
    )


@triton.jit
def _read_lit(image: T, p: T, row: T, column: T, height: T, width: T, PACKED: tl.constexpr) -> T:
    """The appearance view up to brightness, before its clamp."""
    top, left, rows, columns = _box(p, height, width)
    flip = tl.load(p) != 0
    if (rows == height) & (columns == width):
        r, g, b = read(image, row, column, False, flip, height, width, PACKED)
    else:
        y, x, valid = pixels(row, column, height, width)
        y0, y1, down = _taps(y, rows, height)
        x0, x1, right = _taps(tl.where(flip, width - 1 - x, x), columns, width)
        y0, y1, x0, x1 = top + y0, top + y1, left + x0, left + x1
        first = _mix(gather(image, y0, x0, valid), gather(image, y1, x0, valid), down)
        second = _mix(gather(image, y0, x1, valid), gather(image, y1, x1, valid), down)
        r, g, b = _mix(first, second, right)
    brightness = tl.load(p + 1)
    return brightness * r, brightness * g, brightness * b


@triton.jit
def grey_kernel(
    images: T, strides: T, table: T, sums: T, height: T, width: T,
    IMAGES: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """Here and below, IMAGES, GRAD and OUT say whether that batch is packed."""
    n, p, row, column = _tile(table, height, width)
    _, _, valid = pixels(row, column, height, width)
    r, g, b = _read_lit(_image(images, strides, n), p, row, column, height, width, IMAGES)
    grey = clamp01(r)
    if CHANNELS == 3:
        grey = luma(grey, clamp01(g), clamp01(b))
    grey = tl.where(valid, grey, 0.0)
    tl.store(sums + tl.program_id(0), tl.sum(grey) / (height * width))


@triton.jit
def forward_kernel(
    images: T, strides: T, table: T, grey_means: T, out: T, out_strides: T,
    scale: T, shift: T, count: T, height: T, width: T, IMAGES: tl.constexpr, OUT: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    n, p, row, column = _tile(table, height, width)
    image = _image(images, strides, n)
    r, g, b = _read_lit(image, p, row, column, height, width, IMAGES)
    if CHANNELS == 3:
        r, g, b = jitter(r, g, b, p, tl.load(grey_means + n))
    else:
        r, _ = grey_jitter(r, p, tl.load(grey_means + n))
    views = (
        read(image, row, column, False, False, height, width, IMAGES),
        (r, g, b),
        read_turned(image, row, column, tl.load(p + 6), height, width, IMAGES),
    )
    for i in tl.static_range(3):
        view = _image(out, out_strides, i * count + n)
        write(view, row, column, views[i], scale, shift, height, width, OUT, CHANNELS)


@triton.jit
def colour_backward_kernel(
    grad: T, grad_strides: T, images: T, strides: T, table: T, grey_means: T, partial: T, sums: T,
    scale: T, count: T, height: T, width: T, GRAD: tl.constexpr, IMAGES: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the gradient at the contrast blend. Its lowest bit says if brightness passes it."""
    n, p, row, column = _tile(table, height, width)
    y, x, valid = pixels(row, column, height, width)
    lit = _read_lit(_image(images, strides, n), p, row, column, height, width, IMAGES)
    outer = _image(grad, grad_strides, count + n)
    dr, dg, db = read(outer, row, column, False, False, height, width, GRAD)
    if CHANNELS == 3:
        inner = jitter_backward(
            lit[0], lit[1], lit[2], p, tl.load(grey_means + n),
            scale[0] * dr, scale[1] * dg, scale[2] * db,
        )  # fmt: skip
    else:
        _, passes = grey_jitter(lit[0], p, tl.load(grey_means + n))
        inner = tl.where(passes, scale[0] * dr, 0.0), 0.0, 0.0
    for c in tl.static_range(CHANNELS):
        bits = inner[c].to(tl.int32, bitcast=True) & -2 | unclamped(lit[c]).to(tl.int32)
        tl.store(partial + ((CHANNELS * n + c) * height + y) * width + x, bits, valid)
    total = tl.sum(tl.where(valid, inner[0] + inner[1] + inner[2], 0.0))
    tl.store(sums + tl.program_id(0), total / (height * width))


@triton.jit
def _share(source: T, place: T, span: T, size: T) -> T:
    """The weight of pixel `source` of a span in the enlarged pixel `place`."""
    low, high, weight = _taps(place, span, size)
    share = tl.where(low == source, 1 - weight, 0.0) + tl.where(high == source, weight, 0.0)
    return tl.where(place < size, share, 0.0)


@triton.jit
def _first_reader(source: T, span: T, size: T) -> T:
    """The first enlarged pixel that lies past pixel `source - 1` of the span."""
    return tl.maximum((2 * source - 1) * size + span, 0) // (2 * span)


@triton.jit
def _unpacked(at: T, valid: T, contrast: T, by_mean: T) -> T:
    bits = tl.load(at, valid, other=0)
    value = contrast * (bits & -2).to(tl.float32, bitcast=True) + by_mean
    return tl.where((bits & 1) == 1, value, 0.0)


@triton.jit
def backward_kernel(
    grad: T, grad_strides: T, table: T, partial: T, by_means: T, out: T, out_strides: T,
    scale: T, count: T, height: T, width: T, GRAD: tl.constexpr, OUT: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    n, p, row, column = _tile(table, height, width)
    y, x, valid = pixels(row, column, height, width)
    top, left, rows, columns = _box(p, height, width)
    flip, contrast = tl.load(p) != 0, tl.load(p + 2)
    mr = (1 - contrast) * tl.load(by_means + n)
    if CHANNELS == 3:
        mr, mg, mb = from_luma(mr)
    plane = height * width
    partial += CHANNELS * n * plane

    # Each pixel gathers from those that read it, so no atomics are needed and runs repeat exactly.
    y0, x0 = _first_reader(y - top, rows, height), _first_reader(x - left, columns, width)
    r = tl.zeros([TILE, TILE], tl.float32)
    g, b = r, r
    for i in range(tl.where(rows == height, 1, tl.cdiv(2 * height, rows))):
        down = _share(y - top, y0 + i, rows, height)
        for j in range(tl.where(columns == width, 1, tl.cdiv(2 * width, columns))):
            share = down * _share(x - left, x0 + j, columns, width)
            at = partial + ((y0 + i) * width + tl.where(flip, width - 1 - x0 - j, x0 + j))
            used = valid & (share > 0)
            r += share * _unpacked(at, used, contrast, mr)
            if CHANNELS == 3:
                g += share * _unpacked(at + plane, used, contrast, mg)
                b += share * _unpacked(at + 2 * plane, used, contrast, mb)

    turns, brightness = tl.load(p + 6), tl.load(p + 1)
    back = tl.where((turns == 1) | (turns == 3), 4 - turns, turns)
    plain, spatial = _image(grad, grad_strides, n), _image(grad, grad_strides, 2 * count + n)
    pr, pg, pb = read(plain, row, column, False, False, height, width, GRAD)
    sr, sg, sb = read_turned(spatial, row, column, back, height, width, GRAD)
    both, appearance = (pr + sr, pg + sg, pb + sb), (brightness * r, brightness * g, brightness * b)
    image = _image(out, out_strides, n)
    write(image, row, column, both, scale, appearance, height, width, OUT, CHANNELS)


def _batch(tensor: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    """The tensor and its strides, such that offsets within one image fit in 32 bits."""
    if sum(tensor.shape[dim] * _strides(tensor)[dim] for dim in (1, 2, 3)) >= 2**31:
        tensor = tensor.contiguous()
    return tensor, _strides(tensor)


def _strides(tensor: Tensor) -> tuple[int, ...]:
    image, channel, row, column = tensor.stride()
    return image, channel if tensor.shape[1] == 3 else 0, row, column


def _tile_sums(images: Tensor) -> Tensor:
    count, _, height, width = images.shape
    return images.new_empty(count, triton.cdiv(height, TILE.value) * triton.cdiv(width, TILE.value))


def _parts(images: Tensor, grey_means: Tensor) -> list[tuple[slice, Tensor]]:
    """The channels of each launch, with their means."""
    if images.shape[1] == 3:
        return [(slice(None), grey_means)]
    return [(slice(c, c + 1), means) for c, means in enumerate(grey_means)]


def _three(values: list[float]) -> tuple[float, ...]:
    return tuple(3 * values)[:3]


def sic_views(
    images: Tensor,
    params: Tensor,
    scale: list[float],
    shift: list[float],
    dtype: torch.dtype,
    out: Tensor,
    grey_means: Tensor,
) -> None:
    if not out.numel():
        grey_means.zero_()
        return
    count, _, height, width = images.shape
    params, sums = params.contiguous(), _tile_sums(images)
    for part, means in _parts(images, grey_means):
        inputs, views = (*_batch(images[:, part]), params), out[:, part]
        options = {"IMAGES": is_packed(inputs[0]), "CHANNELS": views.shape[1], "num_warps": WARPS}
        grey_kernel[(sums.numel(),)](*inputs, sums, height, width, **options)
        torch.sum(sums, dim=1, out=means)
        forward_kernel[(sums.numel(),)](
            *inputs, means, views, _strides(views), _three(scale[part]), _three(shift[part]),
            count, height, width, OUT=is_packed(views), **options,
        )  # fmt: skip


def sic_views_backward(
    grad: Tensor,
    images: Tensor,
    params: Tensor,
    grey_means: Tensor,
    scale: list[float],
    out: Tensor,
) -> None:
    if not out.numel():
        return
    count, _, height, width = images.shape
    params, sums = params.contiguous(), _tile_sums(images)
    for part, means in _parts(images, grey_means.contiguous()):
        outer, inner, result = _batch(grad[:, part]), _batch(images[:, part]), out[:, part]
        partial = torch.empty(result.shape, dtype=torch.int32, device=images.device)
        options = {"GRAD": is_packed(outer[0]), "CHANNELS": result.shape[1], "num_warps": WARPS}
        colour_backward_kernel[(sums.numel(),)](
            *outer, *inner, params, means, partial, sums, _three(scale[part]),
            count, height, width, IMAGES=is_packed(inner[0]), **options,
        )  # fmt: skip
        backward_kernel[(sums.numel(),)](
            *outer, params, partial, sums.sum(1), result, _strides(result), _three(scale[part]),
            count, height, width, OUT=is_packed(result), **options,
        )  # fmt: skip
