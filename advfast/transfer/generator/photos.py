"""Start a generator's tiles from photos of their target classes."""

from collections.abc import Sequence

import torch

from advfast.data.folder import ImageFolder
from advfast.data.loader import in_order, load_batches
from advfast.errors import InputError
from advfast.models.ensemble import Surrogate
from advfast.ops import cosine_loss
from advfast.transfer.generator.model import Generator
from advfast.transfer.generator.tiles import Tiles

_CANDIDATES = 32


def target_photos(
    photos: ImageFolder, targets: Sequence[int | None], classes: int
) -> list[ImageFolder]:
    """For each target, its class of a labelled folder, or all of a flat one."""
    if None in targets:
        raise InputError("an untargeted attack takes no images of a target class")
    if (known := photos.labels(classes)) is None:
        if len(targets) > 1:
            raise InputError(f"with several targets, {photos.root} needs a folder for each class")
        return [photos]
    if missing := [target for target in targets if target not in known]:
        raise InputError(f"{photos.root} has no images of the target class {missing[0]}")
    return [
        photos.select(index for index, label in enumerate(known) if label == target)
        for target in targets
    ]


@torch.no_grad()
def start_from_photos(
    generator: Generator,
    folders: Sequence[ImageFolder],
    targets: Sequence[int | None],
    surrogate: Surrogate,
    device: torch.device,
) -> None:
    """Each tile takes the photo, among its first few, that points most nearly at its target."""
    assert isinstance(generator.patterns, Tiles)
    for slot, (folder, target) in enumerate(zip(folders, targets, strict=True)):
        assert target is not None
        order = in_order(min(len(folder), _CANDIDATES), _CANDIDATES)
        (pixels,) = load_batches(folder.read, order, surrogate.size)
        images = pixels.to(device) / 255
        best = cosine_loss(surrogate(images), target, reduction="none").argmin()
        generator.patterns.start_from(slot, images[best])
