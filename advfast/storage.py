"""Whole-file writes, versioned JSON and digests."""

import hashlib
import json
import math
import os
import shutil
import tempfile
import uuid
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from advfast.errors import InputError

T = TypeVar("T")

SCRATCH = ".advfast.{}.partial"
"""The name of a file while it is written. Only a killed process leaves one behind."""
SAMPLED_FILES, SAMPLED_BYTES = 4096, 256 << 20  # the most that a fingerprint reads


class NewerFormat(InputError):
    """A file from a later release. It is not damaged, so it must not be replaced."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name `path` in any OSError, since that of a full disk names no file."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, f"cannot write {path}: {error.strerror or error}") from error


def check_writable(folder: Path) -> None:
    """Make the folder and try it, before any long work depends on it."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_whole(
    path: Path,
    content: bytes,
    scratch: str | None = None,
    *,
    replace: bool = True,
    durable: bool = True,
) -> None:
    """Write a file that appears whole or not at all, and make its folder if need be.

    Args:
        scratch: a fixed name to write under, for a caller that holds the folder's lock.
        replace: whether `path` may exist. A link is followed, and permissions are kept.
        durable: wait for the disk, so that the file also survives a power cut.
    """
    final = Path(os.path.realpath(path)) if replace else path
    partial = final.with_name(scratch or SCRATCH.format(uuid.uuid4().hex))
    with writing(path):
        if not final.parent.exists():
            final.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(content)
            if durable:
                sync(partial)
            if os.path.lexists(final):
                if not replace:
                    raise InputError(f"{path} exists already, and is never replaced")
                with suppress(PermissionError):  # FAT and some network disks have no modes
                    shutil.copymode(final, partial)
            partial.replace(final)
        except BaseException:
            partial.unlink(missing_ok=True)
            raise
        if durable:
            sync(final.parent)


def read_versioned(
    path: Path,
    known: int,
    parse: Callable[[dict[str, Any]], T],
    *,
    key: str = "format_version",
    read: Callable[[Path], bytes] = Path.read_bytes,
) -> T:
    """`parse` the JSON in `path`. A damaged file, or a version other than `known`, is refused."""
    try:
        stored = json.loads(read(path))
        if (version := stored[key]) == known:
            return parse(stored)
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged: {repr(error)[:200]}") from None
    raise NewerFormat(f"{path} has format version {version}: it needs a newer advfast")


def digest(value: object) -> str:
    """A short hash of a Path's content, or of anything that JSON holds. Stored names rely on it."""
    if isinstance(value, Path):
        with value.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def files_fingerprint(paths: Sequence[str | Path]) -> str:
    """A hash that survives copying: of every file's size, and of the content of a sample.

    The sample is evenly spaced, and is every file up to 4,096 files and 256 MiB.
    """
    sizes = array("q", map(_size, paths))
    digest = hashlib.sha256(sizes)
    stride = math.ceil(max(len(paths) / SAMPLED_FILES, sum(sizes) / SAMPLED_BYTES))
    for path in paths[::stride]:
        try:
            with open(path, "rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        except OSError:  # the loader names an unreadable image
            digest.update(b"unreadable")
    return digest.hexdigest()[:16]


def _size(path: str | Path) -> int:
    try:
        return os.stat(path).st_size
    except OSError:
        return -1
