"""A trained generator, with what it was trained for."""

import copy
from functools import cached_property
from pathlib import Path, PurePath
from typing import Self

import torch
from torch import Tensor

from advfast.engine.frozen import freeze
from advfast.errors import InputError
from advfast.training.hardware import pick_device
from advfast.training.run import open_run
from advfast.transfer.attacks.adversary import Adversary
from advfast.transfer.generator.model import Generator
from advfast.transfer.methods.recipes import stored_recipe
from advfast.transfer.targets import TargetLike, listing, only_target, target_index

KIND = "transfer"
IMPORTED = "imported"  # the recipe of a published generator


class Attack(Adversary):
    """The run in `folder`. Call it on images in [0, 1] to get adversarial ones.

    A run with several `targets` must first be aimed at one: `attack.aimed(99)(images)`.
    """

    @torch.inference_mode(False)
    def __init__(self, folder: str | Path, device: str | torch.device | None = None) -> None:
        self.folder, self.device = Path(folder), pick_device(device)
        self.name = str(self.folder)
        with open_run(self.folder, KIND) as (settings, weights):
            self.method, self.recipe = settings["method"], settings["recipe_title"]
            target, self.classes = settings["target"], settings["classes"]
            self._trained_for: list[int | None] = target if isinstance(target, list) else [target]
            self.targets = self._trained_for  # those that are still to choose from
            self.size, self.surrogate = settings["size"], settings["surrogate"]
            self.seed = settings["seed"]
            if data := settings["data"]:  # an imported run has none
                self.training_data = data
                self.training_set = f"{PurePath(data['folder']).name} ({data['images']:,})"
                (self.length,) = [(n, unit) for unit, n in settings["length"].items() if n]
            with torch.device("meta"):  # no weights are drawn only to be replaced
                recipe, published = stored_recipe(settings), not data
                self.generator = Generator(
                    recipe, self.size, len(self.targets), published=published
                )
            self.generator.to_empty(device=self.device).load_state_dict(weights)
        self.generator.eval().requires_grad_(False)
        self._frozen = freeze(self.generator.network) if self.generator.network else None

    @cached_property
    def target(self) -> int | None:  # type: ignore[override]
        return only_target(self.name, self.targets)

    @property
    def slot(self) -> int:
        """The target's place among the generator's patterns."""
        return self._trained_for.index(self.target)

    def aimed(self, target: TargetLike) -> Self:
        """The same generator, for this one of its targets."""
        index = target_index(target, self.classes)
        if index not in (known := self._trained_for):
            raise InputError(f"{self.name} was trained for {listing(known)}, not {target}")
        twin = copy.copy(self)
        twin.target, twin.targets = index, [index]
        return twin

    def perturb(self, clean: Tensor, eps: float, labels: Tensor | None) -> Tensor:
        return self.generator(clean, eps, self._frozen, slots=self.slot)
