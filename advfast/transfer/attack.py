"""A trained generator, with what it was trained for."""

from pathlib import Path, PurePath

import torch
from torch import Tensor

from advfast.models.frozen import freeze
from advfast.training.hardware import pick_device
from advfast.training.run import open_run
from advfast.transfer.adversary import Adversary
from advfast.transfer.generator import Generator
from advfast.transfer.recipes import Recipe

KIND = "transfer"


class Attack(Adversary):
    """The run in `folder`. Call it on images in [0, 1] to get adversarial ones."""

    def __init__(self, folder: str | Path, device: str | torch.device | None = None) -> None:
        self.folder, self.device = Path(folder), pick_device(device)
        self.name = str(self.folder)
        with open_run(self.folder, KIND) as (settings, weights):
            self.method, self.recipe = settings["method"], settings["recipe_title"]
            self.target, self.classes = settings["target"], settings["classes"]
            self.size, self.surrogate = settings["size"], settings["surrogate"]
            self.seed = settings["seed"]
            if data := settings["data"]:  # an imported run has none
                self.training_set = f"{PurePath(data['folder']).name} ({data['images']:,})"
                (self.length,) = [(n, unit) for unit, n in settings["length"].items() if n]
            with torch.device("meta"):  # no weights are drawn only to be replaced
                self.generator = Generator(Recipe(**settings["recipe"]), self.size)
            self.generator.to_empty(device=self.device).load_state_dict(weights)
        self.generator.eval().requires_grad_(False)
        self._frozen = freeze(self.generator.network) if self.generator.network else None

    def perturb(self, clean: Tensor, eps: float, labels: Tensor | None) -> Tensor:
        return self.generator(clean, eps, self._frozen)
