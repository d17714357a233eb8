"""The sizes and shapes of images."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any, NamedTuple

from advfast.errors import InputError

# Keeps an offset within one image in 32 bits, which the GPU kernels rely on.
MAX_SIDE = 16_384
MAX_CHANNELS = 4096

Size = int | tuple[int, int]
"""The side of a square, or (height, width)."""


class Shape(NamedTuple):
    channels: int
    height: int
    width: int

    @classmethod
    def of(cls, size: "Size | Shape", channels: int = 3) -> "Shape":
        return size if isinstance(size, Shape) else cls(channels, *sides(size))

    @property
    def size(self) -> Size:
        """One number for a square, as runs and results store it."""
        return self.height if self.height == self.width else (self.height, self.width)

    def __str__(self) -> str:
        colours = "RGB" if self.channels == 3 else f"{self.channels}-channel"
        return f"{size_text(self.size)} px {colours}"


def sides(size: Size) -> tuple[int, int]:
    return (size[0], size[1]) if isinstance(size, (tuple, list)) else (size, size)


def size_text(size: Size) -> str:
    return f"{size[0]}x{size[1]}" if isinstance(size, tuple) else str(size)


def parse_size(size: Any) -> Size:
    """From 32, (24, 32) or "24x32"."""
    if isinstance(size, str):
        parts = size.lower().replace("×", "x").split("x")
        given = [int(part) if part.strip().isdecimal() else part for part in parts]
    else:
        given = list(size) if isinstance(size, Iterable) else [size]
    if len(given) not in (1, 2) or not all(
        isinstance(side, Integral) and 1 <= int(side) <= MAX_SIDE for side in given
    ):
        raise InputError(
            f"size must be one side, or height and width, of 1 to {MAX_SIDE} pixels, not {size!r}"
        )
    return Shape(1, int(given[0]), int(given[-1])).size
