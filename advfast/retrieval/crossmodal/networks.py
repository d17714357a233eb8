"""ReGeNet's networks. A generator returns unbounded scores and its pooled inner feature."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advfast.engine.fused import fused
from advfast.models.generators import ShallowNet
from advfast.ops.box_blur import detail
from advfast.ops.precision import autocast
from advfast.training.method import Progress, ramp
from advfast.transfer.generator.tiles import Tiles

LABEL_FEATURES, _HIDDEN = 64, 256
_SHARPEST = 6.0
_OVERSHOOT = 1.2  # since tanh never reaches its bounds


def mlp(*widths: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers[:-1])


def _normed(layer: nn.Conv2d | nn.ConvTranspose2d) -> nn.Sequential:
    return nn.Sequential(layer, nn.BatchNorm2d(layer.out_channels), nn.ReLU(inplace=True))


class ImageGenerator(nn.Module):
    """A ResNet encoder-decoder that works at an eighth of the resolution.

    Its last layer also sees the input. Convolutions are slow to learn fine texture, so learned
    full-resolution patterns, which the labels select, are added to their output.
    """

    def __init__(self, size: int, width: int, depth: int, slots: int) -> None:
        super().__init__()
        self.features = inner = 2 * width
        self.patterns = nn.Parameter(torch.zeros(slots, size, size, 3))
        self.sharpness = nn.Buffer(torch.ones(()))
        self.encoder = nn.Sequential(
            _normed(nn.Conv2d(3, width, 4, stride=4, bias=False)),
            _normed(nn.Conv2d(width, inner, 3, stride=2, padding=1, bias=False)),
        )
        self.guide = nn.Linear(LABEL_FEATURES, inner)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                _normed(nn.Conv2d(inner, inner, 3, padding=1, bias=False)),
                nn.Conv2d(inner, inner, 3, padding=1, bias=False),
                nn.BatchNorm2d(inner),
            )
            for _ in range(depth)
        )
        self.decoder = _normed(nn.ConvTranspose2d(inner, width, 2, stride=2, bias=False))
        # On 4×4 patches as channels: at full resolution it would cost more than all the rest.
        self.last = nn.Conv2d(width + 48, 48, 3, padding=1)
        for parameter in self.last.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor, guide: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
        height, width = x.shape[2:]
        centred = F.pad(2 * x - 1, (0, -width % 8, 0, -height % 8))
        inner = self.encoder(centred) + self.guide(guide)[:, :, None, None]
        for block in self.blocks:
            inner = inner + block(inner)
        joined = torch.cat([self.decoder(inner), F.pixel_unshuffle(centred, 4).to(inner.dtype)], 1)
        scores = F.pixel_shuffle(self.last(joined), 4)[:, :, :height, :width]
        pattern = torch.tensordot(slots, self.patterns, 1).permute(0, 3, 1, 2)
        return self.sharpness * (scores.float() + pattern), inner.mean((2, 3)).float()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **more: Any) -> None:
        state_dict.setdefault(f"{prefix}sharpness", torch.ones(()))  # stored runs may have none
        super()._load_from_state_dict(state_dict, prefix, *args, **more)


def sharpen(model: nn.Module, progress: Progress) -> None:
    """Scale the image scores up over the second half of the training.

    Small scores keep tanh's gradient while the patterns form, and large ones spend the budget.
    """
    for module in model.modules():
        if isinstance(module, ImageGenerator):
            module.sharpness.fill_(_SHARPEST ** ramp(progress, 0.5, 1))


class TileGenerator(nn.Module):
    """A small tile that repeats, less the image's own fine texture, plus a network's correction.

    It returns steps in units of the budget, which are still to be projected.
    """

    def __init__(self, side: int, width: int, slots: int) -> None:
        super().__init__()
        self.tiles, self.erasing = Tiles(slots, side), nn.Parameter(torch.ones(()))
        self.network: Any = ShallowNet(width, inputs=9)
        for parameter in self.network.head.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor, slots: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
        # A window may lie anywhere on the tiles.
        side, (height, width) = self.tiles[0].shape[2], x.shape[2:]
        tiles = self.tiles.over(x[:, :, :side, :side], slots, shifted=self.training)
        # Repeated only now and with the channels last, as the images have them.
        repeated = tiles.permute(0, 2, 3, 1).repeat(1, -(-height // side), -(-width // side), 1)
        pattern = repeated[:, :height, :width].permute(0, 3, 1, 2)
        texture = detail(x, 3) / eps
        parts = 2 * x - 1, texture.tanh(), pattern.detach().expand_as(x)
        seen = torch.cat([part.permute(0, 2, 3, 1) for part in parts], dim=3).permute(0, 3, 1, 2)
        with autocast(x.device, dtype):
            correction = fused(self.network, seen)
        return _OVERSHOOT * pattern - self.erasing * texture + correction


class VectorGenerator(nn.Module):
    """An MLP for bags of words and for features, with learned patterns like the image's."""

    features = _HIDDEN

    def __init__(self, inputs: int, slots: int) -> None:
        super().__init__()
        self.patterns = nn.Parameter(torch.zeros(slots, inputs))
        self.encoder = nn.Sequential(nn.LayerNorm(inputs), mlp(inputs, _HIDDEN))
        self.guide = nn.Linear(LABEL_FEATURES, _HIDDEN)
        self.decoder = nn.Sequential(nn.LayerNorm(_HIDDEN), mlp(_HIDDEN, _HIDDEN, inputs))
        self.skip = nn.Parameter(torch.zeros(inputs))

    def forward(self, x: Tensor, guide: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
        inner = self.encoder(x) + self.guide(guide)
        return self.decoder(inner) + self.skip * x + slots @ self.patterns, inner


def discriminator(shape: list[int], outputs: int) -> nn.Module:
    """Five stride-2 convolutions for images, and an MLP for vectors."""
    if len(shape) == 1:
        return mlp(shape[0], _HIDDEN, outputs)
    widths, layers = (3, 8, 16, 32, 64, 64), nn.Sequential()
    for inputs, width in pairwise(widths):
        layers.extend([nn.Conv2d(inputs, width, 3, stride=2, padding=1), nn.LeakyReLU(0.2)])
    return layers.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], outputs)])


class Gcn(nn.Module):
    """Two graph convolutions over a batch, linked by the cosines of its label features."""

    def __init__(self, inputs: int, bits: int) -> None:
        super().__init__()
        self.first = nn.Linear(inputs, _HIDDEN, bias=False)
        self.second = nn.Linear(_HIDDEN, bits, bias=False)

    def forward(self, features: Tensor, guide: Tensor) -> Tensor:
        unit = F.normalize(guide)
        links = (unit @ unit.T).relu() + torch.eye(len(unit), device=unit.device)
        scale = links.sum(1).rsqrt()
        links = scale[:, None] * links * scale
        return (links @ self.second((links @ self.first(features)).relu())).tanh()
