"""The baselines: each job as a careful user would write it in plain PyTorch."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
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


def project(x: Tensor, clean: Tensor, eps: float) -> Tensor:
    """Compiled, this is faster than `clamp` with tensors for bounds."""
    return torch.minimum(torch.maximum(x, clean - eps), clean + eps).clamp(0, 1)


def smooth_as_channels(images: Tensor, kernel: Tensor) -> Tensor:
    """The batch as one image of many channels, which fill a CPU's registers where three do not."""
    stacked, count = images.reshape(1, -1, *images.shape[2:]), len(images)
    smoothed = F.conv2d(stacked, kernel.repeat(count, 1, 1, 1), padding=1, groups=3 * count)
    return smoothed.view(images.shape)


def residual_image(unet: Callable[[Tensor], Tensor], clean: Tensor, eps: float) -> Tensor:
    """What the paper's generator makes of `clean`, before smoothing."""
    blurred = F.avg_pool2d(clean, (9, 1), 1, (4, 0), count_include_pad=False)
    blurred = F.avg_pool2d(blurred, (1, 9), 1, (0, 4), count_include_pad=False)
    texture = (12 * (clean - blurred)).tanh() + 0.3 * (2 * clean - 1)
    return clean + 12.75 * eps * unet(texture).float()


def smooth_project(candidate: Tensor, clean: Tensor, eps: float, kernel: Tensor) -> Tensor:
    return project(F.conv2d(candidate, kernel, padding=1, groups=3), clean, eps)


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


class Form(NamedTuple):
    """How a network runs."""

    dtype: torch.dtype = torch.float32
    channels_last: bool = False
    cast: bool = False  # its weights are of `dtype`, and there is no autocast

    @property
    def layout(self) -> torch.memory_format:
        return torch.channels_last if self.channels_last else torch.contiguous_format


def network(model: nn.Module, form: Form) -> Callable[[Tensor], Tensor]:
    dtype, layout, cast = form.dtype, form.layout, form.cast
    model.to(dtype if cast else torch.float32, memory_format=layout)  # type: ignore[call-overload]

    def call(x: Tensor) -> Tensor:
        if cast:
            return model(x.to(dtype, memory_format=layout))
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


def _words(bits: Tensor) -> np.ndarray:
    """(words, rows) of 32 bits each."""
    packed = np.packbits(bits.numpy() > 0, axis=1)
    return np.pad(packed, ((0, 0), (0, -packed.shape[1] % 4))).view(np.uint32).T.copy()


def numpy_map(queries: Tensor, database: Tensor, query_labels: Tensor, labels: Tensor) -> float:
    """Packed bits and NumPy's radix sort, a query at a time on each thread."""
    codes, classes = _words(database), _words(labels)
    narrow = np.uint8 if queries.shape[1] < 256 else np.uint16
    counts = np.arange(1, len(database) + 1, dtype=np.float64)

    def precision(code: np.ndarray, wanted: np.ndarray) -> float:
        distances = np.bitwise_count(codes ^ code[:, None]).sum(0, narrow)
        relevant = np.bitwise_or.reduce(classes & wanted[:, None]) != 0
        places = np.flatnonzero(relevant.take(distances.argsort(kind="stable")))
        return (counts[: len(places)] / (places + 1)).sum() / max(len(places), 1)

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        found = pool.map(precision, _words(queries).T, _words(query_labels).T)
        return float(sum(found)) / len(queries)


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
