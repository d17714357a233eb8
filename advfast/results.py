"""The results of both halves as versioned JSON: a dataclass's fields, beside `format_version`."""

import json
from dataclasses import fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter

from advfast.storage import read_versioned, write_whole

T = TypeVar("T")

FORMAT_VERSION = 1
UNSTORED = {"stored": False}  # the metadata of a field that files go without

_validator: Any = cache(lambda kind: TypeAdapter(kind).validate_python)


def as_stored(result: Any) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, **_plain(result)}


def from_stored(stored: dict[str, Any], kind: type[T]) -> T:
    return _validator(kind)(stored)


def write_result(path: Path, result: Any, scratch: str | None = None) -> None:
    write_whole(path, json.dumps(as_stored(result), indent=2).encode(), scratch)


def read_result(path: Path, kind: type[T]) -> T:
    return read_versioned(path, FORMAT_VERSION, _validator(kind))


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        names = [field.name for field in fields(value) if field.metadata != UNSTORED]
        return {name: _plain(getattr(value, name)) for name in names}
    return list(map(_plain, value)) if isinstance(value, list) else value
