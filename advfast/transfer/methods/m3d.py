"""M3D (Zhao et al. 2023): fool two copies of the surrogate that learn to disagree."""

import copy

import torch
from torch import Tensor, nn
from torch.optim import SGD

from advfast.engine.frozen import frozen_copy
from advfast.engine.workarounds import RightPools
from advfast.errors import InputError
from advfast.models.classifier import FrozenClassifier
from advfast.models.ensemble import Surrogate
from advfast.ops.precision import autocast
from advfast.settings.transfer import Recipe
from advfast.training.method import Progress, Updates
from advfast.transfer.generator.model import Generator
from advfast.transfer.method import GeneratorMethod, cross_entropy, per_row

GENERATOR_UPDATES = 4
_APART = 0.01  # the relative noise on the second copy: equal copies would stay equal


class M3d(GeneratorMethod):
    needs_examples = needs_labels = True
    # Compiled, the copies would get gradients in the generator's updates too.
    compiles = ("generated",)

    def __init__(
        self,
        generator: Generator,
        surrogate: Surrogate,
        target: int | list[int] | None,
        recipe: Recipe,
    ) -> None:
        super().__init__(generator, surrogate, target, recipe)
        if not isinstance(surrogate, FrozenClassifier):
            raise InputError("m3d trains copies of one surrogate, so it takes no ensemble")
        self.normalise, self.through = surrogate.normalise, surrogate.through
        first = frozen_copy(surrogate.source).to(next(generator.parameters()).device)
        self.trained["copies"] = self.copies = nn.ModuleList([first, copy.deepcopy(first)])
        for weight in self.copies[1].parameters():
            weight.mul_(1 + _APART * torch.randn_like(weight))
        self.copies.requires_grad_()
        # Channels-last is faster, and timm's models allow it. A user's `x.view` may not.
        known = hasattr(first, "pretrained_cfg")
        self.layout = torch.channels_last if known else torch.contiguous_format
        rivals = SGD(self.copies.parameters(), 1e-4, momentum=0.9, weight_decay=5e-4, fused=True)
        # Left to SGD, they would stay uninitialised if fp16 overflowed in the first step.
        for weight in self.copies.parameters():
            rivals.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        self.optimizers = [*self.optimizers, rivals]

    def _logits(self, images: Tensor) -> list[Tensor]:
        normalised = self.normalise(images).contiguous(memory_format=self.layout)
        with autocast(images.device, self.surrogate.dtype), RightPools():
            return [self.through(model, normalised).float() for model in self.copies]

    def losses(self, batch: tuple[Tensor, Tensor, Tensor], progress: Progress) -> Updates:
        """Means over the three views are tripled, which gives the sum of each view's mean."""
        assert self.target is not None
        clean, examples, labels = batch
        views = self.views(self.shown(clean, progress))
        for _ in range(GENERATOR_UPDATES):
            first, second = self._logits(self.generated(views))
            fooling = cross_entropy(first, self.target) + cross_entropy(second, self.target)
            yield "generator loss", 3 * (fooling + _discrepancy(first, second)), self.optimizers[0]

        self.generator.eval()
        with torch.no_grad():
            adversarial = self.generated(views)
        self.generator.train()
        truth = torch.cat([labels, per_row(examples, self.target)])
        first, second = self._logits(torch.cat([clean, examples]))
        accuracy = cross_entropy(first, truth) + cross_entropy(second, truth)
        apart = 3 * _discrepancy(*self._logits(adversarial))
        yield "surrogate loss", accuracy - apart, self.optimizers[1]


def _discrepancy(first: Tensor, second: Tensor) -> Tensor:
    return (first.softmax(1) - second.softmax(1)).abs().mean()
