"""What `generate` and `evaluate` need of an attack, trained or not."""

import zlib
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from advfast.errors import InputError
from advfast.ops.checks import check_images, in_unit_range
from advfast.ops.quantise import host_bytes, quantise
from advfast.settings.transfer import DEFAULT_EPS
from advfast.shapes import Size


class Adversary(ABC):
    """Call it on images in [0, 1] to get adversarial ones."""

    name: str
    method: str
    recipe: str
    target: int | None  # None is untargeted
    size: Size
    classes: int
    surrogate: dict[str, Any]  # its name, fingerprint and normalisation
    seed: int
    device: torch.device
    training_set = ""
    training_data: dict[str, Any] | None = None  # as its run records it
    length: tuple[float, str] | None = None  # such as (15, "epochs")
    uses_labels = False

    def __call__(
        self, images: Tensor, eps: float = DEFAULT_EPS, labels: Tensor | ArrayLike | None = None
    ) -> Tensor:
        """Adversarial images as they would be saved: multiples of 1/255 within the budget.

        Only untargeted iterative attacks use `labels`.
        """
        check_images("images", images)
        images = in_unit_range("images", images)
        used = None if labels is None or not self.uses_labels else self._labels(labels, len(images))
        return self.pixels(images, eps, used).to(images.device) / 255

    def _labels(self, labels: Tensor | ArrayLike, count: int) -> Tensor:
        array = np.asarray(labels.tolist() if isinstance(labels, Tensor) else labels)
        if array.shape not in ((count,), (count, 1)) or array.dtype.kind not in "biuf":
            given = f"{array.dtype} {array.shape}"
            raise InputError(f"labels must be a class index for each of {count} images: {given}")
        if not np.isin(array, range(self.classes)).all():
            raise InputError(f"labels must be whole numbers from 0 to {self.classes - 1}")
        return torch.from_numpy(array.astype(np.int64).reshape(count))

    @torch.inference_mode(False)
    @torch.no_grad()
    def pixels(self, images: Tensor, eps: float, labels: Tensor | None = None) -> Tensor:
        """The same as uint8, on the attack's device."""
        clean = images.to(self.device, torch.float32, memory_format=torch.channels_last)
        return quantise(self.perturb(clean, eps, labels), clean, eps)

    @abstractmethod
    def perturb(self, clean: Tensor, eps: float, labels: Tensor | None) -> Tensor: ...


def draws_for(images: Tensor, seed: int) -> list[torch.Generator]:
    """Random numbers for each image, which follow from its pixels.

    So batches and ranks change no result. Nor does the device, since they are the host's.
    """
    pixels = host_bytes(images).contiguous().numpy()
    return [torch.Generator().manual_seed(zlib.crc32(image.data, seed)) for image in pixels]
