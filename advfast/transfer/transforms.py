"""The transforms of the built-in defences. Each maps images in [0, 1] to the same."""

import io
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from scipy.fft import dct
from torch import Tensor

from advfast.data.images import as_picture
from advfast.ops.quantise import host_bytes
from advfast.ops.uploads import upload

_QUALITY, _BITS, _RESIZE, _PADDED = 75, 4, (1.04, 1.10), 1.107
_STEP = 30
_STEPS = np.pad(np.full((4, 4), 25), (0, 4), constant_values=_STEP)
_DCT = torch.from_numpy(np.stack([dct(np.eye(8), axis=0, norm="ortho"), _STEPS]))
_CACHED = 1 << 17  # values


def _in_pieces(transform: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    """Apply a transform to a few images at a time, so that temporaries stay in the cache."""
    count = max(1, _CACHED // images.shape[1:].numel())
    if not images.is_cpu or len(images) <= count:
        return transform(images)
    return torch.cat([transform(piece) for piece in images.split(count)])


def _by_channel(transform: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    """Apply a transform of RGB or grey images. Any others go a channel at a time."""
    if images.shape[1] in (1, 3):
        return transform(images)
    return torch.cat([transform(channel) for channel in images.split(1, 1)], 1)


def jpeg(images: Tensor, quality: int = _QUALITY) -> Tensor:
    def round_trip(pixels: np.ndarray) -> np.ndarray:
        as_picture(pixels).save(file := io.BytesIO(), "JPEG", quality=quality)
        return np.atleast_3d(np.asarray(Image.open(file)))

    def compressed(part: Tensor) -> Tensor:
        pixels = host_bytes(part).permute(0, 2, 3, 1).numpy()
        decoded = torch.from_numpy(np.stack([round_trip(image) for image in pixels]))
        return upload(decoded, images.device).permute(0, 3, 1, 2) / 255

    return _in_pieces(partial(_by_channel, compressed), images)


def reduce_bits(images: Tensor, bits: int = _BITS) -> Tensor:
    levels = 2**bits - 1
    return (levels * images).round_().div_(levels)


def distil_features(images: Tensor, step: int = _STEP) -> Tensor:
    """Quantise each channel's 8×8 DCT by `step`, and by 5/6 of that in the low 4×4 corner."""
    return _in_pieces(partial(_distilled, step / _STEP), images)


def _distilled(factor: float, images: Tensor) -> Tensor:
    height, width = images.shape[2:]
    basis, steps = upload(_DCT.to(images.dtype), images.device)
    steps = factor * steps
    padded = F.pad(255 * images, (0, -width % 8, 0, -height % 8), mode="replicate")
    blocks = padded.unfold(2, 8, 8).unfold(3, 8, 8)
    blocks = basis.T @ ((basis @ blocks @ basis.T / steps).round_().mul_(steps)) @ basis
    whole = blocks.transpose(3, 4).reshape(padded.shape)
    return (whole[:, :, :height, :width] / 255).clamp_(0, 1)


def placements(
    sides: Sequence[int], draws: torch.Generator, scales: tuple[float, float], padded: float
) -> Iterator[tuple[int, int, int]]:
    """Each side at one random scale, and its margins on a page that is `padded` times the size."""
    scale, *places = torch.rand(3, generator=draws).tolist()
    scale = scales[0] + scale * (scales[1] - scales[0])
    for side, place in zip(sides, places, strict=True):
        room = round(padded * side) - round(scale * side)
        before = int(place * (room + 1))
        yield round(scale * side), before, room - before


def resize_and_pad(
    images: Tensor,
    draws: torch.Generator,
    scales: tuple[float, float] = _RESIZE,
    padded: float = _PADDED,
) -> Tensor:
    """Enlarge by nearest neighbours, and place at random on a grey page."""
    (height, *rows), (width, *columns) = placements(images.shape[2:], draws, scales, padded)
    return F.pad(F.interpolate(images, (height, width)), [*columns, *rows], value=0.5)


def padded_by(images: Tensor, draws: torch.Generator, percent: int) -> Tensor:
    """R&P with this largest enlargement. Its usual one is 10%."""
    largest = 1 + percent / 100
    return resize_and_pad(images, draws, (1 + percent / 250, largest), largest + 0.007)


def purified(network: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    def run(part: Tensor) -> Tensor:
        result = network(part.expand(-1, 3, -1, -1)).clamp(0, 1)
        return result if part.shape[1] == 3 else result.mean(1, keepdim=True)

    return _by_channel(run, images)
