"""What a training takes beside its images: photos of the target, and labels."""

from collections.abc import Sequence
from typing import NamedTuple

from advfast.data.sources import ImageSource
from advfast.errors import InputError
from advfast.transfer.generator.photos import target_photos
from advfast.transfer.methods.recipes import Choice


class ExtraInputs(NamedTuple):
    starts: list[ImageSource] | None = None  # for each target, photos to start its tile from
    examples: ImageSource | None = None  # photos of the target, for the loss
    labels: list[int] | None = None


def extra_inputs(
    choice: Choice,
    whole: ImageSource,
    used: ImageSource,
    photos: ImageSource | None,
    targets: Sequence[int | None],
    classes: int,
) -> ExtraInputs:
    """Refuses what the method cannot train on. `used` is the part of `whole` that it sees."""
    method, kind, target = choice.method, choice.kind, targets[0]
    if len(targets) > 1 and not kind.conditional:
        raise InputError(f"{method} takes one target: train a run for each, or use cbla")
    if not kind.needs_examples:
        if photos and choice.recipe.predicts != "tile":
            raise InputError(f"{method} takes no images of the target class with this recipe")
        return ExtraInputs(target_photos(photos, targets, classes) if photos else None)
    if target is None:
        raise InputError(f"{method} learns from images of a target class, so it needs a target")
    examples = photos or whole
    known = examples.labels(classes)
    if (known is None and photos is None) or (known and target not in known):
        raise InputError(
            f"{method} needs images of the target class, {target}, and {examples.name} has none"
            " with that label: give a folder of them with --target-data"
        )
    if known:
        examples = examples.select(i for i, label in enumerate(known) if label == target)
    labels = used.labels(classes) if kind.needs_labels else None
    if kind.needs_labels and labels is None:
        raise InputError(f"{method} needs labels: put {used.name} in class folders, or add a CSV")
    return ExtraInputs(None, examples, labels)
