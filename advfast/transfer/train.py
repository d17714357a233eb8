"""Train a generator against a surrogate."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from advfast.data.classes import class_index
from advfast.data.folder import ImageFolder
from advfast.data.loader import load_batches, shuffled
from advfast.errors import InputError
from advfast.models.classifier import ClassifierLike, FrozenClassifier
from advfast.training.hardware import pick_device, pick_dtype
from advfast.training.loop import Length, fit, seeded
from advfast.training.run import check_unused, new_run
from advfast.transfer.attack import KIND, Attack
from advfast.transfer.cbla import Cbla
from advfast.transfer.generator import Generator
from advfast.transfer.recipes import DEFAULT_LENGTHS, make_recipe

METHODS = {"cbla": Cbla}


def train(
    method: str,
    *,
    data: str | Path,
    target: int | str,
    out: str | Path,
    surrogate: ClassifierLike = "resnet50",
    recipe: str = "paper",
    epochs: float | None = None,
    steps: int | None = None,
    minutes: float | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    precision: str = "auto",
    progress: bool = True,
    **changes: Any,
) -> Attack:
    """Train on the images in `data`, which need no labels, and save the run in `out`.

    `target` is an index, a wnid or a class name. `changes` replace fields of the recipe, such as
    `loss="ce"`. With no length given, `paper` runs 15 epochs and `fast` 10 minutes.
    """
    method, out = method.lower(), Path(out)
    if method not in METHODS:
        raise InputError(f"method must be one of {', '.join(METHODS)}, not {method!r}")
    settings, title = make_recipe(recipe, changes)
    length = Length.of(epochs, steps, minutes, DEFAULT_LENGTHS[recipe])
    check_unused(out)
    folder, where = ImageFolder(data), pick_device(device)

    with seeded(seed, where):
        model = FrozenClassifier(surrogate, where, pick_dtype(where, precision))
    index = class_index(target, model.classes)
    record = {
        "method": method,
        "recipe_title": title,
        "recipe": asdict(settings),
        "length": asdict(length),
        "seed": seed,
        "target": index,
        "classes": model.classes,
        "size": model.size,
        "surrogate": {"name": model.name, "fingerprint": model.fingerprint},
        "data": {"folder": str(data), "images": len(folder)},
        "dtype": str(model.dtype).removeprefix("torch."),
    }
    order = shuffled(len(folder), settings.batch_size, seed)
    batches = (pixels.to(where) / 255 for pixels in load_batches(folder.read, order, model.size))
    with new_run(out, KIND, record) as run, seeded(seed, where):
        generator = Generator(settings, model.size).to(where)
        fit(
            METHODS[method](generator, model, index, settings),
            batches,
            length,
            batch_size=settings.batch_size,
            samples=len(folder),
            log=run.log,
            show_progress=progress,
        )
        run.finish(generator.state_dict())
    return Attack(out, where)
