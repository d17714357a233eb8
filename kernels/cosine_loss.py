"""cosine_loss with one program per row."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as T

BLOCK = 1024


@triton.jit(do_not_specialize=["target"])
def forward_kernel(
    logits: T, targets: T, losses: T, grad: T, target: T, weight: T, classes: T,
    row_stride: T, class_stride: T, target_stride: T, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    logits += row * row_stride
    if targets is not None:
        target = tl.load(targets + row * target_stride)
    known = (target >= 0) & (target < classes)
    picked = tl.load(logits + target.to(tl.int64) * class_stride, known, other=0.0).to(tl.float32)
    picked = tl.where(known, picked, float("nan"))

    squares = tl.zeros([BLOCK], tl.float32)
    for start in range(0, classes, BLOCK):
        at = start + tl.arange(0, BLOCK).to(tl.int64)
        z = tl.load(logits + at * class_stride, at < classes, other=0.0).to(tl.float32)
        squares += z * z
    norm = tl.sqrt(tl.sum(squares))
    inverse = 1 / tl.where(norm < 1e-8, 1e-8, norm)
    cosine = picked * inverse
    tl.store(losses + row, 1 - cosine)

    slope = tl.where(norm < 1e-8, 0.0, weight * cosine * inverse * inverse)
    for start in range(0, classes, BLOCK):
        at = start + tl.arange(0, BLOCK).to(tl.int64)
        z = tl.load(logits + at * class_stride, at < classes, other=0.0).to(tl.float32)
        result = slope * z - tl.where(at == target, weight * inverse, 0.0)
        tl.store(grad + row * classes + at, result, at < classes)


def cosine_loss(
    logits: Tensor, targets: Tensor | None, target: int, reduction: str, loss: Tensor, grad: Tensor
) -> None:
    rows, classes = logits.shape
    losses = loss if reduction == "none" else loss.new_empty(rows)
    if rows:
        forward_kernel[(rows,)](
            logits, targets, losses, grad, target, 1 / rows if reduction == "mean" else 1.0,
            classes, *logits.stride(), 0 if targets is None else targets.stride(0), BLOCK=BLOCK,
        )  # fmt: skip
    if reduction != "none":
        loss.copy_(losses.mean() if reduction == "mean" else losses.sum())
