"""Decoded images, kept on the GPU or in a memory-mapped file for as long as one loader lives.

The file has no name and belongs to one process. So jobs never meet in it, other users cannot open
it, and the system frees it however the process ends.
"""

import math
import mmap
import os
import shutil
import tempfile
import warnings
import weakref

import numpy as np
import torch
from torch import Tensor

from advfast.data.loader import Picture, as_tensor
from advfast.errors import InputError
from advfast.shapes import Shape, Size

DEFAULT_GB = 32
_GPU_SHARE = 0.25  # of its free memory: the training has yet to take its own
_DISK_RESERVE = 2e9  # bytes, for checkpoints


class ImageCache:
    """Images by index, each valid for one stamp. Indices past the size limit are never kept."""

    def __init__(self, count: int, size: Size | Shape, device: torch.device) -> None:
        shape = Shape.of(size)
        image_bytes = math.prod(shape)
        count = int(min(count, limit_bytes() / image_bytes))
        self._stamps = np.zeros(count, np.int64)
        self._filled = np.zeros(count, bool)
        self._store: _OnDevice | _InFile | None = None
        if count * image_bytes < _room_on(device):
            self._store = _OnDevice(count, shape, device)
        elif count:
            try:
                self._store = _InFile(count, shape)
            except OSError as error:
                self._give_up(error)

    def get(self, index: int, stamp: int) -> Picture | None:
        """A view of the image, which the next `put` of that index overwrites."""
        if self._store is None or index >= len(self._filled):
            return None
        if self._filled[index] and self._stamps[index] == stamp:
            try:
                return self._store.read(index)
            except OSError as error:
                self._give_up(error)
        return None

    def put(self, index: int, stamp: int, image: Picture) -> None:
        if self._store is not None and index < len(self._filled):
            try:
                self._filled[index] = self._store.write(index, image)
                self._stamps[index] = stamp
            except OSError as error:
                self._give_up(error)

    def trim(self) -> None:
        """Leave what was read to the page cache, so that the process does not seem to grow."""
        if isinstance(self._store, _InFile):
            self._store.map.madvise(mmap.MADV_DONTNEED)

    def _give_up(self, error: OSError) -> None:
        self._store = None  # which gives the disk its room back
        warnings.warn(f"cannot cache images ({error}): every epoch will decode them", stacklevel=1)


def limit_bytes() -> float:
    text = os.environ.get("ADVFAST_CACHE_GB") or str(DEFAULT_GB)
    try:
        limit = float(text)
    except ValueError:
        limit = math.nan
    if not limit >= 0:
        raise InputError(f"ADVFAST_CACHE_GB must be a number from 0 up, not {text!r}")
    return limit * 1e9


def disk_has_room(taken: int) -> bool:
    """A file never takes more than it leaves, so any number of ranks cannot fill the disk."""
    return shutil.disk_usage(tempfile.gettempdir()).free >= max(taken, _DISK_RESERVE)


def _room_on(device: torch.device) -> float:
    return _GPU_SHARE * torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0


class _OnDevice:
    def __init__(self, count: int, shape: Shape, device: torch.device) -> None:
        self._images = torch.empty(count, *shape[1:], shape[0], dtype=torch.uint8, device=device)

    def read(self, index: int) -> Tensor:
        return self._images[index]

    def write(self, index: int, image: Picture) -> bool:
        self._images[index] = as_tensor(image, self._images.device)
        return True


class _InFile:
    """A sparse file, read through a map. Writing through the map would SIGBUS on a full disk."""

    def __init__(self, count: int, shape: Shape) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        length = count * math.prod(shape)
        self._file.truncate(length)
        self.map = mmap.mmap(self._file.fileno(), length, access=mmap.ACCESS_READ)
        self._images = np.frombuffer(self.map, np.uint8).reshape(count, *shape[1:], shape[0])
        self._written = 0
        self._unsynced: set[int] = set()

    def read(self, index: int) -> np.ndarray:
        if index in self._unsynced:
            os.fsync(self._file.fileno())  # a network disk reports lost writes only now
            self._unsynced.clear()
        return self._images[index]

    def write(self, index: int, image: Picture) -> bool:
        if not disk_has_room(self._written):
            return False
        content = (image.cpu().numpy() if isinstance(image, Tensor) else image).tobytes()
        if os.pwrite(self._file.fileno(), content, index * len(content)) < len(content):
            raise OSError("the disk is full")
        self._written += len(content)
        self._unsynced.add(index)
        return True
