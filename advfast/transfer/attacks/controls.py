"""What an attack must beat: no change at all, and random noise at the same budget."""

from typing import Any

import torch
from torch import Tensor

from advfast.ops.uploads import upload
from advfast.shapes import Shape
from advfast.transfer.attacks.adversary import Adversary, draws_for
from advfast.transfer.targets import target_index

METHODS = ("clean", "noise")


class Control(Adversary):
    """Clean or noisy images. `surrogate` never runs; it only stays out of the black-box mean."""

    recipe = ""

    def __init__(
        self,
        method: str,
        target: int | str | None,
        shape: Shape,
        classes: int,
        surrogate: dict[str, Any],
        seed: int,
        device: torch.device,
    ) -> None:
        self.name = self.method = method
        self.target, self.classes = target_index(target, classes), classes
        self.size, self.channels = shape.size, shape.channels
        self.surrogate, self.seed, self.device = surrogate, seed, device

    @property
    def changes_nothing(self) -> bool:
        return type(self) is Control and self.method == "clean" and self.saved is None

    def perturb(self, clean: Tensor, eps: float, labels: Tensor | None) -> Tensor:
        if self.method == "clean":
            return clean
        coins = torch.empty(clean.shape, dtype=torch.int8)
        for image, draws in zip(coins, draws_for(clean, self.seed), strict=True):
            image.random_(2, generator=draws)
        return clean + eps * (2 * upload(coins, self.device) - 1)
