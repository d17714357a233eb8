"""JSON files that carry a format version."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from advfast.errors import InputError

T = TypeVar("T")


def read_versioned(path: Path, known: int, parse: Callable[[dict[str, Any]], T]) -> T:
    """parse(the file's content). A damaged file or another version is refused by name."""
    try:
        stored = json.loads(path.read_bytes())
        if (version := stored["format_version"]) == known:
            return parse(stored)
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged: {repr(error)[:200]}") from None
    raise InputError(f"{path} has format version {version}: it needs a newer advfast")
