"""What goes wrong in reading NumPy's files."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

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
