"""Input transformations that stand before a victim. Each maps images in [0, 1] to the same."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from scipy.fft import dct
from torch import Tensor

from advfast.errors import InputError
from advfast.models.nrp import purifier
from advfast.models.weights import load_weights
from advfast.ops.quantise import host_bytes
from advfast.ops.uploads import upload
from advfast.transfer.attacks.adversary import draws_for

NAMES = ("none", "jpeg", "bit-red", "fd", "rp", "nrp")
_QUALITY, _BITS, _RESIZE, _PADDED = 75, 4, (1.04, 1.10), 1.107
_STEPS = np.pad(np.full((4, 4), 25), (0, 4), constant_values=30)
_DCT = torch.from_numpy(np.stack([dct(np.eye(8), axis=0, norm="ortho"), _STEPS]))
_CACHED = 1 << 17  # values


def _in_pieces(transform: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    """Apply a transform to a few images at a time, so that temporaries stay in the cache."""
    count = max(1, _CACHED // images.shape[1:].numel())
    if not images.is_cpu or len(images) <= count:
        return transform(images)
    return torch.cat([transform(piece) for piece in images.split(count)])


def jpeg(images: Tensor) -> Tensor:
    def round_trip(pixels: np.ndarray) -> np.ndarray:
        Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=_QUALITY)
        return np.asarray(Image.open(file))

    pixels = host_bytes(images).permute(0, 2, 3, 1).numpy()
    decoded = torch.from_numpy(np.stack([round_trip(image) for image in pixels]))
    return upload(decoded, images.device).permute(0, 3, 1, 2) / 255


def reduce_bits(images: Tensor) -> Tensor:
    levels = 2**_BITS - 1
    return (levels * images).round_().div_(levels)


def distil_features(images: Tensor) -> Tensor:
    """Quantise each channel's 8×8 DCT, by 25 in the low 4×4 corner and by 30 elsewhere."""
    height, width = images.shape[2:]
    basis, steps = upload(_DCT.to(images.dtype), images.device)
    padded = F.pad(255 * images, (0, -width % 8, 0, -height % 8), mode="replicate")
    blocks = padded.unfold(2, 8, 8).unfold(3, 8, 8)
    blocks = basis.T @ ((basis @ blocks @ basis.T / steps).round_().mul_(steps)) @ basis
    whole = blocks.transpose(3, 4).reshape(padded.shape)
    return (whole[:, :, :height, :width] / 255).clamp_(0, 1)


def resize_and_pad(
    images: Tensor,
    draws: torch.Generator,
    scales: tuple[float, float] = _RESIZE,
    padded: float = _PADDED,
    mode: str = "nearest",
    fill: float = 0.5,
) -> Tensor:
    """Enlarge by a random scale, and place at random on a page that is `padded` times the size."""
    scale, *places = torch.rand(3, generator=draws).tolist()
    scale = scales[0] + scale * (scales[1] - scales[0])
    size = [round(scale * side) for side in images.shape[2:]]
    margins: list[int] = []
    for side, new, place in zip(images.shape[2:], size, places, strict=True):
        room = round(padded * side) - new
        before = int(place * (room + 1))
        margins = [before, room - before, *margins]
    return F.pad(F.interpolate(images, size, mode=mode), margins, value=fill)


@dataclass(frozen=True)
class Defence:
    """`transform` is None for R&P, the one that is random."""

    name: str
    transform: Callable[[Tensor], Tensor] | None
    weights: Path | None = None

    @torch.no_grad()
    def __call__(self, images: Tensor, seed: int = 0) -> Tensor:
        if self.transform:
            return self.transform(images)
        planar = images.contiguous()  # which resizes three times as fast
        return torch.cat(list(map(resize_and_pad, planar.split(1), draws_for(planar, seed))))

    def differentiable(self, images: Tensor, draws: torch.Generator) -> Tensor:
        """For an attack that adapts: one random draw, or else a straight-through gradient."""
        if self.transform is None:
            return resize_and_pad(images, draws)
        return self(images.detach()) + (images - images.detach())


NO_DEFENCE = Defence("none", lambda images: images)
_PLAIN: dict[str, Callable[[Tensor], Tensor] | None] = {
    "jpeg": partial(_in_pieces, jpeg),
    "bit-red": reduce_bits,
    "fd": partial(_in_pieces, distil_features),
    "rp": None,
}
_SPELLINGS = {"bitred": "bit-red", "bit_red": "bit-red", "r&p": "rp"}


def load_defence(spec: str, device: torch.device) -> Defence:
    """One of `NAMES`. NRP is given with its weights, as `nrp=FILE`."""
    name, _, file = (part.strip() for part in spec.partition("="))
    name = _SPELLINGS.get(name.lower(), name.lower())
    if name not in NAMES or (file and name != "nrp"):
        raise InputError(f"a defence is one of {', '.join(NAMES)}=FILE, not {spec!r}")
    if name != "nrp":
        return NO_DEFENCE if name == "none" else Defence(name, _PLAIN[name])
    if not Path(file).is_file():
        raise InputError(
            f"NRP needs its weights{f', and there is no file {file}' if file else ''}: get NRP.pth"
            " from https://github.com/Muzammal-Naseer/NRP, and give it as nrp=FILE"
        )
    with torch.device("meta"):
        network = purifier()
    load_weights(network.to_empty(device=device), Path(file), "NRP's weights")
    network.to(memory_format=torch.channels_last)
    return Defence(name, lambda images: network(images).clamp(0, 1), Path(file))


def load_defences(specs: str | Sequence[str], device: torch.device) -> list[Defence]:
    """The named defences, after the undefended case."""
    parts = specs.split(",") if isinstance(specs, str) else specs
    defences = [NO_DEFENCE, *(load_defence(part, device) for part in parts if part.strip())]
    return list({defence.name: defence for defence in defences}.values())
