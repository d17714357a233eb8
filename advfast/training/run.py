"""A run is a folder: settings as JSON, metrics as JSON Lines, and a checkpoint or final weights."""

import json
import os
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from torch import Tensor

from advfast.errors import InputError
from advfast.storage import NewerFormat, read_versioned, sync, write_whole, writing
from advfast.training.identity import differences
from advfast.training.tensor_files import read_tensors, serialise

FORMAT_VERSION = 1
SETTINGS, METRICS, WEIGHTS = "settings.json", "metrics.jsonl", "weights.safetensors"
CHECKPOINT, SKIPPED = "checkpoint.safetensors", "skipped.txt"
_LOCK, PARTIAL, _PARTIAL_FOLDER = ".advfast.lock", ".advfast.partial", ".advfast.snapshot"


def check_unused(folder: Path, *, may_be_finished: bool = False) -> None:
    """Refuse a folder that holds anything but an unfinished run."""
    if (folder / WEIGHTS).exists() and not may_be_finished:
        raise InputError(f"{folder} holds a finished run: choose another folder")
    if _holds_work(folder):
        read_settings(folder)
        return
    present = set(os.listdir(folder)) - {_LOCK, PARTIAL} if folder.exists() else set()
    if present and not (_is_run(folder) and present <= {METRICS, SETTINGS, SKIPPED}):
        raise InputError(f"{folder} holds other files: choose a new or empty folder")


def check_empty(folder: Path, own: Collection[str] = ()) -> None:
    """Refuse a folder with any file but `own`, which an interrupted command has left."""
    if folder.exists() and set(os.listdir(folder)) - {_LOCK, PARTIAL, *own}:
        raise InputError(f"{folder} is not empty: choose another folder")


def _holds_work(folder: Path) -> bool:
    return (folder / CHECKPOINT).exists() or (folder / WEIGHTS).exists()


def _is_run(folder: Path) -> bool:
    try:
        read_settings(folder)
    except NewerFormat:
        raise
    except InputError:
        return False
    return True


class RunWriter:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def log(self, metrics: Mapping[str, float]) -> None:
        with writing(self.folder / METRICS), (self.folder / METRICS).open("a") as file:
            print(json.dumps(metrics), file=file)

    def settle_metrics(self) -> int:
        """Put the metrics on the disk, and return their length for `cut_metrics`."""
        with writing(self.folder / METRICS):
            sync(self.folder / METRICS)
        return (self.folder / METRICS).stat().st_size

    def cut_metrics(self, length: int) -> None:
        """Drop the lines about steps that will be made again."""
        with (self.folder / METRICS).open("a+b") as file:
            file.seek(0)
            file.truncate(file.read(length).rfind(b"\n") + 1)

    def write(self, name: str, content: bytes) -> None:
        """The file appears whole or not at all."""
        write_whole(self.folder / name, content, PARTIAL)

    def write_settings(self, settings: Mapping[str, Any]) -> None:
        self.write(SETTINGS, json.dumps(settings, indent=2).encode())

    def finish(self, weights: Mapping[str, Tensor]) -> None:
        self.settle_metrics()
        self.write(WEIGHTS, serialise(weights))
        (self.folder / CHECKPOINT).unlink(missing_ok=True)

    def snapshot(self, epoch: int, weights: Mapping[str, Tensor]) -> None:
        """The run so far as a finished one, in a folder that appears whole and never changes."""
        final, partial = self.folder / f"epoch-{epoch}", self.folder / _PARTIAL_FOLDER
        if final.exists():
            return
        partial.mkdir(exist_ok=True)
        try:
            copy = RunWriter(partial)
            settings = read_settings(self.folder)
            length = dict.fromkeys(settings["length"]) | {"epochs": epoch}
            copy.write_settings(settings | {"length": length, "snapshot_of": settings["length"]})
            copy.write(METRICS, (self.folder / METRICS).read_bytes())
            copy.finish(weights)
            partial.rename(final)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def locked(folder: Path) -> Iterator[RunWriter]:
    """Be the folder's only writer. The system frees the lock of a process that dies."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / _LOCK).acquire(blocking=False)
    except Timeout:
        raise InputError(f"another process is writing to {folder}") from None
    with lock:
        yield RunWriter(folder)


@contextmanager
def new_run(
    folder: Path,
    kind: str,
    settings: Mapping[str, Any],
    labels: Collection[str] = (),
    *,
    may_be_finished: bool = False,
) -> Iterator[RunWriter]:
    """Start a run, or take up one whose settings, `labels` aside, are the same.

    A run that has saved nothing starts again, with any settings.
    """
    check_unused(folder, may_be_finished=may_be_finished)
    with locked(folder) as writer:
        check_unused(folder, may_be_finished=may_be_finished)  # it may have finished meanwhile
        wanted = {"format_version": FORMAT_VERSION, "kind": kind, **settings}
        if not _holds_work(folder):
            writer.write_settings(wanted)
            writer.write(METRICS, b"")
            (folder / SKIPPED).unlink(missing_ok=True)
        elif changes := differences(read_settings(folder), wanted, labels):
            raise InputError(
                f"{folder} holds a run with other settings ({'; '.join(changes[:4])}):"
                " repeat its command to resume it, or choose another folder"
            )
        yield writer


def settings_so_far(folder: Path) -> dict[str, Any]:
    """The settings of the run in `folder`, or {} if it has saved no work."""
    return read_settings(folder) if _holds_work(folder) else {}


def read_settings(folder: Path) -> dict[str, Any]:
    if not (folder / SETTINGS).is_file():
        raise InputError(f"there is no run in {folder}: {SETTINGS} is missing")
    return read_versioned(folder / SETTINGS, FORMAT_VERSION, dict)


@contextmanager
def open_run(folder: Path, kind: str) -> Iterator[tuple[dict[str, Any], dict[str, Tensor]]]:
    """A finished run's settings and weights. Where the block finds them unfit, the run is named."""
    settings = read_settings(folder)
    if settings.get("kind") != kind:
        raise InputError(f"{folder} holds a {settings.get('kind')} run, not a {kind} run")
    if not (folder / WEIGHTS).is_file():
        raise InputError(f"the run in {folder} has not finished: repeat its command to resume it")
    try:
        yield settings, read_tensors(folder / WEIGHTS)
    except (KeyError, TypeError, RuntimeError) as error:
        raise InputError(f"the run in {folder} is damaged: {repr(error)[:200]}") from error
