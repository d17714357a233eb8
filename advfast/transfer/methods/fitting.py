"""Fit the `fast` recipe to a training's length and device, and keep a run to what it began with."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from advfast.training import ranks
from advfast.training.loop import Length
from advfast.training.run import CHECKPOINT, read_settings
from advfast.transfer.methods.recipes import SCALED, Recipe

# Images a minute against ResNet-50. The GPU's figure is an estimate; only its root counts.
_PER_THREAD, _PER_GPU = 1500, 90_000
_STEPS_PER_IMAGE = 400  # in a batch: batch and steps then both grow with the root of the work
_MOST_IMAGES = {"cpu": 32, "gpu": 96}  # in a batch, for each rank


def fitted(
    recipe: Recipe,
    changes: Mapping[str, Any],
    length: Length,
    images: int,
    targets: int,
    accumulate: int,
    device: torch.device,
) -> Recipe:
    """More work gets a larger batch and a wider network, unless `changes` set them."""
    on_cpu = device.type == "cpu"
    if length.steps:
        work = targets * length.steps**2 / _STEPS_PER_IMAGE
    elif length.epochs:
        work = length.epochs * images
    else:
        (rate,) = ranks.largest(_PER_THREAD * torch.get_num_threads() if on_cpu else _PER_GPU)
        work = (length.minutes or 0) * rate * ranks.count()
    each = max(round((work / targets / _STEPS_PER_IMAGE) ** 0.5), recipe.batch_size)
    batch = min(each * targets, _MOST_IMAGES["cpu" if on_cpu else "gpu"] * ranks.count())
    # The C++ layers, like tensor cores, take 16 channels at a time.
    width = 16 * min(max(round((work / 10_000) ** 0.25), 1), 4)
    scaled = zip(SCALED, (max(batch, ranks.count() * accumulate), width), strict=True)
    chosen: dict[str, Any] = {key: value for key, value in scaled if key not in changes}
    return replace(recipe, **chosen)


def resumed(
    out: Path, recipe: Recipe, title: str, changes: Mapping[str, Any]
) -> tuple[Recipe, str]:
    """The recipe and title of the run in `out`, if the same words asked for it.

    On another device, or in another release, those words may stand for other settings.
    """
    stored = read_settings(out) if (out / CHECKPOINT).exists() else {}
    if "recipe_title" not in stored:
        return recipe, title
    began = Recipe(**stored["recipe"] | {"betas": tuple(stored["recipe"]["betas"])})
    old_title = stored["recipe_title"]
    same = (
        re.split(r"\W", title)[0] == re.split(r"\W", old_title)[0]
        and set(re.findall(r"(\w+)=", old_title)) <= changes.keys()
        and all(getattr(began, key) == value for key, value in changes.items())
    )
    return (began, old_title) if same else (recipe, title)
