"""What the sources other than folders share: fitting, caching and hashing their pixels."""

import copy
import hashlib
import math
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import tee
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from advfast.data.image_source import Batches, ImageSource, Order, class_indices
from advfast.data.images import fitted
from advfast.data.labels import labels_from_file
from advfast.data.sources.samples import LABEL_KEYS, first_of, packed
from advfast.data.sources.spool import Spool
from advfast.data.table import plain_name
from advfast.errors import InputError
from advfast.ops.uploads import upload
from advfast.shapes import MAX_CHANNELS, Shape
from advfast.storage import SAMPLED_BYTES

PIECE = 32  # images in memory at once, in a pass over the set


class Decoded(ImageSource):
    """It reads in the caller's thread, since a user's Dataset need not be safe in another."""

    fit, suggests_shape = "resize", True
    most_hashed: float = math.inf  # images
    _caches: dict[tuple[Shape, str], Spool] | None = None

    def __init__(self, name: str, count: int) -> None:
        if not count:
            raise InputError(f"{name} holds no images")
        self.name, self.total, self.rows = name, count, range(count)
        # Data that is normalised or misshapen is refused at once.
        shape = self.own_shape()
        if shape and shape.channels > MAX_CHANNELS:
            raise InputError(f"images may have {MAX_CHANNELS:,} channels, not {shape.channels:,}")

    @abstractmethod
    def _load(self, order: Iterable[Sequence[int]]) -> Iterator[Sequence[np.ndarray]]:
        """The (H, W, C) images of each batch of rows, as they are."""

    @abstractmethod
    def _image(self, row: int) -> np.ndarray: ...

    @abstractmethod
    def _columns(self) -> Mapping[str, Any]:
        """Whatever else the samples hold, by key and then by row."""

    def _holds(self, row: int) -> bool:
        """Whether the image is at hand, so that a cache would gain nothing."""
        return True

    def _label_key(self, keys: Iterable[str]) -> str | None:
        return first_of(keys, LABEL_KEYS)

    def batches(self, order: Order, shape: Shape, *, skip: bool = False) -> Batches:
        cache = None if self._caches is None else self._caches[shape, self.fit]

        def plan(batch: Iterable[int]) -> tuple[list[int], list[int]]:
            indices = list(map(int, batch))
            rows = dict.fromkeys(self.rows[index] for index in indices)
            return indices, [row for row in rows if cache is None or row not in cache]

        plans, ahead = tee(map(plan, order))
        loaded = self._load(rows for _, rows in ahead)
        for (indices, rows), originals in zip(plans, loaded, strict=True):
            new = {}
            for row, original in zip(rows, originals, strict=True):
                new[row] = fitted(original, shape, self.fit, f"image {row} of {self.name}")
                if cache is not None and not (new[row] is original and self._holds(row)):
                    cache.put(row, new[row])
            wanted = (self.rows[index] for index in indices)
            images = [
                cache.compact(r) if cache is not None and r in cache else new[r] for r in wanted
            ]
            if len({image.dtype for image in images}) > 1:
                images = [x / np.float32(255) if x.dtype == np.uint8 else x for x in images]
            yield indices, torch.from_numpy(packed(images)).permute(0, 3, 1, 2)

    def cached(self) -> Self:
        twin = copy.copy(self)
        twin._caches = defaultdict(Spool) if self._caches is None else self._caches
        return twin

    def for_training(self, shape: Shape, device: torch.device, decoder: str) -> "_Training":
        return _Training(self.cached(), shape, device)

    def fingerprint(self) -> str:
        size = len(self) * self._image(self.rows[0]).nbytes
        rows = self.rows[:: math.ceil(max(len(self) / self.most_hashed, size / SAMPLED_BYTES))]
        digest = hashlib.sha256(str(len(self)).encode())
        for images in self._load(pieces(rows)):
            for image in images:
                digest.update(_content(image))
        return digest.hexdigest()[:16]

    def image_digest(self, index: int) -> str:
        return hashlib.sha256(_content(self._image(self.rows[index]))).hexdigest()[:16]

    def _shape(self, row: int) -> Shape:
        height, width, channels = self._image(row).shape
        return Shape(channels, height, width)

    def _column(
        self, classes: int, table: str | Path | None, column: str | None
    ) -> list[int] | None:
        if table is not None:  # it names each image by its place
            return labels_from_file(Path(table), Path(), self.names, classes, column)
        columns = self._columns()
        key = first_of(columns, [plain_name(column)]) if column else self._label_key(columns)
        if key is None:
            return None
        values = (columns[key][row] for row in self.rows)
        return class_indices(f"the {column or 'labels'} of {self.name}", values, classes)


@dataclass(frozen=True)
class _Training:
    source: Decoded
    shape: Shape
    device: torch.device
    skipped: dict[int, str] = field(default_factory=dict)

    def batches(self, order: Order) -> Batches:
        for indices, pixels in self.source.batches(order, self.shape):
            yield indices, upload(pixels, self.device)


def pieces(rows: Sequence[int]) -> Iterator[Sequence[int]]:
    return (rows[start : start + PIECE] for start in range(0, len(rows), PIECE))


def _content(image: np.ndarray) -> bytes:
    return str(image.shape).encode() + image.transpose(2, 0, 1).tobytes()
