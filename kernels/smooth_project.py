"""smooth_project on dense lines: rows of one channel, or rows of whole pixels.

A tile is (N, 4): a thread has four neighbours, so that every load and store is a vector.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as T

from advfast.kernels.quads import join4, split4

ROWS, COLUMNS = 4, 256


@triton.jit
def _tile(lines: T, length: T, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> T:
    across = tl.cdiv(length, COLUMNS)
    quad = tl.arange(0, ROWS * COLUMNS // 4)[:, None]
    line = (tl.program_id(0) // across).to(tl.int64) * ROWS + quad // (COLUMNS // 4)
    column = (
        tl.program_id(0) % across * COLUMNS + quad % (COLUMNS // 4) * 4 + tl.arange(0, 4)[None, :]
    )
    return line, column, line * length + column, (line < lines) & (column < length)


@triton.jit
def _source(values: T, other: T, at: T, valid: T, MODE: tl.constexpr) -> T:
    value = tl.load(values + at, valid, other=0.0)
    if MODE == "delta":
        value -= tl.load(other + at, valid, other=0.0)
    if MODE == "free":
        value = tl.where(tl.load(other + at, valid, other=0) == 0, value, 0.0)
    return value


@triton.jit
def _down(
    values: T, other: T, at: T, valid: T, y: T, height: T, length: T, side: T, MODE: tl.constexpr
) -> T:
    """Smoothed from line to line."""
    above = _source(values, other, at - length, valid & (y > 0), MODE)
    below = _source(values, other, at + length, valid & (y < height - 1), MODE)
    return side * (above + below) + (1 - 2 * side) * _source(values, other, at, valid, MODE)


@triton.jit
def _smoothed(
    values: T, other: T, line: T, column: T, lines: T, height: T, length: T,
    side: T, MODE: tl.constexpr, STEP: tl.constexpr, SMOOTH: tl.constexpr,
) -> T:  # fmt: skip
    at, valid = line * length + column, (line < lines) & (column < length)
    if SMOOTH:
        # Loads that are STEP aside would not be aligned, so the quads on both sides are read.
        on_left = (line < lines) & (column >= 4) & (column - 4 < length)
        y, on_right = line % height, valid & (column + 4 < length)
        middle = _down(values, other, at, valid, y, height, length, side, MODE)
        _, l1, l2, l3 = split4(_down(values, other, at - 4, on_left, y, height, length, side, MODE))
        r0, r1, r2, _ = split4(
            _down(values, other, at + 4, on_right, y, height, length, side, MODE)
        )
        m0, m1, m2, m3 = split4(middle)
        if STEP == 1:
            beside = join4(l3 + m1, m0 + m2, m1 + m3, m2 + r0)
        else:
            beside = join4(l1 + m3, l2 + r0, l3 + r1, m0 + r2)
        total = side * beside + (1 - 2 * side) * middle
    else:
        total = _source(values, other, at, valid, MODE)
    return total


@triton.jit
def forward_kernel(
    candidate: T, clean: T, out: T, held: T, eps: T, side: T, lines: T, height: T,
    length: T, MODE: tl.constexpr, STEP: tl.constexpr, SMOOTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    line, column, at, valid = _tile(lines, length, ROWS, COLUMNS)
    x = tl.load(clean + at, valid, other=0.0)
    wanted = _smoothed(
        candidate, clean, line, column, lines, height, length, side, MODE, STEP, SMOOTH
    )
    if MODE == "delta":
        wanted += x
    # Selects hand a NaN on, where minimum and maximum would drop it.
    near = tl.where(wanted < x - eps, x - eps, tl.where(wanted > x + eps, x + eps, wanted))
    near = tl.where(x == x, near, x)
    pixel = tl.where(near < 0, 0.0, tl.where(near > 1, 1.0, near))
    tl.store(out + at, pixel, valid)
    state = tl.where(pixel == near, tl.where(near == wanted, 0, 1), 2)
    tl.store(held + at, state.to(tl.uint8), valid)


@triton.jit
def backward_kernel(
    grad: T, held: T, out: T, side: T, lines: T, height: T, length: T,
    STEP: tl.constexpr, SMOOTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    line, column, at, valid = _tile(lines, length, ROWS, COLUMNS)
    result = _smoothed(grad, held, line, column, lines, height, length, side, "free", STEP, SMOOTH)
    tl.store(out + at, result, valid)


def _launch(
    kernel: triton.JITFunction,
    inputs: list[Tensor],
    out: Tensor,
    *rest: object,
    side: float,
    **constants: str,
) -> None:
    if not out.numel():
        return
    step = 1 if out.is_contiguous() else 3
    layout = torch.contiguous_format if step == 1 else torch.channels_last
    length = out.shape[3] * step
    lines = out.numel() // length
    kernel[(triton.cdiv(lines, ROWS) * triton.cdiv(length, COLUMNS),)](
        *(tensor.contiguous(memory_format=layout) for tensor in inputs), out, *rest, side, lines,
        out.shape[2], length, STEP=step, SMOOTH=side != 0, ROWS=ROWS, COLUMNS=COLUMNS, num_warps=8,
        **constants,
    )  # fmt: skip


def smooth_project(
    candidate: Tensor,
    clean: Tensor,
    eps: float,
    side: float,
    delta: bool,
    out: Tensor,
    held: Tensor,
) -> None:
    mode = "delta" if delta else "image"
    _launch(forward_kernel, [candidate, clean], out, held, eps, side=side, MODE=mode)


def smooth_project_backward(grad: Tensor, held: Tensor, side: float, out: Tensor) -> None:
    _launch(backward_kernel, [grad, held], out, side=side)
