"""Four neighbouring values: what a thread moves in one instruction, and shuffles for free."""

import triton
import triton.language as tl
from triton.language import tensor as T


@triton.jit
def split4(quads: T) -> T:
    """The columns of an (N, 4) tile."""
    even, odd = tl.split(tl.reshape(quads, [quads.shape[0], 2, 2]))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def join4(first: T, second: T, third: T, fourth: T) -> T:
    return tl.reshape(tl.join(tl.join(first, third), tl.join(second, fourth)), [first.shape[0], 4])
