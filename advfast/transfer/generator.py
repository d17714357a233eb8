"""From clean images to adversarial ones within a budget, differentiably."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advfast.models.generators import NETWORKS
from advfast.ops import smooth_project
from advfast.transfer.recipes import Recipe

# Smoothing shrinks a perturbation, so it is drawn larger than the budget and then projected.
_OVERSHOOT = 2.0


class Generator(nn.Module):
    """A network followed by smoothing, projection and clipping.

    It predicts either the whole image, as in the paper, or the perturbation. The latter is a
    learned pattern at three scales plus the network's correction for the image, which starts at 0.
    """

    def __init__(self, recipe: Recipe, size: int) -> None:
        super().__init__()
        self.predicts = recipe.predicts
        delta = self.predicts == "delta"
        self.network = NETWORKS[recipe.generator](recipe.width, inputs=6 if delta else 3)
        sides = [max(size >> level, 1) for level in range(3)] if delta else []
        self.patterns = nn.ParameterList(torch.zeros(1, 3, side, side) for side in sides)
        if delta:
            for parameter in self.network.head.parameters():
                nn.init.zeros_(parameter)
        self.to(memory_format=torch.channels_last)

    def forward(self, clean: Tensor, eps: float) -> Tensor:
        if self.predicts == "image":
            return smooth_project(self.network.image(clean), clean, eps)
        layers = [F.interpolate(layer, clean.shape[2:], mode="bilinear") for layer in self.patterns]
        pattern = sum(layers[1:], layers[0])
        seen = torch.cat([2 * clean - 1, pattern.tanh().expand_as(clean)], dim=1)
        correction = self.network(seen.contiguous(memory_format=torch.channels_last))
        candidate = clean + _OVERSHOOT * eps * (pattern + correction).tanh()
        return smooth_project(candidate, clean, eps, smooth="delta")
