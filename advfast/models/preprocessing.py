"""What a classifier expects of its images, and how users write it."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch

from advfast.errors import InputError
from advfast.ops.checks import MAX_SIDE

Channels = tuple[float, ...]
Statistics = tuple[Channels, Channels]  # mean and std

DEFAULT_SIZE = 224
UNNORMALISED: Statistics = ((0, 0, 0), (1, 1, 1))
IMAGENET: Statistics = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_OPTION = re.compile(r"@\s*(size|mean|std)\s*=", re.IGNORECASE)


@dataclass(frozen=True)
class Preprocessing:
    """Images in [0, 1] are resized to `size`, and become (x - mean) / std."""

    size: int
    mean: Channels
    std: Channels

    def __str__(self) -> str:
        if (self.mean, self.std) == UNNORMALISED:
            return f"{self.size} px in [0, 1]"
        return f"{self.size} px, mean {_listing(self.mean)}, std {_listing(self.std)}"

    def suffix(self) -> str:
        """As it is written after a model's name."""
        return f"@size={self.size}@mean={_listing(self.mean)}@std={_listing(self.std)}"

    def replaced(
        self, size: int | None, mean: Sequence[float] | None, std: Sequence[float] | None
    ) -> "Preprocessing":
        """With the values that a user has stated."""
        size = self.size if size is None else size
        if not (isinstance(size, Integral) and 1 <= size <= MAX_SIDE):
            raise InputError(f"size must be one side of 1 to {MAX_SIDE} pixels, not {size!r}")
        mean, std = _channels(mean, self.mean), _channels(std, self.std)
        if min(std) <= 0:
            raise InputError(f"std must be above 0, not {_listing(std)}")
        return Preprocessing(int(size), mean, std)


def _listing(values: Channels) -> str:
    return ",".join(f"{value:.4g}" for value in (values if len(set(values)) > 1 else values[:1]))


def _channels(given: Any, default: Channels) -> Channels:
    try:
        values = torch.as_tensor(default if given is None else given, dtype=torch.float64)
        channels = tuple(values.flatten().expand(3).tolist())
    except (TypeError, ValueError, RuntimeError):
        channels = (math.nan,)
    if not all(map(math.isfinite, channels)):
        raise InputError(f"mean and std need one value, or one for each of 3 channels: {given!r}")
    return channels


def split_options(spec: str) -> tuple[str, dict[str, Any]]:
    """`NAME@size=32@mean=0.5@std=0.2,0.2,0.3` as the name and the keywords of `Classifier`."""
    name, *rest = _OPTION.split(spec)
    options: dict[str, Any] = {}
    for key, text in zip(map(str.lower, rest[::2]), rest[1::2], strict=True):
        try:
            options[key] = int(text) if key == "size" else list(map(float, text.split(",")))
        except ValueError:
            raise InputError(
                f"cannot read {key}={text}: write NAME@size=32@mean=0.5@std=0.2,0.2,0.3"
            ) from None
    return name.strip(), options


def split_names(specs: str) -> list[str]:
    """At the commas, but for those between the numbers of a mean or a std."""
    return [name for name in re.split(r",(?![-+\d.eE\s]+(?:[,@]|$))", specs) if name.strip()]
