"""Start a generator's tiles from photos of their target classes."""

from collections.abc import Sequence

import torch

from advfast.data.loader import in_order
from advfast.data.sources import ImageSource
from advfast.errors import InputError
from advfast.models.ensemble import Surrogate
from advfast.ops import cosine_loss
from advfast.ops.quantise import as_floats
from advfast.transfer.generator.model import Generator
from advfast.transfer.generator.tiles import Tiles

_CANDIDATES = 32


def target_photos(
    photos: ImageSource, targets: Sequence[int | None], classes: int
) -> list[ImageSource]:
    """For each target, its class of a labelled folder, or all of a flat one."""
    if None in targets:
        raise InputError("an untargeted attack takes no images of a target class")
    if (known := photos.labels(classes)) is None:
        if len(targets) > 1:
            raise InputError(f"with several targets, {photos.name} needs a folder for each class")
        return [photos]
    if missing := [target for target in targets if target not in known]:
        raise InputError(f"{photos.name} has no images of the target class {missing[0]}")
    return [
        photos.select(index for index, label in enumerate(known) if label == target)
        for target in targets
    ]


@torch.no_grad()
def start_from_photos(
    generator: Generator,
    folders: Sequence[ImageSource],
    targets: Sequence[int | None],
    surrogate: Surrogate,
    device: torch.device,
) -> None:
    """Each tile takes the photo, among its first few, that points most nearly at its target."""
    assert isinstance(generator.patterns, Tiles)
    for slot, (folder, target) in enumerate(zip(folders, targets, strict=True)):
        assert target is not None
        order = in_order(min(len(folder), _CANDIDATES), _CANDIDATES)
        ((_, pixels),) = folder.batches(order, surrogate.shape)
        images = as_floats(pixels.to(device))
        best = cosine_loss(surrogate(images), target, reduction="none").argmin()
        generator.patterns.start_from(slot, images[best])
