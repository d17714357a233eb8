"""What an attack asks of a model."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from advfast.evasion import losses

Network = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Objective:
    """A model's logits and gradients, as means over `draws` calls if it is random.

    With a `surrogate`, the gradients are that one's, and the logits still the model's. Where it is
    `targeted`, the labels are the classes to reach.
    """

    model: Network
    draws: int = 1
    surrogate: Network | None = None
    targeted: bool = False

    def margin(self, logits: Tensor, label: Tensor) -> Tensor:
        """Below 0 where the attack has succeeded. A NaN is 0, so that it gets looked at."""
        lead = losses.margin(logits, label).nan_to_num()
        return -lead if self.targeted else lead

    @torch.no_grad()
    def logits(self, images: Tensor) -> Tensor:
        return _mean([self.model(images).float() for _ in range(self.draws)])

    @torch.enable_grad()
    def gradient(self, images: Tensor, loss: Network) -> tuple[Tensor, Tensor]:
        """The logits, and the gradient of their `loss`, which is 0 where the model gives none."""
        images, drawn = images.detach().requires_grad_(), []
        for _ in range(self.draws):
            logits = (self.surrogate or self.model)(images).float()
            if logits.requires_grad:
                loss(logits).sum().backward(inputs=[images])
            drawn.append(logits.detach())
        grad = torch.zeros_like(images) if images.grad is None else images.grad
        return self.logits(images.detach()) if self.surrogate else _mean(drawn), grad


def _mean(drawn: list[Tensor]) -> Tensor:
    return drawn[0] if len(drawn) == 1 else torch.stack(drawn).mean(0)
