"""A linear map of an image's rows, and one of its columns: any resize, pad, crop or blur."""

from typing import Any

import torch
from torch import Tensor

from advfast.native import extension
from advfast.ops.checks import check_images, check_tensor
from advfast.ops.dispatch import backend_for, strided, untraced
from advfast.ops.precision import autocast
from advfast.ops.uploads import upload


def resample(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """`rows @ images @ columns.T`, for fp32 matrices on the host, which get no gradient.

    On the CPU it skips the zeros around each matrix's band. A GPU's own product is fast enough.
    """
    check_images("images", images)
    for name, matrix, side in ("rows", rows, 2), ("columns", columns, 3):
        shape = len(matrix), images.shape[side]
        check_tensor(name, matrix, shape, torch.device("cpu"), torch.float32)
    plain = images.dtype is torch.float32 and images.numel() and untraced([images])
    if plain and backend_for(images) == "cpp":
        return _Resample.apply(images, rows, columns)
    rows, columns = (upload(x, images.device).to(images.dtype) for x in (rows, columns))
    with autocast(images.device, torch.float32):  # which would round pixels by a grey level
        return reference(images, rows, columns)


def reference(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    return rows @ images @ columns.T


class _Resample(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        ctx.save_for_backward(rows, columns)
        if not images.permute(0, 2, 3, 1)[0, 0].is_contiguous():
            images = images.contiguous(memory_format=torch.channels_last)
        rows, columns, size = rows.contiguous(), columns.contiguous(), (len(rows), len(columns))
        shape = *images.shape[:2], *size
        out = torch.empty(
            shape, dtype=images.dtype, device=images.device, memory_format=torch.channels_last
        )
        extension.resample(
            images.shape, strided(images), rows.data_ptr(), columns.data_ptr(), size,
            out.data_ptr(), torch.get_num_threads(),
        )  # fmt: skip
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return resample(grad, *(matrix.T for matrix in ctx.saved_tensors)), None, None
