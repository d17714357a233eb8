"""Fit the `fast` recipe to a training and its device, and keep a run to what it began with."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from advfast.settings.training import Length
from advfast.settings.transfer import Recipe
from advfast.shapes import Shape
from advfast.training import ranks
from advfast.transfer.methods.recipes import SCALED, Choice, stored_recipe

# Images a minute against ResNet-50. The GPU's figure is an estimate; only its root counts.
_PER_THREAD, _PER_GPU = 1500, 90_000
_STEPS_PER_IMAGE = 400  # in a batch: batch and steps then both grow with the root of the work
_SMALL_SIDE = 48
_MOST_IMAGES = {"cpu": 32, "gpu": 96}  # in a batch, for each rank


def for_shape(choice: Choice, shape: Shape) -> Choice:
    if max(shape[1:]) >= _SMALL_SIDE:
        return choice
    return replace(choice, recipe=choice.small)


def planned_samples(length: Length, images: int, targets: int, device: torch.device) -> float:
    """About how many `fast` trains on."""
    if length.steps:
        return targets * length.steps**2 / _STEPS_PER_IMAGE
    if length.epochs:
        return length.epochs * images
    on_cpu = device.type == "cpu"
    (rate,) = ranks.largest(_PER_THREAD * torch.get_num_threads() if on_cpu else _PER_GPU)
    return (length.minutes or 0) * rate * ranks.count()


def fitted(
    choice: Choice, images: int, targets: int, accumulate: int, device: torch.device
) -> Recipe:
    """In `fast`, more work gets a larger batch and a wider network, unless the user set them."""
    recipe, changes = choice.recipe, choice.changes
    if choice.name != "fast":
        return recipe
    on_cpu, work = device.type == "cpu", planned_samples(choice.length, images, targets, device)
    each = max(round((work / targets / _STEPS_PER_IMAGE) ** 0.5), recipe.batch_size)
    batch = min(each * targets, _MOST_IMAGES["cpu" if on_cpu else "gpu"] * ranks.count())
    # The C++ layers, like tensor cores, take 16 channels at a time.
    width = 16 * min(max(round((work / 10_000) ** 0.25), 1), 4)
    scaled = zip(SCALED, (max(batch, ranks.count() * accumulate), width), strict=True)
    chosen: dict[str, Any] = {key: value for key, value in scaled if key not in changes}
    return replace(recipe, **chosen)


def asked(choice: Choice) -> dict[str, Any]:
    """The words that chose a recipe, as a run stores them."""
    return {"recipe": choice.name, "changed": choice.differing}


def resumed(stored: Mapping[str, Any], choice: Choice) -> Recipe | None:
    """The recipe that the `stored` run began with, if the same words ask for it now.

    On another device, or in another release, those words may stand for other settings.
    """
    if "recipe_title" not in stored:
        return None
    began, words = stored_recipe(stored), _words(stored)
    same = (
        words["recipe"] == choice.name
        and set(words["changed"]) <= choice.changes.keys()
        and all(getattr(began, key) == value for key, value in choice.changes.items())
    )
    return began if same else None


def begun_with(stored: Mapping[str, Any]) -> dict[str, str]:
    """The option that names the recipe of the `stored` run, if there is one."""
    return {"recipe": _words(stored)["recipe"]} if "recipe_title" in stored else {}


def is_of_0_3(stored: Mapping[str, Any]) -> bool:
    return "recipe_title" in stored and "asked" not in stored


def _words(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Runs of advfast 0.3 hold them only in their title."""
    if not is_of_0_3(stored):
        return stored["asked"]
    title = stored["recipe_title"]
    return {"recipe": re.split(r"\W", title)[0], "changed": re.findall(r"(\w+)=", title)}
