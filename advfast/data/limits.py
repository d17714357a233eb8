"""Limits of size, checked before a file or an array is read."""

import math
from pathlib import Path

from advfast.errors import InputError

MAX_ELEMENTS = 2_000_000_000
MAX_TEXT_BYTES = 1 << 30


def check_size(name: str, shape: tuple[int, ...], most: int = MAX_ELEMENTS) -> None:
    if math.prod(shape) > most:
        raise InputError(f"{name} has shape {shape}, over the limit of {most:,} elements")


def check_text_file(path: Path, advice: str = "") -> None:
    if not path.exists() or path.is_dir():
        raise InputError(f"there is no file {path}")
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise InputError(f"{path} is over the {MAX_TEXT_BYTES:,} bytes allowed for text{advice}")


def refuse_pickle(path: Path) -> None:
    if path.suffix.lower() in (".pkl", ".pickle", ".pt", ".pth"):
        raise InputError(f"{path} is a pickle, which could run code: save it as .npy or .npz")
