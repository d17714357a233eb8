"""One opener for images: in a folder, a Dataset, a DataLoader, a tensor, an array or an .npz."""

import copy
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from advfast.data.folder import ImageFolder
from advfast.data.image_source import ImageSource, plain_label
from advfast.data.images import FITS
from advfast.data.sources.arrays import Arrays
from advfast.data.sources.datasets import Indexed, Stream, visits_each_once
from advfast.data.sources.numpy_files import NUMPY_FILE, from_mapping, open_numpy
from advfast.errors import InputError

__all__ = ["DataLike", "ImageSource", "open_images"]

DataLike = Any
"""What `open_images` takes."""


def open_images(
    data: DataLike,
    *,
    fit: str | None = None,
    max_images: int | None = None,
    seed: int = 0,
    enough: int | None = None,
) -> ImageSource:
    """The images in `data`, which are read only as they are needed.

    >>> source = open_images((images, labels))
    >>> for indices, pixels in source.batches(in_order(len(source), 64), model.shape):
    ...     model(as_floats(pixels))

    `fit` brings an image to a model's size: "crop", "resize" or "none". By default a folder's
    are cropped and others resized. `max_images` keeps a seeded subset, or a stream's first images.
    A stream also stops at `enough`, the most that the caller could use.
    """
    if fit not in (None, *FITS):
        raise InputError(f"fit must be one of {', '.join(FITS)}, not {fit!r}")
    source = copy.copy(_opened(data, max_images or enough))
    if fit is not None:
        source.fit, source.suggests_shape = fit, fit == "none"
    return source.sample(max_images, seed)


def _opened(data: Any, streamed: int | None) -> ImageSource:
    if isinstance(data, ImageSource):
        return data
    if isinstance(data, str | os.PathLike):
        path = os.fspath(data)
        if not os.path.isdir(path) and (named := NUMPY_FILE.fullmatch(path)):
            return open_numpy(Path(named["file"]), named["part"])
        if os.path.isfile(path):
            raise InputError(f"{path} is not a folder of images, an .npz or an .npy")
        return ImageFolder(path)
    if isinstance(data, Tensor | np.ndarray):
        return Arrays("a tensor" if isinstance(data, Tensor) else "an array", data)
    if _is_labelled(data):
        source = copy.copy(_opened(data[0], None))
        source.given_labels = data[1]
        return source
    if isinstance(data, Mapping):
        return from_mapping(data)
    workers = 0
    if isinstance(data, DataLoader) and visits_each_once(data):
        data, workers = data.dataset, data.num_workers
    if type(data) is TensorDataset:
        images, *rest = data.tensors
        columns = {str(place): column for place, column in enumerate(rest, 1)}
        return Arrays("TensorDataset", images, columns, "1" if rest else None)
    indexed = hasattr(data, "__getitem__") and hasattr(data, "__len__")
    if indexed and not isinstance(data, IterableDataset):
        return Indexed(_name(data), data, workers)
    if isinstance(data, Iterable):
        return Stream(_name(data), data, streamed)
    raise InputError(
        "data must be a folder, an .npz, a Dataset, a DataLoader, a tensor, an array or"
        f" (images, labels), not a {type(data).__name__}"
    )


def _is_labelled(data: Any) -> bool:
    """Whether it is `(images, labels)`, and not two samples."""
    if not isinstance(data, tuple | list) or len(data) != 2 or getattr(data[0], "ndim", 3) < 3:
        return False
    labels = data[1]
    if isinstance(labels, list | tuple | range):
        return not labels or plain_label(labels[0]) is not None
    return labels is None or getattr(labels, "ndim", 0) in (1, 2)


def _name(data: Any) -> str:
    while isinstance(data, DataLoader | Subset):
        data = data.dataset
    return "a list" if isinstance(data, list | tuple) else type(data).__name__
