"""Gaussian smoothing, projection onto the budget and clipping, in one pass."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from advfast.eps import check_eps
from advfast.errors import InputError
from advfast.native import extension
from advfast.ops.checks import (
    check_images,
    check_tensor,
    clamp,
    empty_like_images,
    widened,
)
from advfast.ops.dispatch import Kernel, backend_for, strided

# What held a pixel back, as the kernels record it. 2 is the range [0, 1].
_FREE, _BY_BUDGET = 0, 1


def smooth_project(
    candidate: Tensor,
    clean: Tensor,
    eps: float,
    *,
    sigma: float | None = 2.0,
    smooth: str = "image",
) -> Tensor:
    """Turn a generator's image into a valid one within `eps` of `clean` (CBLA, Eq. 25 to 27).

        s = G * candidate                      for smooth="image"
        s = clean + G * (candidate - clean)    for smooth="delta"
        result = clip(clamp(s, clean - eps, clean + eps), 0, 1)

    G is a normalised, zero-padded 3×3 Gaussian; `sigma=None` leaves it out. The gradient passes
    where s lies within both bounds, ends included.

    Both images are (N, C, H, W). The result is fp32, or float64 if either of them is.
    """
    check_images("candidate", candidate)
    check_images("clean", clean)
    check_tensor("clean", clean, candidate.shape, candidate.device)
    check_eps(eps)
    if smooth not in ("image", "delta"):
        raise InputError(f'smooth must be "image" or "delta", not {smooth!r}')
    if sigma is not None and not sigma > 0:
        raise InputError(f"sigma must be positive or None, not {sigma}")
    falloff = 0.0 if sigma is None else math.exp(-0.5 / sigma**2)
    side = falloff / (1 + 2 * falloff)
    delta = smooth == "delta" and sigma is not None
    fused = backend_for(candidate) != "reference" and clean.dtype is not torch.float64
    return (_forward if fused else reference)(
        widened(candidate), widened(clean), float(eps), side, delta
    )


def reference(candidate: Tensor, clean: Tensor, eps: float, side: float, delta: bool) -> Tensor:
    """The specification. The Gaussian's taps along one axis are (side, 1 - 2 side, side)."""
    x = candidate - clean if delta else candidate
    if side and x.numel():
        x = F.pad(x, (1, 1, 1, 1))
        x = side * (x[..., :-2, :] + x[..., 2:, :]) + (1 - 2 * side) * x[..., 1:-1, :]
        x = side * (x[..., :-2] + x[..., 2:]) + (1 - 2 * side) * x[..., 1:-1]
    near = clamp(clean + x if delta else x, clean - eps, clean + eps)
    return clamp(torch.where(clean.isnan(), clean, near), 0.0, 1.0)


def _allocate(candidate: Tensor, clean: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    check_images("candidate", candidate)
    for name, images in (("candidate", candidate), ("clean", clean)):
        check_tensor(name, images, candidate.shape, candidate.device, torch.float32)
    return empty_like_images(candidate, torch.float32), empty_like_images(candidate, torch.uint8)


def _cpp(
    candidate: Tensor,
    clean: Tensor,
    eps: float,
    side: float,
    delta: bool,
    out: Tensor,
    held: Tensor,
) -> None:
    extension.smooth_project(
        out.shape, side, 1 - 2 * side, not out.is_contiguous(), strided(candidate), strided(clean),
        eps, delta, out.data_ptr(), held.data_ptr(), torch.get_num_threads(),
    )  # fmt: skip


def _allocate_backward(grad: Tensor, held: Tensor, side: float) -> Tensor:
    check_images("grad", grad)
    check_tensor("grad", grad, held.shape, held.device, torch.float32)
    check_tensor("held", held, grad.shape, grad.device, torch.uint8)
    return empty_like_images(held, torch.float32)


def _cpp_backward(grad: Tensor, held: Tensor, side: float, out: Tensor) -> None:
    last = not out.is_contiguous()
    held = held.contiguous(memory_format=torch.channels_last) if last else held.contiguous()
    extension.smooth_project_backward(
        out.shape, side, 1 - 2 * side, last, strided(grad), held.data_ptr(), out.data_ptr(),
        torch.get_num_threads(),
    )  # fmt: skip


def _save(ctx: Any, inputs: tuple[Any, ...], held: Tensor) -> None:
    ctx.side, ctx.delta = inputs[3:]
    ctx.save_for_backward(held)


def _gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (held,) = ctx.saved_tensors
    by_candidate, by_clean = _backward(grad, held, ctx.side), None
    if ctx.needs_input_grad[1]:
        by_clean = torch.where(held == _BY_BUDGET, grad, 0)
        if ctx.delta:
            by_clean = by_clean + torch.where(held == _FREE, grad, 0) - by_candidate
    return by_candidate, by_clean, None, None, None


_forward = Kernel(
    "smooth_project(Tensor candidate, Tensor clean, float eps, float side, bool delta)"
    " -> (Tensor, Tensor)",
    _allocate,
    _cpp,
)
_backward = Kernel(
    "smooth_project_backward(Tensor grad, Tensor held, float side) -> Tensor",
    _allocate_backward,
    _cpp_backward,
)
_forward.differentiate(_save, _gradient)
