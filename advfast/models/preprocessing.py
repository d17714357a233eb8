"""What a classifier expects of its images, and how users write it."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch

from advfast.errors import InputError
from advfast.shapes import MAX_CHANNELS, Size, parse_size, size_text

Channels = tuple[float, ...]
Statistic = float | Sequence[float]  # a mean or a std, as users state it
Statistics = tuple[Channels, Channels]  # mean and std

DEFAULT_SIZE = 224
UNNORMALISED: Statistics = ((0, 0, 0), (1, 1, 1))
IMAGENET: Statistics = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_OPTION = re.compile(r"@\s*(size|mean|std|channels)\s*=", re.IGNORECASE)


def unnormalised(channels: int) -> Statistics:
    return (0,) * channels, (1,) * channels


@dataclass(frozen=True)
class Preprocessing:
    """Images in [0, 1] are resized to `size`, and become (x - mean) / std."""

    size: Size
    mean: Channels
    std: Channels

    def __str__(self) -> str:
        count = len(self.mean)
        pixels = f"{size_text(self.size)} px" + {1: " grey", 3: ""}.get(
            count, f" of {count} channels"
        )
        if (self.mean, self.std) == unnormalised(count):
            return f"{pixels} in [0, 1]"
        return f"{pixels}, mean {_listing(self.mean)}, std {_listing(self.std)}"

    def suffix(self) -> str:
        """As it is written after a model's name."""
        return f"@size={size_text(self.size)}@mean={_listing(self.mean)}@std={_listing(self.std)}"

    def replaced(self, mean: Statistic | None, std: Statistic | None) -> "Preprocessing":
        """With the values that a user has stated."""
        means, stds = _channels(mean, self.mean), _channels(std, self.std)
        if min(stds) <= 0:
            raise InputError(f"std must be above 0, not {_listing(stds)}")
        return Preprocessing(self.size, means, stds)


def _listing(values: Channels) -> str:
    return ",".join(f"{value:.4g}" for value in (values if len(set(values)) > 1 else values[:1]))


def _values(given: Any) -> list[float]:
    try:
        return torch.as_tensor(given, dtype=torch.float64).flatten().tolist()
    except (TypeError, ValueError, RuntimeError):
        return [math.nan]


def _channels(given: Any, default: Channels) -> Channels:
    values, count = _values(default if given is None else given), len(default)
    if len(values) not in (1, count) or not all(map(math.isfinite, values)):
        raise InputError(
            f"mean and std need one value, or one for each of {count} channels: {given!r}"
        )
    return tuple(values * (count // len(values)))


def stated_channels(channels: Any, *statistics: Statistic | None) -> int | None:
    """As given, or else as many as a mean or a std has values, if that is several."""
    if channels is None:
        counts = (len(_values(values)) for values in statistics if values is not None)
        return next((count for count in counts if count > 1), None)
    if not (isinstance(channels, Integral) and 1 <= int(channels) <= MAX_CHANNELS):
        raise InputError(f"channels must be 1 to {MAX_CHANNELS:,}, not {channels!r}")
    return int(channels)


def split_options(spec: str) -> tuple[str, dict[str, Any]]:
    """`NAME@size=24x32@mean=0.5@std=0.2,0.2,0.3` as the name and the keywords of `Classifier`."""
    name, *rest = _OPTION.split(spec)
    options: dict[str, Any] = {}
    for key, text in zip(map(str.lower, rest[::2]), rest[1::2], strict=True):
        try:
            if key in ("mean", "std"):
                options[key] = list(map(float, text.split(",")))
            else:
                options[key] = parse_size(text) if key == "size" else int(text)
        except ValueError:
            raise InputError(
                f"cannot read {key}={text}: write NAME@size=24x32@mean=0.5@std=0.2,0.2,0.3"
            ) from None
    return name.strip(), options


def split_names(specs: str) -> list[str]:
    """At the commas, but for those between the numbers of a mean or a std."""
    return [name for name in re.split(r",(?![-+\d.eE\s]+(?:[,@]|$))", specs) if name.strip()]
