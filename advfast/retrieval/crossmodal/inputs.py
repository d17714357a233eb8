"""The two modalities of a set of pairs, as batches of tensors."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from advfast.data.loader import in_order, load_batches
from advfast.data.pairs import Pairs
from advfast.ops.uploads import upload

MODALITIES = ("image", "text")
OTHER = {"image": "text", "text": "image"}

Rows = Sequence[int] | np.ndarray[Any, Any]


def vectors(pairs: Pairs, modality: str) -> np.ndarray | None:
    """The (N, D) inputs of a modality, or None for pixels."""
    return pairs.texts if modality == "text" else pairs.image_features


def chunks(rows: np.ndarray, batch_size: int) -> list[np.ndarray]:
    return [rows[part.start : part.stop] for part in in_order(len(rows), batch_size)]


def load(
    pairs: Pairs, modality: str, batches: Iterable[Rows], size: int, device: torch.device
) -> Iterator[Tensor]:
    """An fp32 batch for each list of rows: vectors, or images in [0, 1] at `size`."""
    if (array := vectors(pairs, modality)) is not None:
        return (upload(torch.from_numpy(array[rows]), device).float() for rows in batches)
    assert pairs.read_image
    return (
        upload(pixels, device) / 255 for pixels in load_batches(pairs.read_image, batches, size)
    )
