"""A retrieval model as a user states it: two encoders, and what they take and give."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from advfast.errors import InputError

Encoder = Callable[[Any], Tensor]
_CHOICES = {"outputs": ("codes", "embeddings"), "text_input": ("vectors", "strings", "tokens")}


@dataclass(frozen=True)
class Encoders:
    """Two modules or functions from a batch to (N, width) real values.

    `outputs` are "codes", whose signs are ranked by Hamming distance, or "embeddings", which are
    ranked by cosine. With a `threshold`, such as 0.5 for sigmoid outputs, a bit is set above it.

    `image` takes (N, 3, size, size) images in [0, 1], normalised first if `mean` and `std` are
    given, or else image features. `text` takes "vectors", a list of "strings" or int64 "tokens":
    unless `text_input` says which, the first that it accepts. Modules and their methods are copied,
    and so left as they were.
    """

    image: Encoder
    text: Encoder
    size: int = 224
    mean: Sequence[float] = (0, 0, 0)
    std: Sequence[float] = (1, 1, 1)
    name: str = "own encoders"
    threshold: float | None = None
    outputs: str | None = None
    text_input: str | None = None

    def __post_init__(self) -> None:
        if not (callable(self.image) and callable(self.text)):
            raise InputError("each encoder must be a module or a function")
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in (None, *choices):
                raise InputError(f"{name} must be {' or '.join(choices)}, not {value!r}")
        if self.threshold is not None and not np.isfinite(self.threshold):
            raise InputError(f"threshold must be finite, not {self.threshold}")
        if self.threshold is not None and self.outputs == "embeddings":
            raise InputError("a threshold is for codes, not for embeddings")


def as_module(encoder: Encoder) -> nn.Module:
    return encoder if isinstance(encoder, nn.Module) else _Function(encoder)


class _Function(nn.Module):
    def __init__(self, function: Encoder) -> None:
        super().__init__()
        self.function = function
        # For a module's method, so that the module is frozen along with it.
        self.owner = getattr(function, "__self__", None)

    def forward(self, x: Any) -> Tensor:
        output: Any = self.function(x)
        return torch.tensor(output) if isinstance(output, np.ndarray) else output
