"""A run is a folder: settings as JSON, metrics as JSON Lines, and weights once it has finished."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from advfast.errors import InputError

FORMAT_VERSION = 1
SETTINGS, METRICS, WEIGHTS = "settings.json", "metrics.jsonl", "weights.safetensors"
_LOCK, _PARTIAL = ".advfast.lock", ".advfast.partial"


def check_unused(folder: Path) -> None:
    """Refuse a folder that holds anything but an unfinished run."""
    if (folder / WEIGHTS).exists():
        raise InputError(f"{folder} holds a finished run: choose another folder")
    present = set(os.listdir(folder)) if folder.exists() else set()
    others = present - {_LOCK, _PARTIAL, METRICS, SETTINGS}
    if others or (present - {_LOCK, _PARTIAL} and not _is_run(folder)):
        raise InputError(f"{folder} holds other files: choose a new or empty folder")


def check_empty(folder: Path) -> None:
    if folder.exists() and any(folder.iterdir()):
        raise InputError(f"{folder} is not empty: choose another folder")


def _is_run(folder: Path) -> bool:
    try:
        _read_settings(folder)
    except InputError:
        return False
    return True


class RunWriter:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def log(self, metrics: Mapping[str, float]) -> None:
        with (self.folder / METRICS).open("a") as file:
            print(json.dumps(metrics), file=file)

    def write(self, name: str, content: bytes) -> None:
        """The file appears whole or not at all."""
        with (self.folder / _PARTIAL).open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        (self.folder / _PARTIAL).replace(self.folder / name)

    def finish(self, weights: Mapping[str, Tensor]) -> None:
        if not all(tensor.isfinite().all() for tensor in weights.values()):
            raise FloatingPointError("the trained weights are not finite: try a lower rate")
        self.write(WEIGHTS, save({key: value.cpu().contiguous() for key, value in weights.items()}))


@contextmanager
def new_run(folder: Path, kind: str, settings: Mapping[str, Any]) -> Iterator[RunWriter]:
    """Start a run, or start an unfinished one again."""
    check_unused(folder)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / _LOCK).acquire(blocking=False)
    except Timeout:
        raise InputError(f"another process is writing to {folder}") from None
    with lock:
        check_unused(folder)  # another process may have finished meanwhile
        writer = RunWriter(folder)
        header = {"format_version": FORMAT_VERSION, "kind": kind}
        writer.write(SETTINGS, json.dumps(header | dict(settings), indent=2).encode())
        writer.write(METRICS, b"")
        yield writer


def _read_settings(folder: Path) -> dict[str, Any]:
    if not (folder / SETTINGS).is_file():
        raise InputError(f"there is no run in {folder}")
    try:
        settings = json.loads((folder / SETTINGS).read_bytes())
        version = settings["format_version"]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder / SETTINGS} is damaged: {error!r}") from None
    if version != FORMAT_VERSION:
        raise InputError(f"{folder} has format version {version}: it needs a newer advfast")
    return settings


@contextmanager
def open_run(folder: Path, kind: str) -> Iterator[tuple[dict[str, Any], dict[str, Tensor]]]:
    """A finished run's settings and weights. Where the block finds them unfit, the run is named."""
    settings = _read_settings(folder)
    if settings.get("kind") != kind:
        raise InputError(f"{folder} holds a {settings.get('kind')} run, not a {kind} run")
    if not (folder / WEIGHTS).is_file():
        raise InputError(f"the run in {folder} has not finished")
    try:
        yield settings, load_file(folder / WEIGHTS)
    except (SafetensorError, KeyError, TypeError, RuntimeError) as error:
        raise InputError(f"the run in {folder} is damaged: {repr(error)[:200]}") from error
