"""Square tiles of an RGB image, read and written along its rows.

An image is a tuple: its first element's pointer and its channel, row and column strides. A PACKED
one is channels-last with a width that divides by 4, so four pixels move as three vectors.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as T

from advfast.kernels.quads import join4, split4

TILE = tl.constexpr(32)
WARPS = 8  # four pixels a thread


def is_packed(images: Tensor) -> bool:
    whole_pixels = images.shape[1] == images.stride(3) == 3 and images.stride(1) == 1
    return whole_pixels and images.shape[3] % 4 == 0


@triton.jit
def pixels(top: T, left: T, height: T, width: T) -> T:
    y, x = top + tl.arange(0, TILE)[:, None], left + tl.arange(0, TILE)[None, :]
    return y, x, (y < height) & (x < width)


@triton.jit
def _quads(top: T, left: T, height: T, width: T) -> T:
    """The same for the first of every four pixels, as a column."""
    quad = tl.arange(0, TILE * TILE // 4)[:, None]
    y, x = top + quad // (TILE // 4), left + quad % (TILE // 4) * 4
    return y, x, (y < height) & (x < width)


@triton.jit
def gather(image: T, y: T, x: T, valid: T) -> T:
    at = image[0] + (y * image[2] + x * image[3])
    return (
        tl.load(at, valid, other=0.0).to(tl.float32),
        tl.load(at + image[1], valid, other=0.0).to(tl.float32),
        tl.load(at + 2 * image[1], valid, other=0.0).to(tl.float32),
    )


@triton.jit
def _channel(first: T, second: T, third: T, fourth: T, mirror: T) -> T:
    quads = join4(
        tl.where(mirror, fourth, first), tl.where(mirror, third, second),
        tl.where(mirror, second, third), tl.where(mirror, first, fourth),
    )  # fmt: skip
    return tl.reshape(quads, [TILE, TILE])


@triton.jit
def read(
    image: T, top: T, left: T, upend: T, mirror: T, height: T, width: T, PACKED: tl.constexpr
) -> T:
    """A tile of the image, after that is turned upside down and mirrored, if so asked."""
    if PACKED:
        y, x, valid = _quads(top, left, height, width)
        # In whole quads, so that the compiler sees the alignment.
        y, quad = tl.where(upend, height - 1 - y, y), tl.where(mirror, width - 4 - x, x) // 4
        at = image[0] + (y * image[2] + 12 * quad + tl.arange(0, 4)[None, :])
        r0, g0, b0, r1 = split4(tl.load(at, valid, other=0.0).to(tl.float32))
        g1, b1, r2, g2 = split4(tl.load(at + 4, valid, other=0.0).to(tl.float32))
        b2, r3, g3, b3 = split4(tl.load(at + 8, valid, other=0.0).to(tl.float32))
        r = _channel(r0, r1, r2, r3, mirror)
        g = _channel(g0, g1, g2, g3, mirror)
        b = _channel(b0, b1, b2, b3, mirror)
    else:
        y, x, valid = pixels(top, left, height, width)
        y, x = tl.where(upend, height - 1 - y, y), tl.where(mirror, width - 1 - x, x)
        r, g, b = gather(image, y, x, valid)
    return r, g, b


@triton.jit
def read_turned(
    image: T, top: T, left: T, turns: T, height: T, width: T, PACKED: tl.constexpr
) -> T:
    """A tile of `rot90(image, turns)`. It is read along the source's rows, and turned on chip."""
    odd = (turns == 1) | (turns == 3)
    upend, mirror = (turns == 2) | (turns == 3), (turns == 1) | (turns == 2)
    row, column = tl.where(odd, left, top), tl.where(odd, top, left)
    r, g, b = read(image, row, column, upend, mirror, height, width, PACKED)
    if odd:
        r, g, b = tl.trans(r), tl.trans(g), tl.trans(b)
    known = (turns == 0) | (turns == 2) | (odd & (height == width))
    poison = tl.where(known, 0.0, float("nan"))
    return r + poison, g + poison, b + poison


@triton.jit
def write(
    image: T, top: T, left: T, rgb: T, scale: T, shift: T, height: T, width: T,
    PACKED: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """Stores rgb * scale + shift, or its first channel alone."""
    if PACKED:
        r0, r1, r2, r3 = split4(tl.reshape(rgb[0] * scale[0] + shift[0], [TILE * TILE // 4, 4]))
        g0, g1, g2, g3 = split4(tl.reshape(rgb[1] * scale[1] + shift[1], [TILE * TILE // 4, 4]))
        b0, b1, b2, b3 = split4(tl.reshape(rgb[2] * scale[2] + shift[2], [TILE * TILE // 4, 4]))
        # One store of 12 values in 16 places: three would each fill a third of every cache line.
        first, second, third = join4(r0, g0, b0, r1), join4(g1, b1, r2, g2), join4(b2, r3, g3, b3)
        vectors = tl.permute(tl.join(tl.join(first, third), tl.join(second, third)), 0, 2, 3, 1)
        y, x, valid = _quads(top, left, height, width)
        place = tl.arange(0, 16)[None, :]
        values = tl.reshape(vectors, [TILE * TILE // 4, 16])
        tl.store(image[0] + (y * image[2] + 3 * x + place), values, valid & (place < 12))
    else:
        y, x, valid = pixels(top, left, height, width)
        at = image[0] + (y * image[2] + x * image[3])
        for c in tl.static_range(CHANNELS):
            tl.store(at + c * image[1], rgb[c] * scale[c] + shift[c], valid)
