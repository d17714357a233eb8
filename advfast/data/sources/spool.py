"""Images of any shape in a temporary file, so that memory does not grow with their number."""

import os
import tempfile
import weakref

import numpy as np

from advfast.data.cache import disk_has_room, limit_bytes
from advfast.data.sources.samples import packed

_Kind = tuple[tuple[int, ...], str, str]  # shape, stored and given dtype


class Spool:
    """Like the cache's file, it has no name, and goes with the process."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._limit, self._end = limit_bytes(), 0
        self._kinds: dict[_Kind, _Kind] = {}  # so that images share one tuple
        self._places: dict[int, tuple[int, _Kind]] = {}

    def __contains__(self, row: int) -> bool:
        return row in self._places

    def put(self, row: int, image: np.ndarray, *, limited: bool = True) -> bool:
        """Whether there was room: on the disk and, if `limited`, within the cache's limit."""
        if row in self._places:
            return True
        if (limited and self._end + image.nbytes > self._limit) or not disk_has_room(self._end):
            return False
        (stored,) = packed([image])
        if image.dtype != np.uint8:  # most floats are grey levels, which take a quarter
            levels = (stored * 255 + 0.5).astype(np.uint8)
            stored = levels if np.array_equal(_floats(levels), stored) else stored
        try:
            if os.pwrite(self._file.fileno(), stored.data, self._end) < stored.nbytes:
                return False
        except OSError:
            return False
        kind = stored.shape, stored.dtype.str, image.dtype.str
        self._places[row] = self._end, self._kinds.setdefault(kind, kind)
        self._end += stored.nbytes
        return True

    def __getitem__(self, row: int) -> np.ndarray:
        image, (*_, given) = self.compact(row), self._places[row][1]
        return image if image.dtype == given else _floats(image)

    def compact(self, row: int) -> np.ndarray:
        """The image, as uint8 if it was given as floats that are grey levels."""
        start, (shape, dtype, _) = self._places[row]
        image = np.empty(shape, dtype)
        if os.preadv(self._file.fileno(), [image.data], start) < image.nbytes:
            raise OSError("the temporary file of images was cut short")
        return image


def _floats(levels: np.ndarray) -> np.ndarray:
    return levels / np.float32(255)
