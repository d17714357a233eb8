"""What `generate` and `evaluate` need of an attack, trained or not."""

import copy
import zlib
from abc import ABC, abstractmethod
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from advfast.errors import InputError
from advfast.ops.checks import check_images, in_unit_range
from advfast.ops.quantise import host_bytes, quantise
from advfast.settings.transfer import DEFAULT_EPS
from advfast.shapes import Shape, Size
from advfast.transfer.targets import ImageTargets


class Adversary(ABC):
    """Call it on images in [0, 1] to get adversarial ones."""

    name: str
    method: str
    recipe: str
    target: int | None  # None is untargeted, unless there are `image_targets`
    image_targets: ImageTargets | None = None
    size: Size
    channels = 3
    classes: int
    surrogate: dict[str, Any]  # its name, fingerprint and normalisation
    seed: int
    device: torch.device
    training_set = ""
    training_data: dict[str, Any] | None = None  # as its run records it
    length: tuple[float, str] | None = None  # such as (15, "epochs")
    uses_labels = False  # where it is untargeted
    saved: Any = None  # `SavedImages`, which are scored in the place of new ones

    @property
    def shape(self) -> Shape:
        return Shape.of(self.size, self.channels)

    @property
    def aim(self) -> int | ImageTargets | None:
        return self.image_targets or self.target

    @property
    def targeted(self) -> bool:
        return self.aim is not None

    @property
    def changes_nothing(self) -> bool:
        return False

    def for_each_image(self, targets: ImageTargets) -> Self:
        """The same attack, whose `labels` are then each image's target."""
        twin = copy.copy(self)
        twin.target, twin.image_targets = None, targets
        return twin

    def classes_of(self, labels: list[int] | None) -> list[int] | None:
        """What `pixels` takes for each image: its target, its label or nothing."""
        if self.image_targets:
            return self.image_targets.classes
        return labels if self.uses_labels and not self.targeted else None

    def check(self) -> None:  # noqa: B027
        """Refuse an aim that the attack cannot take."""

    def __call__(
        self,
        images: Tensor,
        eps: float = DEFAULT_EPS,
        labels: Tensor | ArrayLike | None = None,
        *,
        targets: Tensor | ArrayLike | None = None,
    ) -> Tensor:
        """Adversarial images as they would be saved: multiples of 1/255 within the budget.

        `targets` has one for each image. Only untargeted iterative attacks use `labels`.
        """
        check_images("images", images)
        images, attack, used = in_unit_range("images", images), self, None
        if images.shape[1] != self.channels:
            raise InputError(f"{self.name} takes {self.channels} channel(s), not {images.shape[1]}")
        if targets is not None:
            used = self._indices("targets", targets, len(images))
            attack = self.for_each_image(ImageTargets(used.tolist()))
        elif labels is not None and self.uses_labels:
            used = self._indices("labels", labels, len(images))
        return attack.pixels(images, eps, used).to(images.device) / 255

    def _indices(self, what: str, given: Tensor | ArrayLike, count: int) -> Tensor:
        array = np.asarray(given.tolist() if isinstance(given, Tensor) else given)
        if array.shape not in ((count,), (count, 1)) or array.dtype.kind not in "biuf":
            found = f"{array.dtype} {array.shape}"
            raise InputError(f"{what} must be a class index for each of {count} images: {found}")
        if not np.isin(array, range(self.classes)).all():
            raise InputError(f"{what} must be whole numbers from 0 to {self.classes - 1}")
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
