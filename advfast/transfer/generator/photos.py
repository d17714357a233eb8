"""Start a generator's tiles from photos of their target classes."""

import math
import warnings
from collections.abc import Sequence
from contextlib import suppress

import torch

from advfast.data.image_source import Batches
from advfast.data.loader import in_order
from advfast.data.sources import ImageSource
from advfast.errors import InputError
from advfast.models.ensemble import Surrogate
from advfast.ops.quantise import as_floats
from advfast.transfer.generator.tiles import Tiles

_CANDIDATES, _MOST_SEARCHED = 32, 1024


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


def start_from_photos(
    tiles: Tiles,
    folders: Sequence[ImageSource],
    targets: Sequence[int],
    surrogate: Surrogate,
    device: torch.device,
) -> None:
    """Each tile takes the photo, among its folder's first few, that is most like its target."""
    for slot, (folder, target) in enumerate(zip(folders, targets, strict=True)):
        order = in_order(min(len(folder), _CANDIDATES), _CANDIDATES)
        _take_likest(
            tiles, {slot: target}, folder.batches(order, surrogate.shape), surrogate, device
        )


def start_from_training(
    tiles: Tiles,
    data: ImageSource,
    targets: Sequence[int],
    surrogate: Surrogate,
    device: torch.device,
    samples: float,
) -> None:
    """The same among the training images, of which no more than the training's `samples` are read.

    Labels only say where to look first, since they may be of other classes than the surrogate's.
    """
    labelled: dict[int, list[int]] = {target: [] for target in targets}
    with suppress(InputError):
        for place, label in enumerate(data.labels(surrogate.classes) or ()):
            labelled.get(label, []).append(place)
    each = min(_CANDIDATES, max(_MOST_SEARCHED // len(targets), 1))
    count = int(min(max(samples, _CANDIDATES), _MOST_SEARCHED, len(data)))
    first = [place for places in labelled.values() for place in places[:each]]
    rest = [index * len(data) // count for index in range(count)]
    order = [
        [part[index] for index in batch]
        for part in (first, rest)
        for batch in in_order(len(part), _CANDIDATES)
    ]
    with warnings.catch_warnings(action="ignore"):  # the training names unreadable images
        batches = data.batches(order, surrogate.shape, skip=True)
        _take_likest(tiles, dict(enumerate(targets)), batches, surrogate, device)


@torch.no_grad()
def _take_likest(
    tiles: Tiles,
    targets: dict[int, int],
    batches: Batches,
    surrogate: Surrogate,
    device: torch.device,
) -> None:
    """`targets` are by slot. It stops once the surrogate has recognised each of them."""
    best, missing = dict.fromkeys(targets, -math.inf), set(targets.values())
    for _, pixels in batches:
        images = as_floats(pixels.to(device))
        logits = surrogate(images).float()
        log_p, places = (x.tolist() for x in logits.log_softmax(1).max(0))
        for slot, target in targets.items():
            if log_p[target] > best[slot]:
                best[slot] = log_p[target]
                tiles.start_from(slot, images[places[target]])
        if not (missing := missing.difference(logits.argmax(1).tolist())):
            return
