"""From clean images to adversarial ones within a budget, differentiably."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advfast.engine.fused import fused
from advfast.models.generators import ResNetGenerator, ShallowNet, UNet
from advfast.models.preprocessing import IMAGENET
from advfast.ops import smooth_project
from advfast.ops.box_blur import detail
from advfast.ops.uploads import per_channel
from advfast.settings.transfer import Recipe
from advfast.shapes import Shape, Size
from advfast.transfer.generator.eraser import Eraser
from advfast.transfer.generator.tiles import Tiles
from advfast.user_code import OWN

# A perturbation is drawn larger than the budget and then projected, since tanh never reaches its
# bounds, and smoothing shrinks it further.
_OVERSHOOT = {"delta": 2.0, "tile": 1.2, "perturbation": 1.2}
_KEY_SIDE = 16
_RESIDUAL_GAIN = 12.75  # budgets for each unit of the network's output

Network = Callable[[Tensor], Tensor]


class Generator(nn.Module):
    """A network followed by smoothing, projection and clipping. It predicts one of six things.

    image: the whole image, through a sigmoid or tanh.
    residual: the whole image, as the input plus the network's output, which starts near 0.
    scaled: a perturbation that is stretched until each channel's peak is eps, as in GAP.
    perturbation: one that tanh bounds, from images in [0, 1]. It suits a user's network.
    delta: a learned pattern at three scales, plus any network's correction, which starts at 0.
    tile: the same with a small pattern that repeats, and any `Eraser`.

    Each of several `targets` has a pattern of its own, which also tells the network the target.
    The first four kinds get a small tile for that purpose alone.

    Where the network's output is too large, as at 299 px, a `published` one loses its top rows, as
    in its authors' code, and any other its bottom rows.
    """

    def __init__(
        self, recipe: Recipe, size: Size | Shape, targets: int = 1, *, published: bool = False
    ) -> None:
        super().__init__()
        self.predicts, self.sigma, self.shape = recipe.predicts, recipe.sigma, Shape.of(size)
        channels, *sides = self.shape
        corrects, keyed = self.predicts in ("delta", "tile"), targets > 1
        self.own = recipe.generator.startswith(OWN)  # its `network` is then set from outside
        inputs = channels * (3 if self.predicts == "tile" else 2 if corrects or keyed else 1)
        self.network: Any = _network(recipe, inputs, channels)
        self.inputs, self.patterns = inputs, nn.ParameterList()
        self.eraser, self.published = Eraser() if recipe.erase else None, published
        if published and isinstance(self.network, ResNetGenerator):
            self.network.crops = False
        if self.predicts == "delta":
            scales = [[max(side >> level, 1) for side in sides] for level in range(3)]
            self.patterns.extend(torch.zeros(targets, channels, *scale) for scale in scales)
        elif self.predicts == "tile":
            side = min(recipe.tile or max(sides), max(sides))
            self.patterns = Tiles(targets, side, channels, recipe.chroma)
        elif keyed:
            self.patterns = Tiles(targets, _KEY_SIDE, channels)
            nn.init.normal_(self.patterns[0])
        if corrects and self.network is not None:
            for parameter in self.network.head.parameters():
                nn.init.zeros_(parameter)
        if self.predicts == "residual" and self.network is not None:
            _start_near_zero(self.network)
        self.to(memory_format=torch.channels_last)

    def forward(
        self,
        clean: Tensor,
        eps: float,
        frozen: Network | None = None,
        *,
        slots: int | Tensor = 0,
        corrected: bool = True,
    ) -> Tensor:
        """`slots` are places in the list of targets. `frozen` stands in for the network, once that
        is trained. Unless `corrected`, a pattern goes without the network."""
        corrected = corrected and self.network is not None
        if self.predicts in ("delta", "tile"):
            scores = self._delta if self.predicts == "delta" else self._tile
            candidate = clean + scores(clean, eps, frozen, slots, corrected)
            return smooth_project(candidate, clean, eps, sigma=self.sigma, smooth="delta")
        key = [self.patterns.over(clean, slots)] if isinstance(self.patterns, Tiles) else []
        if self.predicts == "perturbation":
            steps = _OVERSHOOT["perturbation"] * self._run(frozen, clean, *key).float().tanh()
            return smooth_project(clean + eps * steps, clean, eps, sigma=self.sigma, smooth="delta")
        if self.predicts == "residual":
            change = eps * _RESIDUAL_GAIN * self._run(frozen, local_contrast(clean), *key).float()
            return smooth_project(clean + change, clean, eps, sigma=self.sigma)
        if self.predicts == "image":
            image = (UNet if self.own else self.network).image(self._run(frozen, clean, *key))
            return smooth_project(image, clean, eps, sigma=self.sigma)
        statistics = IMAGENET if self.shape.channels == 3 else ((0.5,), (0.25,))
        mean, std = (per_channel(values, clean) for values in statistics)
        delta = self._run(frozen, (clean - mean) / std, *key).float().tanh()
        peak = delta.detach().abs().amax((2, 3), keepdim=True).clamp(min=1e-12)
        return smooth_project(clean + eps / peak * delta, clean, eps, sigma=None)

    def _delta(
        self,
        clean: Tensor,
        eps: float,
        frozen: Network | None,
        slots: int | Tensor,
        corrected: bool,
    ) -> Tensor:
        chosen = [
            layer[slots : slots + 1] if isinstance(slots, int) else layer.index_select(0, slots)
            for layer in self.patterns
        ]
        layers = [F.interpolate(layer, clean.shape[2:], mode="bilinear") for layer in chosen]
        scores = sum(layers[1:], layers[0])
        if corrected:
            scores = scores + self._run(frozen, 2 * clean - 1, scores.tanh())
        return _OVERSHOOT["delta"] * eps * scores.tanh()

    def _tile(
        self,
        clean: Tensor,
        eps: float,
        frozen: Network | None,
        slots: int | Tensor,
        corrected: bool,
    ) -> Tensor:
        assert isinstance(self.patterns, Tiles)
        # A window may lie anywhere on the tiles.
        window = self.training and clean.shape[2] < self.shape.height
        pattern = self.patterns.over(clean, slots, shifted=window)
        steps = _OVERSHOOT["tile"] * pattern
        if corrected:
            # Texture as faint as the budget can be erased, so the network sees it magnified.
            texture = (detail(clean, 3) / eps).tanh()
            steps = steps + self._run(frozen, 2 * clean - 1, texture, pattern.detach())
        return eps * steps + self.eraser(clean) if self.eraser else eps * steps

    def _run(self, frozen: Network | None, x: Tensor, *others: Tensor) -> Tensor:
        if others:
            x = torch.cat([x, *(other.expand_as(x) for other in others)], dim=1)
            x = x.contiguous(memory_format=torch.channels_last)
        if self.own:  # in the plain layout, which `view` needs
            return (self.network if frozen is None else frozen)(x.contiguous())
        scores = fused(self.network, x) if frozen is None else frozen(x)
        return scores[:, :, -x.shape[2] :, : x.shape[3]] if self.published else scores


def local_contrast(images: Tensor) -> Tensor:
    """Mostly texture, magnified. Plain pixels would drown it in brightness and colour, and the
    network would answer with broad tints, which the projection cuts off with their gradient."""
    return (12 * detail(images, 9)).tanh() + 0.3 * (2 * images - 1)


@torch.no_grad()
def _start_near_zero(network: UNet | ResNetGenerator | ShallowNet) -> None:
    """Within the budget, every pixel passes its gradient. Before a batch norm, larger weights
    change nothing but how far one of Adam's steps turns them."""
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
            layer.weight *= 0.1 if layer is network.head else 2
            if layer is network.head and layer.bias is not None:
                layer.bias.zero_()


def _network(
    recipe: Recipe, inputs: int, outputs: int
) -> UNet | ResNetGenerator | ShallowNet | None:
    if recipe.generator == "resnet":
        return ResNetGenerator(recipe.width, inputs, recipe.dropout, outputs)
    if recipe.generator == "shallow":
        return ShallowNet(recipe.width, inputs, outputs)
    return UNet(recipe.width, inputs, outputs) if recipe.generator == "unet" else None
