"""Adversarial images that exist already, from `generate` or from another tool."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from advfast.data.folder import ImageFolder
from advfast.data.sources import DataLike, ImageSource, open_images
from advfast.errors import InputError
from advfast.ops.quantise import as_floats
from advfast.shapes import Shape

_ROUND_OFF = 1e-6


def named(saved: Any) -> dict[str, DataLike] | None:
    """From a mapping or `NAME=PATH,NAME=PATH`. None for images that come without a name."""
    if isinstance(saved, Mapping):
        return {str(name): images for name, images in saved.items()}
    if not isinstance(saved, str) or "=" not in saved or os.path.exists(saved):
        return None
    entries = (entry.partition("=") for entry in re.split(r",(?=[^,/]*=)", saved))
    return {name.strip(): path.strip() for name, _, path in entries}


class SavedImages:
    """One for each image of `source`: by its name in a folder, and else by its place.

    With `some_unreadable`, one may be missing so long as it is not asked for.
    """

    def __init__(self, saved: DataLike, source: ImageSource, some_unreadable: bool) -> None:
        self.images, self.source = open_images(saved, fit="none"), source
        self._places: Sequence[int | None]
        if isinstance(self.images, ImageFolder):
            self._places = list(_matches(self.images, source))
        elif (count := len(self.images)) in (source.total, len(source)):
            self._places = source.rows if count == source.total else range(count)
        else:
            raise InputError(f"{source.name} has {len(source):,} images, but {count:,} are saved")
        if not some_unreadable:
            self._located(range(len(source)))

    def _located(self, indices: Sequence[int]) -> list[int]:
        places = []
        for index in indices:
            if (place := self._places[index]) is None:
                name, png = self.source.names[index], self.source.png_names()[index]
                raise InputError(f"{self.images.name} has no image for {name}, such as {png}")
            places.append(place)
        return places

    def reader(self, shape: Shape, eps: float) -> Callable[[Sequence[int], Tensor], Tensor]:
        """They are scored as they are, so any beyond the budget is refused."""

        def read(batch: Sequence[int], clean: Tensor) -> Tensor:
            ((_, pixels),) = self.images.batches([self._located(batch)], shape)
            images = as_floats(pixels.to(clean.device))
            if (change := float((images - clean).abs().max())) > eps + _ROUND_OFF:
                raise InputError(
                    f"images in {self.images.name} change by {255 * change:.3g}/255, beyond eps:"
                    " they need the order and the preprocessing of the clean ones"
                )
            return images

        return read


def _matches(saved: ImageFolder, source: ImageSource) -> Iterator[int | None]:
    places: dict[object, list[int]] = defaultdict(list)
    for place, name in enumerate(saved.names):
        path = Path(name)
        numbers = map(int, re.findall(r"\d+", path.stem)[:1])
        for key in {("/", name), ("/", str(path.with_suffix(""))), path.stem, *numbers}:
            places[key].append(place)
    for name, png, row in zip(source.names, source.png_names(), source.rows, strict=True):
        keys: list[object] = [("/", png), ("/", str(Path(name).with_suffix(""))), Path(name).stem]
        keys += [] if isinstance(source, ImageFolder) else [row]
        yield next((places[key][0] for key in keys if len(places.get(key, ())) == 1), None)
