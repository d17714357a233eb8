"""Train a generator against a surrogate."""

import zlib
from collections.abc import Iterator
from dataclasses import asdict
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from advfast.data.folder import ImageFolder
from advfast.data.loader import attempt, shuffled, stacked
from advfast.data.training import TrainingImages, pick_decoder
from advfast.models.ensemble import Surrogate, load_surrogate, members_of
from advfast.ops.seeds import seeded
from advfast.ops.uploads import upload
from advfast.settings.base import keywords
from advfast.settings.transfer import TrainSettings
from advfast.training import ranks
from advfast.training.hardware import pick_device, pick_dtype
from advfast.training.identity import folder_fingerprint
from advfast.training.job import Job, Schedule, training_job
from advfast.training.run import check_unused, settings_so_far
from advfast.transfer.attacks.trained import KIND, Attack
from advfast.transfer.generator.model import Generator
from advfast.transfer.generator.photos import start_from_photos
from advfast.transfer.methods.fitting import asked, fitted, resumed
from advfast.transfer.methods.inputs import extra_inputs
from advfast.transfer.methods.recipes import choose_recipe
from advfast.transfer.methods.registry import METHODS
from advfast.transfer.surrogates import check_gradient, describe, logit_scale, probed
from advfast.transfer.targets import target_indices

# Settings that only name something. A run may resume with others.
_NAMES = ("recipe_title", "asked", "surrogate.name", "data.folder", "target_data.folder", "decoder")
_CHECKED_IMAGES = 8


@torch.inference_mode(False)
@keywords(TrainSettings)
def train(method: str, **options: Any) -> Attack:
    """Train cbla, gap, cda, ttp, m3d or pattern on the images in `data`, and save the run in `out`.

    cbla and pattern take a list of targets too. ttp and m3d take photos of the target from
    `target_data`, or else from `data`, and m3d alone needs labels. A setting such as `loss="ce"`
    replaces the recipe's. An unfinished run in `out` is resumed: see docs/scaling.md.
    """
    method, settings = method.lower(), TrainSettings.of(options)
    choice, out, seed = choose_recipe(method, options), settings.out, settings.seed
    check_unused(out)
    whole, where = ImageFolder(settings.data), pick_device(settings.device)
    folder, decoder = whole.sample(settings.max_images, seed), pick_decoder(where, settings.decoder)

    with seeded(seed, where):
        dtype = pick_dtype(where, settings.precision, scaled=True)
        model = load_surrogate(settings.surrogate, where, dtype)
    targets = target_indices(settings.target, model.classes)
    photos = None if settings.target_data is None else ImageFolder(settings.target_data)
    starts, examples, labels = extra_inputs(
        method, choice.recipe, whole, folder, photos, targets, model.classes
    )
    notes = [f"{len(targets)} targets"] * (len(targets) > 1) + ["from photos"] * bool(starts)
    stored = settings_so_far(out)
    fresh = fitted(choice, len(folder), len(targets), settings.accumulate, where)
    recipe = resumed(stored, choice) or fresh
    described = describe(model) | probed(model, where)
    if stored.get("surrogate", {}).get("fingerprint") == model.parameters_fingerprint:
        described["fingerprint"] = model.parameters_fingerprint  # the probe covers the buffers
    with seeded(seed, where):
        scale = _checked_scale(model, folder, where)
    scale = stored.get("logit_scale", 1.0) if stored else ranks.gather(scale)[0]
    model = model.scaled(scale)
    schedule = Schedule(choice.length, recipe.batch_size, settings, settings.progress)
    record: dict[str, Any] = {
        "method": method,
        "recipe_title": ", ".join([choice.title, *notes]),
        "asked": asked(choice),
        "recipe": recipe.record(),
        "length": asdict(choice.length),
        "seed": seed,
        "target": targets[0] if len(targets) == 1 else targets,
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
            source.batches(job.remaining(shuffled(len(part), recipe.batch_size, seed)))
            for part, source in zip(parts, sources, strict=True)
        ]
        for (used, pixels), *others in zip(*streams, strict=True):
            batch = [pixels / 255, *(more / 255 for _, more in others)]
            if labels:
                batch.append(upload(torch.tensor([labels[index] for index in used]), where))
            yield tuple(batch) if others else batch[0]

    with seeded(seed, where):
        generator = Generator(recipe, model.size, len(targets)).to(where)
        if starts:
            start_from_photos(generator, starts, targets, model, where)
        training = METHODS[method](generator, model, record["target"], recipe)
        with training_job(out, KIND, record, schedule, _NAMES) as job:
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
