"""Read NumPy's files, with errors that name them."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from advfast.errors import InputError


@contextmanager
def numpy_errors(where: object) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{where} is damaged, or holds Python objects and not plain numbers or strings: {error}"
        ) from None


def read_npy(path: Path) -> np.ndarray:
    """The array, memory-mapped."""
    with numpy_errors(path):
        return np.lib.format.open_memmap(path, "r")
