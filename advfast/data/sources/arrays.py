"""Images in one tensor or array, which may be mapped from a file."""

import mmap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from advfast.data.image_source import Batches, Order
from advfast.data.sources.decoded import Decoded
from advfast.data.sources.samples import as_array, channels_last, checked, packed
from advfast.errors import InputError
from advfast.shapes import Shape


class Arrays(Decoded):
    """`columns` have a value for each image, and the one under `label_key` has the labels."""

    def __init__(
        self,
        name: str,
        images: Tensor | np.ndarray,
        columns: Mapping[str, Any] | None = None,
        label_key: str | None = None,
    ) -> None:
        if images.ndim not in (3, 4) or 0 in images.shape[1:]:
            raise InputError(
                f"the images in {name} must be (N, C, H, W), (N, H, W, C) or (N, H, W), not"
                f" {tuple(images.shape)}"
            )
        # A tensor that NumPy cannot view is converted a batch at a time.
        viewable = isinstance(images, Tensor) and images.is_cpu and images.dtype != torch.bfloat16
        self._images = as_array(images) if viewable else images
        self._others, self._key = columns or {}, label_key
        self._sound = np.zeros(len(images), bool)  # known to need no check or conversion
        super().__init__(name, len(images))

    def _take(self, rows: list[int]) -> np.ndarray:
        if isinstance(self._images, Tensor):
            taken = channels_last(as_array(self._images[rows]))
        else:
            every = channels_last(np.asarray(self._images))
            taken = packed([every[row] for row in rows])
        # What was read is left to the page cache, so that the process does not seem to grow.
        mapping = getattr(self._images, "base", None)
        if isinstance(mapping, mmap.mmap) and getattr(self._images, "mode", "") == "r":
            mapping.madvise(mmap.MADV_DONTNEED)
        if self._sound[rows].all():
            return taken
        images = checked(taken, self.name)
        self._sound[rows] = images is taken
        return images

    def batches(self, order: Order, shape: Shape, *, skip: bool = False) -> Batches:
        if shape != self._shape(self.rows[0]):
            yield from super().batches(order, shape)
            return
        for batch in order:
            indices = list(map(int, batch))
            taken = self._take([self.rows[index] for index in indices])
            yield indices, torch.from_numpy(taken).permute(0, 3, 1, 2)

    def _load(self, order: Iterable[Sequence[int]]) -> Iterator[Sequence[np.ndarray]]:
        return (list(self._take(list(rows))) if rows else [] for rows in order)

    def _image(self, row: int) -> np.ndarray:
        return self._take([row])[0]

    def _columns(self) -> Mapping[str, Any]:
        return self._others

    def _label_key(self, keys: Iterable[str]) -> str | None:
        return self._key
