"""A trained generator, with what it was trained for."""

import copy
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any, Self

import torch
from torch import Tensor

from advfast.engine.frozen import freeze
from advfast.errors import InputError
from advfast.ops.uploads import upload
from advfast.shapes import parse_size
from advfast.training.hardware import pick_device
from advfast.training.identity import agree
from advfast.training.run import open_run
from advfast.transfer.attacks.adversary import Adversary
from advfast.transfer.generator.model import Generator
from advfast.transfer.methods.own import own_network, probed_network
from advfast.transfer.methods.recipes import stored_recipe
from advfast.transfer.targets import ImageTargets, TargetLike, listing, only_target, target_index
from advfast.transfer.white_box import WhiteBox
from advfast.user_code import OWN

KIND = "transfer"
IMPORTED = "imported"  # the recipe of a published generator


class Attack(Adversary):
    """The run in `folder`. Call it on images in [0, 1] to get adversarial ones.

    A run with several `targets` must first be aimed at one: `attack.aimed(99)(images)`, or be
    given one for each image. A run that was trained with your own network needs that `generator`.
    """

    white_box: WhiteBox | None = None  # only as `train` returns it

    @torch.inference_mode(False)
    def __init__(
        self, folder: str | Path, device: str | torch.device | None = None, *, generator: Any = None
    ) -> None:
        self.folder, self.device = Path(folder), pick_device(device)
        self.name = str(self.folder)
        with open_run(self.folder, KIND) as (settings, weights):
            self.method, self.recipe = settings["method"], settings["recipe_title"]
            target, self.classes = settings["target"], settings["classes"]
            self._trained_for: list[int | None] = target if isinstance(target, list) else [target]
            self.targets = self._trained_for  # those that are still to choose from
            self.size, self.channels = parse_size(settings["size"]), settings.get("channels", 3)
            self.surrogate, self.seed = settings["surrogate"], settings["seed"]
            if data := settings["data"]:  # an imported run has none
                self.training_data = data
                self.training_set = f"{PurePath(data['folder']).name} ({data['images']:,})"
                (self.length,) = [(n, unit) for unit, n in settings["length"].items() if n]
            recipe = stored_recipe(settings)
            with torch.device("meta"):  # no weights are drawn only to be replaced
                self.generator = Generator(
                    recipe, self.shape, len(self.targets), published=not data
                )
            self.generator.to_empty(device=self.device)
            if recipe.generator.startswith(OWN):
                self._install(generator, recipe.generator, settings["code"]["generator"])
            self.generator.load_state_dict(weights)
        self.generator.eval().requires_grad_(False)
        self._frozen = freeze(self.generator.network) if self.generator.network else None

    def _install(self, given: Any, name: str, stored: dict[str, Any]) -> None:
        needs = f"{self.name} was trained with your {name} network"
        if given is None:
            raise InputError(f"{needs}: give it as generator=, or --generator FILE.py:NAME")
        network = own_network(given)
        found = probed_network(network, self.generator.inputs, self.shape)
        if not agree(stored, found, found["probe"]["tolerance"]):
            raise InputError(f"{needs}, and the generator given computes something else")
        self.generator.network = network.to(self.device)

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

    def for_each_image(self, targets: ImageTargets) -> Self:
        if missing := sorted(set(targets.classes).difference(self._trained_for)):
            known = listing(self._trained_for)
            raise InputError(f"{self.name} was trained for {known}, not {listing(missing)}")
        return super().for_each_image(targets)

    def perturb(self, clean: Tensor, eps: float, labels: Tensor | None) -> Tensor:
        if self.image_targets is None or labels is None:
            return self.generator(clean, eps, self._frozen, slots=self.slot)
        slots = torch.tensor([self._trained_for.index(target) for target in labels.tolist()])
        return self.generator(clean, eps, self._frozen, slots=upload(slots, self.device))
