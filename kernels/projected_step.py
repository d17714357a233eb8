"""projected_step: a program for each block under L∞, and for each image under L2."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as T

BLOCK = 1024


@triton.jit
def _clip(value: T, low: T, high: T) -> T:
    """A NaN stays one."""
    return tl.where(value < low, low, tl.where(value > high, high, value))


@triton.jit
def linf_kernel(
    images: T, previous: T, grad: T, clean: T, step: T, momentum: T, out: T, eps: T, values: T,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    blocks = tl.cdiv(values, BLOCK)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    column = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    at, valid = row * values + column, column < values
    x, g, c = tl.load(images + at, valid), tl.load(grad + at, valid), tl.load(clean + at, valid)
    size = tl.load(step + row)
    z = x + tl.where(g > 0, size, tl.where(g < 0, -size, 0.0))
    z = _clip(_clip(z, c - eps, c + eps), 0.0, 1.0)
    z += tl.load(momentum + row) * (2 * x - tl.load(previous + at, valid) - z)
    tl.store(out + at, _clip(_clip(z, c - eps, c + eps), 0.0, 1.0), valid)


@triton.jit
def l2_kernel(
    images: T, previous: T, grad: T, clean: T, step: T, momentum: T, out: T, eps: T, values: T,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Three passes each find a norm, and a fourth stores. Each works out again what it needs."""
    row = tl.program_id(0).to(tl.int64)
    weight = tl.load(momentum + row)
    rate, first, second = tl.zeros([], tl.float64), 1.0, 1.0
    for PASS in tl.static_range(4):
        squares = tl.zeros([BLOCK], tl.float64)
        for start in range(0, values, BLOCK):
            column = start + tl.arange(0, BLOCK)
            at, valid = row * values + column, column < values
            v = tl.load(grad + at, valid, other=0.0)
            v = tl.where(tl.abs(v) < float("inf"), v, 0.0)
            if PASS > 0:
                x = tl.load(images + at, valid, other=0.0)
                c = tl.load(clean + at, valid, other=0.0)
                v = x + (rate * v.to(tl.float64)).to(tl.float32) - c
                if PASS > 1:
                    z = _clip(c + first * v, 0.0, 1.0)
                    v = z + weight * (2 * x - tl.load(previous + at, valid, other=0.0) - z) - c
                if PASS > 2:
                    tl.store(out + at, _clip(c + second * v, 0.0, 1.0), valid)
            squares += v.to(tl.float64) * v.to(tl.float64)
        norm = tl.sqrt(tl.sum(squares))
        inverse = 1 / tl.where(norm > 0, norm, 1.0)
        shrink = tl.where(norm > eps, eps * inverse, 1.0).to(tl.float32)
        if PASS == 0:
            rate = tl.load(step + row) * inverse
        if PASS == 1:
            first = shrink
        if PASS == 2:
            second = shrink


def projected_step(
    images: Tensor, previous: Tensor, grad: Tensor, clean: Tensor, step: Tensor, momentum: Tensor,
    eps: float, norm: str, out: Tensor,
) -> None:  # fmt: skip
    rows, values = images.shape
    args = images, previous, grad, clean, step, momentum, out, float(eps), values
    if out.numel() and norm == "l2":
        l2_kernel[(rows,)](*args, BLOCK=4 * BLOCK, num_warps=16)
    elif out.numel():
        linf_kernel[(rows * triton.cdiv(values, BLOCK),)](*args, BLOCK=BLOCK)
