"""The baselines: each job as a careful user would write it in plain PyTorch."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advfast.ops.precision import autocast
from advfast.ops.sic_views import reference

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_SCALE = [1 / std for std in STD]
_SHIFT = [-mean / std for mean, std in zip(MEAN, STD, strict=True)]
_SIDE = 1 / (2 + math.exp(1 / 8))  # the outer tap at sigma 2


def gaussian(device: torch.device) -> Tensor:
    taps = torch.tensor([_SIDE, 1 - 2 * _SIDE, _SIDE], device=device)
    return taps.outer(taps).repeat(3, 1, 1, 1)


def smooth_project(candidate: Tensor, clean: Tensor, eps: float, kernel: Tensor) -> Tensor:
    smoothed = F.conv2d(candidate, kernel, padding=1, groups=3)
    return smoothed.clamp(clean - eps, clean + eps).clamp(0, 1)


def smooth_project_slices(candidate: Tensor, clean: Tensor, eps: float) -> Tensor:
    """Without the convolution, torch.compile can fuse the whole op."""
    x = F.pad(candidate, (1, 1, 1, 1))
    x = _SIDE * (x[..., :-2, :] + x[..., 2:, :]) + (1 - 2 * _SIDE) * x[..., 1:-1, :]
    x = _SIDE * (x[..., :-2] + x[..., 2:]) + (1 - 2 * _SIDE) * x[..., 1:-1]
    return x.clamp(clean - eps, clean + eps).clamp(0, 1)


def cosine_loss(logits: Tensor, target: int) -> Tensor:
    return 1 - (logits[:, target] / logits.norm(dim=1).clamp(min=1e-8)).mean()


def sic_views(images: Tensor, params: Tensor, dtype: torch.dtype, crop: bool = False) -> Tensor:
    return reference(images, params, _SCALE, _SHIFT, dtype, crop)


def layout_for(tuned: bool) -> torch.memory_format:
    return torch.channels_last if tuned else torch.contiguous_format


def network(model: nn.Module, dtype: torch.dtype, tuned: bool) -> Callable[[Tensor], Tensor]:
    """`model` under autocast, and channels-last if `tuned`."""
    layout = layout_for(tuned)
    model.to(memory_format=layout)

    def call(x: Tensor) -> Tensor:
        with autocast(x.device, dtype):
            return model(x.contiguous(memory_format=layout))

    return call


def _distances(queries: Tensor, database: Tensor) -> Tensor:
    return (queries @ database.T).sub_(queries.shape[1]).mul_(-0.5)


def _batch(database: Tensor) -> int:
    """Queries at a time: few enough for a CPU's cache, or enough to fill a GPU."""
    return max((3_000_000 if database.is_cpu else 100_000_000) // len(database), 1)


def sorted_map(queries: Tensor, database: Tensor, query_labels: Tensor, labels: Tensor) -> float:
    """The field's method at its fastest: in batches, with the distances sorted as bytes."""
    ranks = torch.arange(1, len(database) + 1, dtype=torch.float32, device=database.device)
    narrow, batch = torch.uint8 if queries.shape[1] < 256 else torch.int16, _batch(database)
    sums = []
    for codes, wanted in zip(queries.split(batch), query_labels.split(batch), strict=True):
        order = _distances(codes, database).to(narrow).argsort(dim=1, stable=True)
        relevant = (wanted @ labels.T > 0).gather(1, order).float()
        hits = relevant.cumsum(1)
        sums.append(((hits / ranks).mul_(relevant).sum(1) / hits[:, -1].clamp(min=1)).sum())
    return torch.stack(sums).sum().item() / len(queries)


def top_k(queries: Tensor, database: Tensor, k: int) -> tuple[Tensor, Tensor]:
    parts = [
        _distances(codes, database).topk(min(k, len(database)), largest=False)
        for codes in queries.split(_batch(database))
    ]
    return torch.cat([part.values for part in parts]), torch.cat([part.indices for part in parts])


def projected_step(
    images: Tensor, grad: Tensor, clean: Tensor, eps: float, step: Tensor, *, previous: Tensor,
    momentum: float, norm: str,
) -> Tensor:  # fmt: skip
    def length(x: Tensor) -> Tensor:
        return x.norm(2, (1, 2, 3), keepdim=True).clamp(min=1e-12)

    def project(x: Tensor) -> Tensor:
        if norm == "linf":
            return x.clamp(clean - eps, clean + eps).clamp(0, 1)
        return (clean + (x - clean) * (eps / length(x - clean)).clamp(max=1)).clamp(0, 1)

    direction = grad.sign() if norm == "linf" else grad / length(grad)
    z = project(images + step.view(-1, 1, 1, 1) * direction)
    return project(z + momentum * (2 * images - previous - z))
