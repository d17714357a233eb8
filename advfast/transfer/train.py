"""Train a generator against a surrogate."""

import zlib
from collections.abc import Iterator
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from advfast.data.folder import ImageFolder
from advfast.data.loader import attempt, shuffled, stacked
from advfast.data.training import TrainingImages, pick_decoder
from advfast.errors import InputError
from advfast.models.ensemble import Classifiers, Surrogate, load_surrogate, members_of
from advfast.ops.seeds import seeded
from advfast.ops.uploads import upload
from advfast.training import ranks
from advfast.training.hardware import pick_device, pick_dtype
from advfast.training.identity import folder_fingerprint
from advfast.training.job import CHECKPOINT_SECONDS, Job, Plan, training_job
from advfast.training.loop import Length
from advfast.training.run import check_unused, settings_so_far
from advfast.transfer.attacks.trained import KIND, Attack
from advfast.transfer.generator.model import Generator
from advfast.transfer.generator.photos import start_from_photos, target_photos
from advfast.transfer.method import GeneratorMethod
from advfast.transfer.methods.cbla import Cbla
from advfast.transfer.methods.cda import Cda
from advfast.transfer.methods.fitting import fitted, resumed
from advfast.transfer.methods.gap import Gap
from advfast.transfer.methods.m3d import M3d
from advfast.transfer.methods.recipes import DEFAULT_LENGTHS, make_recipe
from advfast.transfer.methods.ttp import Ttp
from advfast.transfer.surrogates import check_gradient, describe, logit_scale, probed
from advfast.transfer.targets import TargetsLike, target_indices

METHODS: dict[str, type[GeneratorMethod]] = {
    "cbla": Cbla, "gap": Gap, "cda": Cda, "ttp": Ttp, "m3d": M3d, "pattern": Cbla,
}  # fmt: skip
# Settings that only name something. A run may resume with others.
_NAMES = ("recipe_title", "surrogate.name", "data.folder", "target_data.folder", "decoder")
_CHECKED_IMAGES = 8


@torch.inference_mode(False)
def train(
    method: str,
    *,
    data: str | Path,
    target: TargetsLike,
    out: str | Path,
    surrogate: Classifiers | Surrogate = "resnet50",
    recipe: str = "paper",
    target_data: str | Path | None = None,
    max_images: int | None = None,
    epochs: float | None = None,
    steps: int | None = None,
    minutes: float | None = None,
    accumulate: int = 1,
    checkpoint_every: float = CHECKPOINT_SECONDS,
    snapshots: bool = False,
    seed: int = 0,
    device: str | torch.device | None = None,
    precision: str = "auto",
    decoder: str = "auto",
    progress: bool = True,
    **changes: Any,
) -> Attack:
    """Train cbla, gap, cda, ttp, m3d or pattern on the images in `data`, and save the run in `out`.

    `target` is an index, a wnid, a class name, or None for an untargeted attack; cbla and pattern
    take a list too. ttp and m3d take photos of it from `target_data`, or else from `data`, and m3d
    alone needs labels. With `target_data`, the others' `fast` recipe starts from one such photo.
    `changes` replace fields of the recipe, such as `loss="ce"`. With no length given, `paper` runs
    15 epochs and `fast` 10 minutes. An unfinished run in `out` is resumed: see docs/scaling.md.
    """
    method, out = method.lower(), Path(out)
    settings, title = make_recipe(method, recipe, changes)
    length = Length.of(epochs, steps, minutes, DEFAULT_LENGTHS[recipe])
    check_unused(out)
    whole, where = ImageFolder(data), pick_device(device)
    folder, decoder = whole.sample(max_images, seed), pick_decoder(where, decoder)

    with seeded(seed, where):
        model = load_surrogate(surrogate, where, pick_dtype(where, precision, scaled=True))
    targets = target_indices(target, model.classes)
    if len(targets) > 1 and not METHODS[method].conditional:
        raise InputError(f"{method} takes one target: train a run for each, or use cbla")
    aim = targets[0] if len(targets) == 1 else cast(list[int], targets)
    photos = None if target_data is None else ImageFolder(target_data)
    starts = None
    if photos and settings.predicts == "tile" and not METHODS[method].needs_examples:
        starts, photos = target_photos(photos, targets, model.classes), None
    examples, labels = extra_inputs(method, whole, folder, photos, targets[0], model.classes)
    notes = [f"{len(targets)} targets"] * (len(targets) > 1) + ["from photos"] * bool(starts)
    title = ", ".join([title, *notes])
    if recipe == "fast":
        settings = fitted(settings, changes, length, len(folder), len(targets), accumulate, where)
    settings, title = resumed(out, settings, title, changes)
    stored = settings_so_far(out)
    described = describe(model) | probed(model, where)
    if stored.get("surrogate", {}).get("fingerprint") == model.parameters_fingerprint:
        described["fingerprint"] = model.parameters_fingerprint  # the probe covers the buffers
    with seeded(seed, where):
        scale = _checked_scale(model, folder, where)
    scale = stored.get("logit_scale", 1.0) if stored else ranks.gather(scale)[0]
    model = model.scaled(scale)
    plan = Plan(length, settings.batch_size, accumulate, checkpoint_every, snapshots, progress)
    record = {
        "method": method,
        "recipe_title": title,
        "recipe": settings.record(),
        "length": asdict(length),
        "seed": seed,
        "target": aim,
        "classes": model.classes,
        "size": model.size,
        "surrogate": described,
        "data": _folder_record(folder, labels),
        "target_data": examples and _folder_record(examples),
        "start_photos": [folder_fingerprint(each) for each in starts] if starts else None,
        "dtype": str(model.dtype).removeprefix("torch."),
        "decoder": decoder,
    } | ({} if scale == 1 else {"logit_scale": scale})
    parts = [folder, examples] if examples else [folder]
    sources = [TrainingImages(p.read, len(p), model.size, where, decoder=decoder) for p in parts]

    def skipped() -> dict[str, str]:
        return {
            f"{'data' if part.root == folder.root else 'target'}/{part.names[place]}": line
            for part, source in zip(parts, sources, strict=True)
            for place, line in source.skipped.items()
        }

    def batches(job: Job) -> Iterator[Tensor | tuple[Tensor, ...]]:
        streams = [
            source.batches(job.remaining(shuffled(len(part), settings.batch_size, seed)))
            for part, source in zip(parts, sources, strict=True)
        ]
        for (used, pixels), *others in zip(*streams, strict=True):
            batch = [pixels / 255, *(more / 255 for _, more in others)]
            if labels:
                batch.append(upload(torch.tensor([labels[index] for index in used]), where))
            yield tuple(batch) if others else batch[0]

    with seeded(seed, where):
        generator = Generator(settings, model.size, len(targets)).to(where)
        if starts:
            start_from_photos(generator, starts, targets, model, where)
        training = METHODS[method](generator, model, aim, settings)
        with training_job(out, KIND, record, plan, _NAMES) as job:
            job.train(
                training,
                batches(job),
                samples=len(folder),
                result=generator,
                changing=[training.trained],
                skipped=skipped,
            )
    return Attack(out, where)


def _checked_scale(model: Surrogate, folder: ImageFolder, device: torch.device) -> float:
    """Check the surrogate on a few images, since a step cannot, and give its `logit_scale`."""
    places = range(0, len(folder), max(len(folder) // _CHECKED_IMAGES, 1))
    read = (attempt(folder.read, model.size, place) for place in islice(places, _CHECKED_IMAGES))
    if not (pictures := [picture for picture in read if isinstance(picture, np.ndarray)]):
        return 1.0  # the loader names unreadable images
    images = stacked(pictures, device) / 255
    for member in members_of(model):
        check_gradient(member, images)
    return logit_scale(model, images)


def _folder_record(folder: ImageFolder, labels: list[int] | None = None) -> dict[str, Any]:
    return {
        "folder": str(folder.root),
        "images": len(folder),
        "fingerprint": folder_fingerprint(folder),
        "labels_fingerprint": labels and zlib.crc32(repr(labels).encode()),
    }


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
            raise InputError(f"{method} takes no images of the target class with this recipe")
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
