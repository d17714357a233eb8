"""What a training takes beside its images: photos of the target, and labels."""

from collections.abc import Sequence
from typing import NamedTuple

from advfast.data.folder import ImageFolder
from advfast.errors import InputError
from advfast.settings.transfer import Recipe
from advfast.transfer.generator.photos import target_photos
from advfast.transfer.methods.registry import METHODS


class ExtraInputs(NamedTuple):
    starts: list[ImageFolder] | None = None  # for each target, photos to start its tile from
    examples: ImageFolder | None = None  # photos of the target, for the loss
    labels: list[int] | None = None


def extra_inputs(
    method: str,
    recipe: Recipe,
    whole: ImageFolder,
    used: ImageFolder,
    photos: ImageFolder | None,
    targets: Sequence[int | None],
    classes: int,
) -> ExtraInputs:
    """Refuses what the method cannot train on. `used` is the part of `whole` that it sees."""
    kind, target = METHODS[method], targets[0]
    if len(targets) > 1 and not kind.conditional:
        raise InputError(f"{method} takes one target: train a run for each, or use cbla")
    if not kind.needs_examples:
        if photos and recipe.predicts != "tile":
            raise InputError(f"{method} takes no images of the target class with this recipe")
        return ExtraInputs(target_photos(photos, targets, classes) if photos else None)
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
    labels = used.labels(classes) if kind.needs_labels else None
    if kind.needs_labels and labels is None:
        raise InputError(f"{method} needs labels: put {used.root} in class folders, or add a CSV")
    return ExtraInputs(None, examples, labels)
