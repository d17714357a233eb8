"""From clean images to adversarial ones within a budget, differentiably."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advfast.models.fused import fused
from advfast.models.generators import ResNetGenerator, UNet
from advfast.ops import smooth_project
from advfast.ops.uploads import per_channel
from advfast.transfer.recipes import Recipe

# Smoothing shrinks a perturbation, so it is drawn larger than the budget and then projected.
_OVERSHOOT = 2.0
_IMAGENET_MEAN_STD = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))

Network = Callable[[Tensor], Tensor]


class Generator(nn.Module):
    """A network followed by smoothing, projection and clipping. It predicts one of three things.

    image: the whole image, as in the paper.
    scaled: a perturbation that is stretched until each channel's peak is eps, as in GAP.
    delta: a learned pattern at three scales, plus any network's correction, which starts at 0.
    """

    def __init__(self, recipe: Recipe, size: int) -> None:
        super().__init__()
        self.predicts, self.sigma = recipe.predicts, recipe.sigma
        delta = self.predicts == "delta"
        self.network = _network(recipe, inputs=6 if delta else 3)
        sides = [max(size >> level, 1) for level in range(3)] if delta else []
        self.patterns = nn.ParameterList(torch.zeros(1, 3, side, side) for side in sides)
        if delta and self.network:
            for parameter in self.network.head.parameters():
                nn.init.zeros_(parameter)
        self.to(memory_format=torch.channels_last)

    def forward(self, clean: Tensor, eps: float, frozen: Network | None = None) -> Tensor:
        """`frozen` stands in for the network, once that is trained."""
        network = frozen or (partial(fused, self.network) if self.network else None)
        if self.predicts == "delta":
            candidate = clean + _OVERSHOOT * eps * self._scores(clean, network).tanh()
            return smooth_project(candidate, clean, eps, sigma=self.sigma, smooth="delta")
        assert self.network is not None  # Dynamo cannot assert a module's truth
        assert network is not None
        if self.predicts == "image":
            return smooth_project(self.network.image(network(clean)), clean, eps, sigma=self.sigma)
        mean, std = (per_channel(values, clean) for values in _IMAGENET_MEAN_STD)
        delta = network((clean - mean) / std).float().tanh()
        peak = delta.detach().abs().amax((2, 3), keepdim=True).clamp(min=1e-12)
        return smooth_project(clean + eps / peak * delta, clean, eps, sigma=None)

    def _scores(self, clean: Tensor, network: Network | None) -> Tensor:
        layers = [F.interpolate(layer, clean.shape[2:], mode="bilinear") for layer in self.patterns]
        pattern = sum(layers[1:], layers[0])
        if network is None:
            return pattern
        seen = torch.cat([2 * clean - 1, pattern.tanh().expand_as(clean)], dim=1)
        return pattern + network(seen.contiguous(memory_format=torch.channels_last))


def _network(recipe: Recipe, inputs: int) -> UNet | ResNetGenerator | None:
    if recipe.generator == "resnet":
        return ResNetGenerator(recipe.width, inputs, recipe.dropout)
    return UNet(recipe.width, inputs) if recipe.generator == "unet" else None
