"""The colour jitters on a tile of pixels, with their gradients. The twin of csrc/ops/colour.h."""

import triton
import triton.language as tl
from triton.language import tensor as T


@triton.jit
def luma(r: T, g: T, b: T) -> T:
    return 0.2989 * r + 0.587 * g + 0.114 * b


@triton.jit
def from_luma(grad: T) -> T:
    return 0.2989 * grad, 0.587 * grad, 0.114 * grad


@triton.jit
def clamp01(x: T) -> T:
    return tl.where(x < 0, 0.0, tl.where(x > 1, 1.0, x))  # selects keep a NaN


@triton.jit
def unclamped(x: T) -> T:
    return (x >= 0) & (x <= 1)


@triton.jit
def _blend(r: T, g: T, b: T, ratio: T, other: T) -> T:
    base = (1 - ratio) * other
    return ratio * r + base, ratio * g + base, ratio * b + base


@triton.jit
def _wrap(k: T) -> T:
    return tl.where(k >= 6, k - 6, k)


@triton.jit
def _ramp(k: T) -> T:
    return clamp01(tl.where(k < 2, k, 4 - k))


@triton.jit
def _slope(k: T) -> T:
    return tl.where(k < 1, 1.0, tl.where((k >= 3) & (k < 4), -1.0, 0.0))


@triton.jit
def _hue(r: T, g: T, b: T, shift: T) -> T:
    """A channel with phase k becomes top - spread * ramp(k)."""
    upper, lower = tl.where(g > b, g, b), tl.where(g < b, g, b)
    top = tl.where(r >= upper, r, upper)
    spread = top - tl.where(r < lower, r, lower)
    rise = tl.where(r >= upper, g - b, tl.where(g >= b, b - r, r - g))
    offset = rise / tl.where(spread > 0, spread, 1.0)
    sextant = offset + tl.where(r >= upper, 0.0, tl.where(g >= b, 2.0, 4.0))
    sextant = _wrap(sextant + 6 * (shift - tl.floor(shift)))
    return top, spread, offset, _wrap(sextant + 5), _wrap(sextant + 3), _wrap(sextant + 1)


@triton.jit
def _hue_backward(r: T, g: T, b: T, shift: T, dr: T, dg: T, db: T) -> T:
    _, spread, offset, kr, kg, kb = _hue(r, g, b, shift)
    by_rise = tl.where(spread > 0, -(dr * _slope(kr) + dg * _slope(kg) + db * _slope(kb)), 0.0)
    by_spread = -(dr * _ramp(kr) + dg * _ramp(kg) + db * _ramp(kb)) - by_rise * offset
    by_top = dr + dg + db + by_spread
    red_top, red_bottom = (r >= g) & (r >= b), (r <= g) & (r <= b)
    other = tl.where(red_bottom, 0.0, by_spread)
    dr = tl.where(red_top, by_top, tl.where(g >= b, -by_rise, by_rise)) - (by_spread - other)
    dg = tl.where(red_top, by_rise, tl.where(g >= b, by_top, -by_rise))
    db = tl.where(red_top, -by_rise, tl.where(g >= b, by_rise, by_top))
    return dr, dg - tl.where(g <= b, other, 0.0), db - tl.where(g <= b, 0.0, other)


@triton.jit
def _blends(r: T, g: T, b: T, p: T, grey_mean: T) -> T:
    """The results of contrast and of saturation, each before its clamp."""
    r1, g1, b1 = _blend(clamp01(r), clamp01(g), clamp01(b), tl.load(p + 2), grey_mean)
    r, g, b = clamp01(r1), clamp01(g1), clamp01(b1)
    r2, g2, b2 = _blend(r, g, b, tl.load(p + 3), luma(r, g, b))
    return r1, g1, b1, r2, g2, b2


@triton.jit
def jitter(r: T, g: T, b: T, p: T, grey_mean: T) -> T:
    """Everything after the brightness factor. `p` points at the image's parameters."""
    _, _, _, r, g, b = _blends(r, g, b, p, grey_mean)
    r, g, b = clamp01(r), clamp01(g), clamp01(b)
    shift = tl.load(p + 4)
    if shift != 0:
        top, spread, _offset, kr, kg, kb = _hue(r, g, b, shift)
        r, g, b = top - spread * _ramp(kr), top - spread * _ramp(kg), top - spread * _ramp(kb)
    if tl.load(p + 5) != 0:
        r = luma(r, g, b)
        g, b = r, r
    return r, g, b


@triton.jit
def jitter_backward(r: T, g: T, b: T, p: T, grey_mean: T, dr: T, dg: T, db: T) -> T:
    """The gradient at the result of the contrast blend, before its clamp."""
    r1, g1, b1, r2, g2, b2 = _blends(r, g, b, p, grey_mean)
    if tl.load(p + 5) != 0:
        dr, dg, db = from_luma(dr + dg + db)
    shift = tl.load(p + 4)
    if shift != 0:
        dr, dg, db = _hue_backward(clamp01(r2), clamp01(g2), clamp01(b2), shift, dr, dg, db)
    dr = tl.where(unclamped(r2), dr, 0.0)
    dg = tl.where(unclamped(g2), dg, 0.0)
    db = tl.where(unclamped(b2), db, 0.0)
    saturation = tl.load(p + 3)
    lr, lg, lb = from_luma((1 - saturation) * (dr + dg + db))
    return (
        tl.where(unclamped(r1), saturation * dr + lr, 0.0),
        tl.where(unclamped(g1), saturation * dg + lg, 0.0),
        tl.where(unclamped(b1), saturation * db + lb, 0.0),
    )


@triton.jit
def grey_jitter(x: T, p: T, mean: T) -> T:
    """`jitter` for one channel, and whether its gradient passes."""
    contrast = tl.load(p + 2)
    blend = contrast * clamp01(x) + (1 - contrast) * mean
    return clamp01(blend), unclamped(blend)
