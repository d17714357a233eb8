"""The image side of pairs, read one picture at a time from files or from an array of pixels."""

import math
import shutil
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from advfast.data.images import ImageFiles, UnreadableImage, resize_and_crop
from advfast.data.pairs.arrays import along, blocks, check_numbers, read_matrix
from advfast.data.pairs.split import Blame
from advfast.errors import InputError

_PROBES = 16  # slices that decide between 0 to 1 and 0 to 255


def image_files(paths: Sequence[Path], blame: Blame) -> ImageFiles:
    for index, path in enumerate(paths):
        if not is_file(path):
            raise blame(index, f"there is no file {path}")
    return ImageFiles(Path.cwd(), [str(path.absolute()) for path in paths])


def is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # a caption in the wrong column is too long for a name
        return False


class Pixels:
    """A 4-D array with the items first or last, height before width, and channels around them."""

    def __init__(self, array: Any, name: str, item_axis: int) -> None:
        check_numbers(array, name)
        self._array, self._name, self._item_axis = array, name, item_axis
        first, middle, last = (axis for axis in range(4) if axis != item_axis)
        channels_first = array.shape[first] in (1, 3)
        if channels_first == (array.shape[last] in (1, 3)):
            raise InputError(
                f"{name} has shape {array.shape}: exactly one axis beside the height and width"
                " must have 3 colours, or 1"
            )
        self._to_hwc = (1, 2, 0) if channels_first else (0, 1, 2)
        self._width_axis = last if channels_first else middle
        # MATLAB stores its first axis fastest, so each such picture is spread over the whole file.
        self._scattered = item_axis == 0 and not isinstance(array, np.ndarray)
        self._lock = threading.Lock()
        self._scale = self._find_scale() if array.dtype.kind in "fb" else 1

    def __len__(self) -> int:
        return self._array.shape[self._item_axis]

    def __call__(self, row: int, size: int) -> np.ndarray:
        with self._lock:
            if self._scattered:
                self._array, self._scale, self._scattered = self._gathered(), 1, False
        try:
            pixels = self._bytes(along(self._item_axis, range(len(self))[row]))
        except InputError as error:
            raise UnreadableImage(f"cannot read image {row} (from 0): {error}") from None
        pixels = pixels.transpose(self._to_hwc)
        pixels = np.broadcast_to(pixels, (*pixels.shape[:2], 3))
        return resize_and_crop(Image.fromarray(np.ascontiguousarray(pixels)), size)

    def _find_scale(self) -> int:
        axis = self._width_axis if self._scattered else self._item_axis
        places = np.unique(np.linspace(0, self._array.shape[axis] - 1, _PROBES).astype(int))
        top = max(self._read(along(axis, place)).max() for place in places)
        self._scale = 255 if top < 2 else 1
        for place in places:  # refuse normalised pixels now, not in the middle of a run
            self._bytes(along(axis, place))
        return self._scale

    def _read(self, index: tuple[int | slice, ...]) -> np.ndarray:
        try:
            return self._array[index]
        except OSError as error:
            raise InputError(f"{self._name} is damaged: {error}") from None

    def _bytes(self, index: tuple[int | slice, ...]) -> np.ndarray:
        values = self._read(index)
        if values.dtype == np.uint8:
            return values
        scaled = np.rint(values.astype(np.float32) * self._scale)
        if not (scaled.min() >= 0 and scaled.max() <= 255):
            raise InputError(
                f"{self._name} has pixels from {values.min():g} to {values.max():g}: they must all"
                " be 0 to 255 or all be 0 to 1, with no mean subtracted"
            )
        return scaled.astype(np.uint8)

    def _gathered(self) -> np.ndarray:
        """A copy in a temporary file that holds each picture in one piece."""
        shape = list(self._array.shape)
        shape.insert(1, shape.pop(self._width_axis))  # so that a block is written in long runs
        # A full disk under a memory map would kill the process.
        if math.prod(shape) > shutil.disk_usage(tempfile.gettempdir()).free:
            raise InputError(
                f"{self._name} needs a temporary copy of {math.prod(shape) / 1e9:.1f} GB:"
                " set TMPDIR to a folder with that much room"
            )
        with tempfile.TemporaryFile() as file:
            stored = np.memmap(file, np.uint8, "w+", shape=tuple(shape))
        copy = np.moveaxis(stored, 1, self._width_axis)
        for index in blocks(copy.shape, self._width_axis):
            copy[index] = self._bytes(index)
        return copy


def images_from_array(array: Any, name: str, item_axis: int = 0) -> Pixels | np.ndarray:
    """Pixels from four axes, or float32 features from two."""
    if array.ndim == 4:
        return Pixels(array, name, item_axis)
    if array.ndim != 2:
        raise InputError(
            f"{name} has shape {array.shape}, but pixels are (N, H, W, 3) or (N, 3, H, W),"
            " and features (N, D)"
        )
    return read_matrix(array, name, item_axis).astype(np.float32, copy=False)
