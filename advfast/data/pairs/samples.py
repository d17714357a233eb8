"""Pairs from a user's Dataset, whose samples are tuples or dicts."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from advfast.data.images import fitted
from advfast.data.pairs.csv_file import COLUMNS
from advfast.data.sources.samples import IMAGE_KEYS, LABEL_KEYS, as_array, first_of, parse
from advfast.data.sources.spool import Spool
from advfast.data.table import plain_name
from advfast.errors import InputError
from advfast.ops.seeds import seeded
from advfast.shapes import Shape

_KEYS = {
    "image": (*IMAGE_KEYS, *map(plain_name, COLUMNS["image"])),
    "text": (*COLUMNS["text"], "sentences", "inputids", "tokens"),
    "labels": (*COLUMNS["labels"], *LABEL_KEYS),
    "split": COLUMNS["split"],
}


class SpooledImages:
    """read(row, size) for pictures that were decoded once, into a temporary file."""

    def __init__(self) -> None:
        self._spool, self._count = Spool(), 0

    def __len__(self) -> int:
        return self._count

    def append(self, image: Any) -> None:
        pixels = parse(image, f"image {self._count} of the data").pixels
        if pixels.dtype != np.uint8:
            pixels = np.rint(255 * pixels).astype(np.uint8)
        if not self._spool.put(self._count, pixels, limited=False):
            raise InputError(
                f"the images are copied to {tempfile.gettempdir()}, which is full after"
                f" {self._count:,}: set TMPDIR, or let the samples hold paths"
            )
        self._count += 1

    def __call__(self, row: int, size: int) -> np.ndarray:
        return fitted(self._spool[int(row)], Shape.of(size), "crop", f"image {row}")


def read_samples(dataset: Any) -> dict[str, Any]:
    """A column for each of image, text, labels and split that the samples have."""
    columns: dict[str, Any] = {}
    with seeded(0, torch.device("cpu")):
        for row, sample in enumerate(_samples(dataset)):
            fields = _fields(sample, row)
            if not columns:
                columns = {name: [] for name in fields}
                if isinstance(image := fields["image"], Image.Image) or np.ndim(image) > 1:
                    columns["image"] = SpooledImages()
            if fields.keys() != columns.keys():
                raise InputError(f"sample {row} has {', '.join(fields)}, unlike the first")
            for name, value in fields.items():
                columns[name].append(_plain(value, " " if name == "text" else "; "))
    if not columns:
        raise InputError("the data holds no samples")
    return columns


def _samples(dataset: Any) -> Iterator[Any]:
    if isinstance(dataset, DataLoader):  # whose order may change from one run to the next
        raise InputError("give the DataLoader's dataset, so that each pair keeps its row")
    indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if indexed and not isinstance(dataset, IterableDataset | Mapping):
        return (dataset[row] for row in range(len(dataset)))
    if not hasattr(dataset, "__iter__") or isinstance(dataset, Mapping):
        raise InputError(f"data must be a path, Pairs or a Dataset, not a {type(dataset).__name__}")
    return iter(dataset)


def _fields(sample: Any, row: int) -> dict[str, Any]:
    if hasattr(sample, "_asdict"):
        sample = sample._asdict()
    if isinstance(sample, tuple | list) and len(sample) in (2, 3):
        return dict(zip(_KEYS, sample, strict=False))
    if isinstance(sample, Mapping):
        keys = {name: first_of(map(str, sample), known) for name, known in _KEYS.items()}
        if keys["image"] and keys["text"]:
            return {name: sample[key] for name, key in keys.items() if key}
    raise InputError(
        f"sample {row} must be (image, text), (image, text, label), or a dict with those keys"
    )


def _plain(value: Any, joint: str) -> Any:
    """Several captions or class names become one string."""
    if isinstance(value, list | tuple) and value and all(isinstance(x, str) for x in value):
        return joint.join(value)
    if isinstance(value, Tensor | np.ndarray):
        return as_array(value).copy()  # the data set may fill one buffer again and again
    return os.fspath(value) if isinstance(value, os.PathLike) else value
