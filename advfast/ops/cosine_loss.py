"""The cosine loss, computed together with its gradient."""

from numbers import Integral
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from advfast.errors import InputError
from advfast.native import extension
from advfast.ops.checks import can_read, check_tensor, widened
from advfast.ops.dispatch import Kernel, backend_for

MIN_NORM = 1e-8
_REDUCTIONS = {"none": 0, "mean": 1, "sum": 2}
_KERNEL_DTYPES = (torch.float32, torch.bfloat16)


def cosine_loss(
    logits: Tensor, target: int | Tensor | ArrayLike, *, reduction: str = "mean"
) -> Tensor:
    """One minus the cosine between the logits and the target's axis (CBLA, Eq. 18).

        loss = 1 - z[target] / max(‖z‖, 1e-8)

    `logits` is (N, classes) and `target` an int or (N,). `reduction` is "mean", "sum" or "none".
    The result is fp32, or float64 for float64 logits.
    """
    if not logits.is_floating_point():
        raise InputError(f"logits must be floats, not {logits.dtype}")
    targets, index = None, 0
    if type(target) is int:
        index = target
    elif isinstance(target, Tensor) and not (
        target.is_floating_point() or target.dtype is torch.bool
    ):
        targets = target.long() if target.dim() else target.long().expand(logits.shape[:1])
    elif isinstance(target, Integral) and not isinstance(target, bool):
        index = int(target)
    elif not isinstance(target, Tensor) and (array := np.asarray(target)).dtype.kind in "iu":
        targets = torch.as_tensor(array.astype(np.int64), device=logits.device)
        return cosine_loss(logits, targets, reduction=reduction)
    else:
        kind = target.dtype if isinstance(target, Tensor) else type(target).__name__
        raise InputError(f"target must be an int or a tensor of class indices, not {kind}")

    backend = backend_for(logits)
    # C++ checks the values as it reads them, and a GPU cannot raise.
    if targets is not None and backend != "cpp" and can_read(targets):
        _check(logits, targets, index, reduction)
        if ((targets < 0) | (targets >= logits.shape[1])).any():
            raise _out_of_range(logits)
    if backend == "reference":
        return reference(widened(logits), targets, index, reduction)
    if logits.dtype not in _KERNEL_DTYPES:
        logits = logits.float()
    return _forward(logits, targets, index, reduction)


def reference(logits: Tensor, targets: Tensor | None, target: int, reduction: str) -> Tensor:
    """The specification. Every row has `target` where `targets` is None."""
    _check(logits, targets, target, reduction)
    picked = logits[:, target] if targets is None else logits.gather(1, targets[:, None])[:, 0]
    square = logits.square().sum(1)
    loss = 1 - picked / torch.where(square < MIN_NORM**2, MIN_NORM**2, square).sqrt()
    return loss if reduction == "none" else loss.mean() if reduction == "mean" else loss.sum()


def _out_of_range(logits: Tensor) -> InputError:
    return InputError(f"target must lie in 0 to {logits.shape[1] - 1}, the classes of the logits")


def _check(logits: Tensor, targets: Tensor | None, target: int, reduction: str) -> None:
    if logits.dim() != 2:
        raise InputError(f"logits must have shape (N, classes), not {tuple(logits.shape)}")
    if reduction not in _REDUCTIONS:
        raise InputError(f'reduction must be "mean", "sum" or "none", not {reduction!r}')
    if not 0 <= target < logits.shape[1]:
        raise _out_of_range(logits)
    if targets is not None:
        check_tensor("target", targets, logits.shape[:1], logits.device, torch.int64)


def _allocate(
    logits: Tensor, targets: Tensor | None, target: int, reduction: str
) -> tuple[Tensor, Tensor]:
    _check(logits, targets, target, reduction)
    if logits.dtype not in _KERNEL_DTYPES:
        raise InputError(f"the kernel takes fp32 or bf16 logits, not {logits.dtype}")
    grad = torch.empty_like(logits, dtype=torch.float32, memory_format=torch.contiguous_format)
    return grad.new_empty(logits.shape[:1] if reduction == "none" else ()), grad


def _cpp(
    logits: Tensor, targets: Tensor | None, target: int, reduction: str, loss: Tensor, grad: Tensor
) -> None:
    address, stride = (0, 0) if targets is None else (targets.data_ptr(), targets.stride(0))
    if not extension.cosine_loss(
        logits.data_ptr(), logits.dtype is torch.bfloat16, logits.shape, logits.stride(), address,
        stride, target, _REDUCTIONS[reduction], loss.data_ptr(), grad.data_ptr(),
        torch.get_num_threads(),
    ):  # fmt: skip
        raise _out_of_range(logits)


def _save(ctx: Any, inputs: tuple[Any, ...], grad: Tensor) -> None:
    ctx.save_for_backward(grad)


def _gradient(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
    return ctx.saved_tensors[0] * (outer[:, None] if outer.dim() else outer), None, None, None


_forward = Kernel(
    "cosine_loss(Tensor logits, Tensor? targets, SymInt target, str reduction) -> (Tensor, Tensor)",
    _allocate,
    _cpp,
)
_forward.differentiate(_save, _gradient)
