"""JSON that carries a format version."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from advfast.errors import InputError

T = TypeVar("T")


class NewerFormat(InputError):
    """The file may be sound, so it must be left as it is."""


def read_versioned(
    path: Path,
    known: int,
    parse: Callable[[dict[str, Any]], T],
    *,
    key: str = "format_version",
    read: Callable[[Path], bytes] = Path.read_bytes,
) -> T:
    """parse(the JSON that `read` finds). A damaged file or another version is refused by name."""
    try:
        stored = json.loads(read(path))
        if (version := stored[key]) == known:
            return parse(stored)
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged: {repr(error)[:200]}") from None
    raise NewerFormat(f"{path} has format version {version}: it needs a newer advfast")
