"""A trained generator, with what it was trained for."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from advfast.errors import InputError
from advfast.ops.checks import check_images
from advfast.ops.quantise import quantise
from advfast.training.hardware import pick_device
from advfast.training.run import open_run
from advfast.transfer.generator import Generator
from advfast.transfer.recipes import Recipe

KIND = "transfer"
DEFAULT_EPS = 16 / 255


class Attack:
    """The run in `folder`. Call it on images in [0, 1] to get adversarial ones."""

    def __init__(self, folder: str | Path, device: str | torch.device | None = None) -> None:
        self.folder, self.device = Path(folder), pick_device(device)
        with open_run(self.folder, KIND) as (settings, weights):
            self.method: str = settings["method"]
            self.recipe: str = settings["recipe_title"]
            self.target: int = settings["target"]
            self.size: int = settings["size"]
            self.classes: int = settings["classes"]
            self.surrogate: dict[str, Any] = settings["surrogate"]
            with torch.device("meta"):  # no weights are drawn only to be replaced
                self.generator = Generator(Recipe(**settings["recipe"]), self.size)
            self.generator.to_empty(device=self.device).load_state_dict(weights)
        self.generator.eval().requires_grad_(False)

    def __call__(self, images: Tensor, eps: float = DEFAULT_EPS) -> Tensor:
        """Adversarial images as they would be saved: multiples of 1/255 within the budget."""
        check_images("images", images)
        if not ((images >= 0) & (images <= 1)).all():
            raise InputError("images must lie in [0, 1], before any normalisation")
        return self.pixels(images, eps).to(images.device) / 255

    @torch.no_grad()
    def pixels(self, images: Tensor, eps: float) -> Tensor:
        """The same as uint8, on the attack's device."""
        clean = images.to(self.device, torch.float32, memory_format=torch.channels_last)
        return quantise(self.generator(clean, eps), clean, eps)


def as_attack(run: str | Path | Attack, device: str | torch.device | None) -> Attack:
    return run if isinstance(run, Attack) else Attack(run, device)
