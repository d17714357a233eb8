"""The two modalities of a set of pairs, as batches in the form that an encoder takes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from advfast.data.loader import default_batch_size, in_order, load_batches
from advfast.data.pairs import Pairs
from advfast.ops.uploads import upload
from advfast.shapes import Shape

MODALITIES = ("image", "text")
OTHER = {"image": "text", "text": "image"}

Rows = Sequence[int] | np.ndarray[Any, Any]
Batch = Any
"""Images in [0, 1], fp32 vectors, int64 token ids, or a NumPy array of strings."""


def vectors(pairs: Pairs, modality: str) -> np.ndarray | None:
    """The (N, D) inputs of a modality, or None for pixels."""
    return pairs.texts if modality == "text" else pairs.image_features


def chunks(rows: np.ndarray, batch_size: int) -> list[np.ndarray]:
    return [rows[part.start : part.stop] for part in in_order(len(rows), batch_size)]


def batch_size_for(pairs: Pairs, modality: str, device: torch.device, size: int = 224) -> int:
    if vectors(pairs, modality) is not None:
        return 256
    fitting = 2 * default_batch_size(device, Shape.of(size))
    return min(fitting, 256) if device.type == "cpu" else 64


def as_strings(texts: Iterable[str]) -> np.ndarray:
    return np.array(list(texts), object)


def text_inputs(pairs: Pairs) -> list[str]:
    """The forms in which these texts can be given."""
    if pairs.captions:
        return ["vectors", "strings"]
    sample = pairs.texts[:: -(-len(pairs) // 1000)]
    are_ids = not pairs.bag_of_words and sample.min() >= 0 and not (sample % 1).any()
    return ["vectors", "tokens"] if are_ids else ["vectors"]


@dataclass(eq=False)
class Inputs:
    pairs: Pairs
    size: int
    device: torch.device
    text_input: str = "vectors"

    def load(self, modality: str, batches: Iterable[Rows]) -> Iterator[Batch]:
        pairs, device = self.pairs, self.device
        form = self.text_input if modality == "text" else "vectors"
        if form == "strings" and (captions := pairs.captions):
            return (as_strings(captions[row] for row in rows) for rows in batches)
        if (array := vectors(pairs, modality)) is not None:
            dtype = torch.int64 if form == "tokens" else torch.float32
            return (upload(torch.from_numpy(array[rows]), device).to(dtype) for rows in batches)
        assert pairs.read_image
        pixels = load_batches(pairs.read_image, batches, self.size)
        return (upload(batch, device) / 255 for batch in pixels)

    def batches(self, modality: str, rows: np.ndarray) -> list[np.ndarray]:
        if modality == "text" and self.text_input != "vectors":
            return chunks(rows, 32 if self.device.type == "cpu" else 256)
        return chunks(rows, batch_size_for(self.pairs, modality, self.device, self.size))

    def labels(self, rows: Rows) -> Tensor:
        """Multi-hot, or the pairs' own ids where they have no labels."""
        return upload(torch.from_numpy(self.pairs.relevance[rows]), self.device)
