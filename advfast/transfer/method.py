"""What the generative methods share: a generator, its optimiser and its schedule."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim import AdamW, Optimizer

from advfast.models.ensemble import Surrogate
from advfast.ops import sample_views, sic_views
from advfast.ops.precision import autocast
from advfast.training.hardware import loss_scaler
from advfast.training.loop import cosine_decay, faded
from advfast.training.method import Done, Method
from advfast.transfer.generator import Generator
from advfast.transfer.recipes import Recipe

# Without weight decay, tanh saturates early and the pattern stays the first texture that it found.
_PATTERN = {"lr": 0.25, "betas": (0.0, 0.99), "weight_decay": 0.15, "eps": 1e-12}

Loss = Callable[[Tensor, int | Tensor], Tensor]


def per_row(logits: Tensor, classes: int | Tensor) -> Tensor:
    if isinstance(classes, Tensor):
        return classes
    return torch.full((len(logits),), classes, device=logits.device)


def cross_entropy(logits: Tensor, classes: int | Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), per_row(logits, classes))


class GeneratorMethod(Method):
    """A `target` of None is untargeted: away from what the surrogate calls the clean image."""

    needs_examples = False  # photos of the target class
    needs_labels = False

    def __init__(
        self, generator: Generator, surrogate: Surrogate, target: int | None, recipe: Recipe
    ) -> None:
        self.generator, self.surrogate = generator.train(), surrogate
        self.target, self.recipe = target, recipe
        groups: list[dict[str, Any]] = [
            {"params": generator.network.parameters() if generator.network else []},
            {"params": generator.patterns.parameters(), **_PATTERN},
        ]
        self.optimizers: Sequence[Optimizer] = [
            AdamW(groups, recipe.lr, recipe.betas, weight_decay=0, fused=True)
        ]
        self.scaler = loss_scaler(next(generator.parameters()).device, surrogate.dtype)
        self.trained = torch.nn.ModuleDict({"generator": generator})

    def rate(self, done: float) -> float:
        return cosine_decay(done) if self.recipe.decay else 1.0

    def faded(self, clean: Tensor, done: Done) -> Tensor:
        return faded(clean, self.recipe.fade, done)

    def generated(self, clean: Tensor) -> Tensor:
        with autocast(clean.device, self.surrogate.dtype):
            return self.generator(clean, self.recipe.eps)

    def view_params(self, images: Tensor) -> Tensor:
        strength, crop = self.recipe.strength, self.recipe.crop
        return sample_views(len(images), strength=strength, crop=crop, device=images.device)

    def views(self, images: Tensor) -> Tensor:
        """Plain, augmented and rotated, one after the other."""
        return sic_views(images, self.view_params(images))

    def aimed(self, loss: Loss, logits: Tensor, clean: Tensor) -> Tensor:
        """`loss` on the target, or its negative on the clean prediction for each view."""
        if self.target is not None:
            return loss(logits, self.target)
        with torch.no_grad():
            predicted = self.surrogate(clean).argmax(1)
        return -loss(logits, predicted.repeat(len(logits) // len(clean)))
