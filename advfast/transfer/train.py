"""Train a generator against a surrogate."""

import warnings
import zlib
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from advfast.data import held_back
from advfast.data.folder import ImageFolder
from advfast.data.loader import shuffled
from advfast.data.sources import ImageSource, open_images
from advfast.data.training import pick_decoder
from advfast.errors import InputError
from advfast.models.ensemble import Surrogate, load_surrogate, members_of
from advfast.ops.quantise import as_floats
from advfast.ops.seeds import seeded
from advfast.ops.uploads import upload
from advfast.settings.base import keywords
from advfast.settings.transfer import TrainSettings
from advfast.training import ranks
from advfast.training.hardware import pick_device, pick_dtype
from advfast.training.job import Job, Schedule, training_job
from advfast.training.progress import announce
from advfast.training.run import check_unused, settings_so_far
from advfast.transfer.attacks.trained import KIND, Attack
from advfast.transfer.generator.model import Generator
from advfast.transfer.generator.photos import start_from_photos, start_from_training
from advfast.transfer.generator.tiles import Tiles
from advfast.transfer.method import GeneratorMethod
from advfast.transfer.methods.fitting import (
    asked,
    begun_with,
    fitted,
    for_shape,
    planned_samples,
    resumed,
)
from advfast.transfer.methods.inputs import extra_inputs
from advfast.transfer.methods.own import install
from advfast.transfer.methods.recipes import Choice, choose_recipe
from advfast.transfer.surrogates import check_gradient, describe, logit_scale, probed
from advfast.transfer.targets import target_indices
from advfast.transfer.white_box import white_box_rate

# Settings that only name something. A run may resume with others.
_NAMES = ("recipe_title", "asked", "surrogate.name", "data.folder", "target_data.folder", "decoder")
_CHECKED_IMAGES = 8
_LARGE_BATCH = 128  # bounds the images that a number of steps can use


@keywords(TrainSettings)
def train(method: str | type[GeneratorMethod], **options: Any) -> Attack:
    """Train cbla, gap, cda, ttp, m3d or pattern on the images in `data`, and save the run in `out`.

    cbla and pattern take a list of targets too. ttp and m3d take photos of the target from
    `target_data`, or else from `data`, and m3d alone needs labels. A setting such as `loss="ce"`
    replaces the recipe's. `method` may be your own class, `loss` a function of (logits, targets),
    and `generator` a module. An unfinished run in `out` is resumed: see docs/scaling.md.
    The result's `white_box` is its rate on images that were held back.
    """
    settings = TrainSettings.of(options)
    check_unused(settings.out)
    choice = choose_recipe(method, begun_with(settings_so_far(settings.out)) | options)
    return train_chosen(choice, settings)


@torch.inference_mode(False)
def train_chosen(choice: Choice, settings: TrainSettings) -> Attack:
    out, seed = settings.out, settings.seed
    where = pick_device(settings.device)
    decoder = pick_decoder(where, settings.decoder)
    enough = settings.steps and settings.steps * choice.changes.get("batch_size", _LARGE_BATCH)
    data = open_images(
        settings.data, fit=settings.fit, max_images=settings.max_images, seed=seed, enough=enough
    )
    if isinstance(data, ImageFolder):
        data.check_one_split()

    with seeded(seed, where):
        dtype = pick_dtype(where, settings.precision, scaled=True)
        model = load_surrogate(settings.surrogate, where, dtype, data.suggested_shape())
    if (found := data.shape_for(shape := model.shape)) != shape:
        raise InputError(f"{model.name} takes {shape} images, not {found}: fit by resize or crop")
    targets = target_indices(settings.target, model.classes)
    photos = settings.target_data
    photos = None if photos is None else open_images(photos, fit=settings.fit)
    starts, examples, labels = extra_inputs(
        choice, data.whole(), data, photos, targets, model.classes
    )
    stored = settings_so_far(out)
    held = held_back.held_count(len(data))
    held = stored["data"].get("held_back", 0) if stored.get("data") else held
    kept, checked = held_back.split(len(data), min(held, len(data) - 1))
    fresh = fitted(for_shape(choice, shape), len(kept), len(targets), settings.accumulate, where)
    recipe = resumed(stored, choice) or fresh
    aims = [target for target in targets if target is not None]
    searches = recipe.photo_start and bool(aims) and not starts
    notes = [f"{len(targets)} targets"] * (len(targets) > 1)
    notes += ["from photos"] * bool(starts) + ["from a training photo"] * searches
    described = describe(model) | probed(model, where)
    if stored.get("surrogate", {}).get("fingerprint") == model.parameters_fingerprint:
        described["fingerprint"] = model.parameters_fingerprint  # the probe covers the buffers
    with seeded(seed, where):
        scale = _checked_scale(model, data, where)
    scale = stored.get("logit_scale", 1.0) if stored else ranks.gather(scale)[0]
    model = model.scaled(scale)
    schedule = Schedule(choice.length, recipe.batch_size, settings, settings.progress)
    record: dict[str, Any] = {
        "method": choice.method,
        "recipe_title": ", ".join([choice.title, *notes]),
        "asked": asked(choice),
        "recipe": recipe.record(),
        "length": asdict(choice.length),
        "seed": seed,
        "target": targets[0] if len(targets) == 1 else targets,
        "classes": model.classes,
        "size": model.size,
        "surrogate": described,
        "data": _data_record(data, labels) | ({"held_back": held} if held else {}),
        "target_data": examples and _data_record(examples),
        "start_photos": [each.fingerprint() for each in starts] if starts else None,
        "dtype": str(model.dtype).removeprefix("torch."),
        "decoder": decoder,
    }
    # Only where they are needed, so that runs that were stored without them still resume.
    record |= {} if scale == 1 else {"logit_scale": scale}
    record |= {} if shape.channels == 3 else {"channels": shape.channels}
    parts = [data.select(kept), *([examples] if examples else [])]
    sources = [part.for_training(shape, where, decoder) for part in parts]

    def skipped() -> dict[str, str]:
        return {
            f"{'data' if part.name == data.name else 'target'}/{part.select([at]).names[0]}": line
            for part, source in zip(parts, sources, strict=True)
            for at, line in source.skipped.items()
        }

    def batches(job: Job) -> Iterator[Tensor | tuple[Tensor, ...]]:
        streams = [
            source.batches(job.remaining(shuffled(len(part), recipe.batch_size, seed)))
            for part, source in zip(parts, sources, strict=True)
        ]
        for (used, pixels), *others in zip(*streams, strict=True):
            batch = [as_floats(pixels), *(as_floats(more) for _, more in others)]
            if labels:
                batch.append(upload(torch.tensor([labels[kept[index]] for index in used]), where))
            yield tuple(batch) if others else batch[0]

    with seeded(seed, where):
        generator = Generator(recipe, shape, len(targets))
        if choice.code:
            record["code"] = install(choice.code, generator, model.classes, where)
        generator.to(where)
        if isinstance(tiles := generator.patterns, Tiles) and starts:
            start_from_photos(tiles, starts, aims, model, where)
        elif isinstance(tiles, Tiles) and searches and not stored:
            samples = planned_samples(choice.length, len(kept), len(targets), where)
            start_from_training(tiles, parts[-1], aims, model, where, samples)
        training = choice.kind(generator, model, record["target"], recipe)
        training.own_loss = choice.code.get("loss")
        with training_job(out, KIND, record, schedule, _NAMES) as job:
            job.train(
                training,
                batches(job),
                samples=len(kept),
                result=generator,
                changing=[training.trained],
                skipped=skipped,
            )
    attack, tried = Attack(out, where, generator=generator.network), data.select(checked or kept)
    attack.white_box = white_box_rate(attack.generator, model, targets, tried, recipe.eps, held > 0)
    announce(str(attack.white_box), settings.progress or attack.white_box.too_low)
    return attack


def _checked_scale(model: Surrogate, data: ImageSource, device: torch.device) -> float:
    """Check the surrogate on a few images, since a step cannot, and give its `logit_scale`."""
    places = range(0, len(data), max(len(data) // _CHECKED_IMAGES, 1))[:_CHECKED_IMAGES]
    with warnings.catch_warnings(action="ignore"):  # the training names unreadable images
        readable = list(data.batches([places], model.shape, skip=True))
    if not readable:
        return 1.0
    images = as_floats(readable[0][1].to(device))
    for member in members_of(model):
        check_gradient(member, images)
    return logit_scale(model, images)


def _data_record(data: ImageSource, labels: list[int] | None = None) -> dict[str, Any]:
    return {
        "folder": data.name,
        "images": len(data),
        "fingerprint": data.fingerprint(),
        "labels_fingerprint": labels and zlib.crc32(repr(labels).encode()),
    } | ({} if data.fit == "crop" else {"fit": data.fit})
