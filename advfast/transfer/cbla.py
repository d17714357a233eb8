"""CBLA: a generator trained so that three views of its output point at the target class."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.optim import AdamW, Optimizer

from advfast.models.classifier import FrozenClassifier
from advfast.ops import cosine_loss, sample_views, sic_views
from advfast.ops.precision import autocast
from advfast.training.loop import cosine_decay, faded
from advfast.transfer.generator import Generator
from advfast.transfer.recipes import Recipe

# Without weight decay, tanh saturates early and the pattern stays the first texture that it found.
_PATTERN = {"lr": 0.25, "betas": (0.0, 0.99), "weight_decay": 0.15, "eps": 1e-12}

LOSSES: dict[str, Callable[[Tensor, int], Tensor]] = {
    "cosine": cosine_loss,
    "ce": lambda logits, target: -F.log_softmax(logits.float(), dim=1)[:, target].mean(),
    "logit": lambda logits, target: -logits[:, target].float().mean(),
}


class Cbla:
    def __init__(
        self, generator: Generator, surrogate: FrozenClassifier, target: int, recipe: Recipe
    ) -> None:
        self.generator, self.surrogate = generator.train(), surrogate
        self.target, self.recipe = target, recipe
        groups: list[dict[str, Any]] = [
            {"params": generator.network.parameters()},
            {"params": generator.patterns.parameters(), **_PATTERN},
        ]
        self.optimizers: Sequence[Optimizer] = [
            AdamW(groups, recipe.lr, recipe.betas, weight_decay=0, fused=True)
        ]

    def rate(self, done: float) -> float:
        return cosine_decay(done) if self.recipe.decay else 1.0

    def losses(self, clean: Tensor, done: float) -> Iterator[tuple[str, Tensor, Optimizer]]:
        recipe, surrogate = self.recipe, self.surrogate
        clean = faded(clean, recipe.fade, done)
        with autocast(clean.device, surrogate.dtype):
            adversarial = self.generator(clean, recipe.eps)
        if recipe.views == "sic":
            params = sample_views(
                len(clean), strength=recipe.strength, crop=recipe.crop, device=clean.device
            )
            views = sic_views(
                adversarial, params, mean=surrogate.mean, std=surrogate.std, dtype=surrogate.dtype
            )
            logits = surrogate.logits(views)
        else:
            logits = surrogate(adversarial)
        # The sum of each view's mean.
        loss = len(logits) // len(clean) * LOSSES[recipe.loss](logits, self.target)
        yield "loss", loss, self.optimizers[0]
