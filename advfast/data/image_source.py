"""What training, scoring and generation need of a set of images, wherever it is kept."""

import copy
import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from advfast.data.classes import IMAGENET_CLASSES, class_index
from advfast.errors import InputError
from advfast.shapes import Shape

Order = Iterable[Iterable[int]]
Batches = Iterator[tuple[list[int], Tensor]]
"""Each batch's indices, and its (N, C, H, W) pixels: uint8, or fp32 in [0, 1]."""
LabelsLike = str | Path | Tensor | ArrayLike

_SHAPE_SAMPLE = 8


class TrainingLoader(Protocol):
    @property
    def skipped(self) -> Mapping[int, str]:
        """Why each index that was replaced by another could not be read."""

    def batches(self, order: Order) -> Batches: ...


class ImageSource(ABC):
    """Images by index. `rows` are the places in the whole set of those that are in use."""

    name: str
    fit: str
    rows: Sequence[int]
    total: int  # images in the whole set
    suggests_shape: bool  # whether a model that states no size takes that of the images
    given_labels: Any = None  # as in `(images, labels)`

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def names(self) -> list[str]:
        return list(map(str, self.rows))

    def png_names(self) -> list[str]:
        """A distinct name for each image. They sort as the images do."""
        return [f"{row:0{len(str(self.total - 1))}}.png" for row in self.rows]

    def select(self, indices: Iterable[int]) -> Self:
        """The part with these images, in this order."""
        part = copy.copy(self)
        part.rows = [self.rows[index] for index in indices]
        if not part.rows:
            raise InputError(f"none of the images in {self.name} is selected")
        return part

    def whole(self) -> Self:
        everything = copy.copy(self)
        everything.rows = range(self.total)
        return everything

    def sample(self, max_images: int | None, seed: int = 0) -> Self:
        """The part with at most `max_images` images, chosen by a hash of seed and name."""
        if max_images is None or max_images >= len(self):
            return self
        if max_images < 1:
            raise InputError(f"max_images must be at least 1, not {max_images}")
        draws = [hashlib.sha256(os.fsencode(f"{seed}/{name}")).digest() for name in self.names]
        return self.select(sorted(sorted(range(len(self)), key=draws.__getitem__)[:max_images]))

    def own_shape(self) -> Shape | None:
        """The shape of the images before any fitting, if a few from all over the set share one."""
        step = -(-len(self) // _SHAPE_SAMPLE)
        shapes = {self._shape(row) for row in self.rows[::step]} - {None}
        return shapes.pop() if len(shapes) == 1 else None

    def suggested_shape(self) -> Shape | None:
        """For a model that does not state its own."""
        return self.own_shape() if self.suggests_shape else None

    def shape_for(self, wanted: Shape) -> Shape:
        """The shape at which to read the images for a model or an attack of the `wanted` one."""
        if self.fit != "none":
            return wanted
        if (own := self.own_shape()) is None:
            raise InputError(f"the images in {self.name} differ in size: fit by resize or crop")
        return own._replace(channels=wanted.channels)

    def labels(self, classes: int, table: LabelsLike | None = None) -> list[int] | None:
        """Each image's class for a model with `classes` outputs, or None if they have none.

        `table` is a label file, or a label for each image of the whole set.
        """
        table = self.given_labels if table is None else table
        if table is None or isinstance(table, str | Path):
            return self._classes(classes, table, None)
        return self._indices("labels", table, classes)

    def targets(
        self, classes: int, given: LabelsLike, table: LabelsLike | None = None
    ) -> list[int]:
        """Each image's target: from the column that `given` names, or one for each of the set."""
        if not isinstance(given, str):
            return self._indices("targets", given, classes)
        found = self._classes(classes, table if isinstance(table, str | Path) else None, given)
        if found is None:
            raise InputError(f"{self.name} has no column {given!r} to take targets from")
        return found

    def _classes(
        self, classes: int, table: str | Path | None, column: str | None
    ) -> list[int] | None:
        try:
            return self._column(classes, table, column)
        except InputError:
            if classes != IMAGENET_CLASSES + 1:
                raise
        # ImageNet's wnids and names, for a model with a background class before them.
        named = self._column(classes - 1, table, column)
        return named and [label + 1 for label in named]

    def _indices(self, what: str, values: Any, classes: int) -> list[int]:
        """The classes of `rows`, from `values` for the whole set."""
        if not hasattr(values, "__len__") or getattr(values, "ndim", 1) == 0:
            raise InputError(f"{what} need a class for each image, not one {type(values).__name__}")
        if len(values) != self.total:
            raise InputError(f"{self.name} has {self.total:,} images, but {len(values):,} {what}")
        values = values.cpu() if isinstance(values, Tensor) else values
        plain = values.tolist() if getattr(values, "ndim", 0) == 1 else values
        return class_indices(f"the {what} of {self.name}", (plain[r] for r in self.rows), classes)

    @abstractmethod
    def batches(self, order: Order, shape: Shape, *, skip: bool = False) -> Batches:
        """The images of each batch of indices, fitted to `shape`, on the CPU.

        With `skip`, an unreadable file is named in a warning and left out.
        """

    @abstractmethod
    def cached(self) -> Self:
        """The same images for several passes: each is decoded and fitted once."""

    @abstractmethod
    def for_training(self, shape: Shape, device: torch.device, decoder: str) -> TrainingLoader:
        """Cached batches on `device`."""

    @abstractmethod
    def fingerprint(self) -> str:
        """A hash of the images in use, or of an even sample of many. It leaves out `fit`."""

    @abstractmethod
    def image_digest(self, index: int) -> str: ...

    @abstractmethod
    def _shape(self, row: int) -> Shape | None:
        """None for an image that cannot be read."""

    @abstractmethod
    def _column(
        self, classes: int, table: str | Path | None, column: str | None
    ) -> list[int] | None:
        """The classes of `rows` in `column`, or else their labels."""


def plain_label(value: Any) -> int | float | str | None:
    """A number or a name, from that, an array of one, or a one-hot row. None for anything else."""
    if isinstance(value, Tensor | np.ndarray | np.generic):
        value = value.squeeze().tolist() if value.squeeze().ndim <= 1 else None
    if isinstance(value, list | tuple) and all(isinstance(x, int | float) for x in value):
        if len(value) == 1:
            return value[0]
        return value.index(1) if value.count(1) == 1 == len(value) - value.count(0) else None
    return value if isinstance(value, int | float | str) else None


def class_indices(what: str, values: Iterable[Any], classes: int) -> list[int]:
    index = cache(partial(class_index, classes=classes))
    found = []
    for value in map(plain_label, values):
        if value is None:
            raise InputError(f"{what} must each be one class index, or a one-hot row")
        try:
            found.append(index(int(value) if isinstance(value, bool) else value))
        except InputError as error:
            hint = ": if they count from 1, subtract 1 from each" if value == classes else ""
            raise InputError(f"{what}: {error}{hint}") from None
    return found
