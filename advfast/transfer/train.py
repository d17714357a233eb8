"""Train a generator against a surrogate."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from advfast.data.folder import ImageFolder
from advfast.data.loader import load_batches, shuffled
from advfast.errors import InputError
from advfast.models.ensemble import Classifiers, Surrogate, load_surrogate
from advfast.training.hardware import pick_device, pick_dtype
from advfast.training.loop import Length, fit, seeded
from advfast.training.run import check_unused, new_run
from advfast.transfer.adversary import target_index
from advfast.transfer.attack import KIND, Attack
from advfast.transfer.cbla import Cbla
from advfast.transfer.cda import Cda
from advfast.transfer.gap import Gap
from advfast.transfer.generator import Generator
from advfast.transfer.m3d import M3d
from advfast.transfer.method import GeneratorMethod
from advfast.transfer.recipes import DEFAULT_LENGTHS, make_recipe
from advfast.transfer.ttp import Ttp

METHODS: dict[str, type[GeneratorMethod]] = {
    "cbla": Cbla, "gap": Gap, "cda": Cda, "ttp": Ttp, "m3d": M3d, "pattern": Cbla,
}  # fmt: skip


def train(
    method: str,
    *,
    data: str | Path,
    target: int | str | None,
    out: str | Path,
    surrogate: Classifiers | Surrogate = "resnet50",
    recipe: str = "paper",
    target_data: str | Path | None = None,
    max_images: int | None = None,
    epochs: float | None = None,
    steps: int | None = None,
    minutes: float | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    precision: str = "auto",
    progress: bool = True,
    **changes: Any,
) -> Attack:
    """Train cbla, gap, cda, ttp, m3d or pattern on the images in `data`, and save the run in `out`.

    `target` is an index, a wnid, a class name, or None for an untargeted attack. ttp and m3d take
    photos of it from `target_data`, or else from `data`; m3d alone needs labels. `changes` replace
    fields of the recipe, such as `loss="ce"`. With no length given, `paper` runs 15 epochs and
    `fast` 10 minutes.
    """
    method, out = method.lower(), Path(out)
    settings, title = make_recipe(method, recipe, changes)
    length = Length.of(epochs, steps, minutes, DEFAULT_LENGTHS[recipe])
    check_unused(out)
    whole, where = ImageFolder(data), pick_device(device)
    folder = whole.sample(max_images, seed)

    with seeded(seed, where):
        model = load_surrogate(surrogate, where, pick_dtype(where, precision))
    index = target_index(target, model.classes)
    photos = None if target_data is None else ImageFolder(target_data)
    examples, labels = extra_inputs(method, whole, folder, photos, index, model.classes)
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
        "target_data": examples and {"folder": str(examples.root), "images": len(examples)},
        "dtype": str(model.dtype).removeprefix("torch."),
    }

    def images(source: ImageFolder) -> Iterator[Tensor]:
        order = shuffled(len(source), settings.batch_size, seed)
        return (pixels.to(where) / 255 for pixels in load_batches(source.read, order, model.size))

    streams = [images(folder), *([images(examples)] if examples else [])]
    if labels:
        truth = torch.tensor(labels, device=where)
        streams.append(truth[rows] for rows in shuffled(len(folder), settings.batch_size, seed))
    with seeded(seed, where):
        generator = Generator(settings, model.size).to(where)
        training = METHODS[method](generator, model, index, settings)
        with new_run(out, KIND, record) as run:
            fit(
                training,
                zip(*streams, strict=True) if examples else streams[0],
                length,
                batch_size=settings.batch_size,
                samples=len(folder),
                log=run.log,
                show_progress=progress,
            )
            run.finish(generator.state_dict())
    return Attack(out, where)


def extra_inputs(
    method: str,
    whole: ImageFolder,
    used: ImageFolder,
    photos: ImageFolder | None,
    target: int | None,
    classes: int,
) -> tuple[ImageFolder | None, list[int] | None]:
    """The photos of the target class and the labels of `used`, where the method takes them."""
    kind = METHODS[method]
    if not kind.needs_examples:
        if photos is not None:
            raise InputError(f"{method} takes no images of the target class")
        return None, None
    if target is None:
        raise InputError(f"{method} learns from images of a target class, so it needs a target")
    examples = photos or whole
    known = examples.labels(classes)
    if (known is None and photos is None) or (known and target not in known):
        raise InputError(
            f"{method} needs images of the target class, {target}, and {examples.root} has none"
            " with that label: give a folder of them with --target-data"
        )
    if known:
        examples = examples.select(i for i, label in enumerate(known) if label == target)
    if not kind.needs_labels:
        return examples, None
    if (labels := used.labels(classes)) is None:
        raise InputError(f"{method} needs labels: put {used.root} in class folders, or add a CSV")
    return examples, labels
