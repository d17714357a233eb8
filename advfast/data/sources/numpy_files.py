"""Images and their labels among named arrays: in an .npz, an .npy or a dict."""

import math
import re
import tempfile
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from advfast.data.cache import disk_has_room
from advfast.data.limits import check_size
from advfast.data.npy import numpy_errors, read_npy
from advfast.data.sources.arrays import Arrays
from advfast.data.sources.samples import IMAGE_KEYS, LABEL_KEYS, first_of
from advfast.data.table import plain_name
from advfast.errors import InputError

NUMPY_FILE = re.compile(r"(?is)(?P<file>.*\.np[yz])(?::(?P<part>[^/]+))?")
"""`FILE.npz:test` takes the arrays with `test` in their names."""
_CHUNK = 1 << 20  # bytes


def open_numpy(path: Path, part: str | None) -> Arrays:
    if not path.is_file():
        raise InputError(f"there is no file {path}")
    if path.suffix.lower() == ".npy":
        return Arrays(str(path), read_npy(path))
    with numpy_errors(path), zipfile.ZipFile(path) as archive:
        shapes = {}
        for name in archive.namelist():
            if name.endswith(".npy"):
                with archive.open(name) as member:
                    shape, _, dtype = _header(member)
                if not dtype.hasobject:  # which only a pickle can hold
                    shapes[name.removesuffix(".npy")] = shape

        def load(key: str) -> np.ndarray:
            with archive.open(f"{key}.npy") as member:
                if len(shapes[key]) > 2:
                    return _mapped(member, path)
                check_size(f"{key} in {path}", shapes[key])
                return npy.read_array(member, allow_pickle=False)

        return _chosen(f"{path}:{part}" if part else str(path), shapes, load, part)


def from_mapping(arrays: Mapping[Any, Any]) -> Arrays:
    known = {str(k): np.asarray(v) if isinstance(v, list) else v for k, v in arrays.items()}
    shapes = {key: tuple(getattr(value, "shape", ())) for key, value in known.items()}
    return _chosen("a dict", shapes, known.__getitem__, None)


def _chosen(
    name: str, shapes: Mapping[str, tuple[int, ...]], load: Callable[[str], Any], part: str | None
) -> Arrays:
    word = plain_name(part or "")
    # Each key without the name of the part, as in x_test or test_labels.
    keys = {plain_name(k).replace(word, "", 1): k for k in shapes if word in plain_name(k)}
    found = {short: key for short, key in keys.items() if len(shapes[key]) in (3, 4)}
    short = next(iter(found)) if len(found) == 1 else first_of(found, IMAGE_KEYS)
    if short is None:
        listing = ", ".join(f"{key} {shape}" for key, shape in list(shapes.items())[:12])
        remedy = (
            "choose a part, as in FILE.npz:test"
            if found
            else "they are numbers in 3 or 4 dimensions"
        )
        raise InputError(f"cannot tell the images in {name}, which holds {listing}: {remedy}")
    count = shapes[found[short]][0]
    others = {s: k for s, k in keys.items() if len(shapes[k]) in (1, 2)}
    fitting = {s: k for s, k in others.items() if shapes[k][0] == count}
    label = first_of(others, (*LABEL_KEYS, "arr1"))
    if label is None and len(fitting) == 1:  # such as y_test beside x_test
        label = next((s for s in fitting if s.startswith("y") or "label" in s), None)
    if label is not None and label not in fitting:
        labels = shapes[others[label]][0]
        raise InputError(f"{name} has {count:,} images, but {labels:,} labels")
    columns = {key: load(key) for key in fitting.values()}
    return Arrays(name, load(found[short]), columns, None if label is None else others[label])


def _header(member: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    first = npy.read_magic(member) == (1, 0)
    return (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(member)


def _mapped(member: IO[bytes], path: Path) -> np.ndarray:
    """Unpacked into a temporary file, since NumPy would read the whole of it into memory."""
    shape, fortran, dtype = _header(member)
    if not math.prod(shape):
        raise InputError(f"{path} holds no images")
    if not disk_has_room(size := math.prod(shape) * dtype.itemsize):
        raise InputError(f"{tempfile.gettempdir()} has no room for the {size:,} bytes in {path}")
    with tempfile.TemporaryFile() as file:
        for start in range(0, size, _CHUNK):
            file.write(member.read(min(_CHUNK, size - start)))
        file.flush()
        return np.memmap(file, dtype, "r", shape=shape, order="F" if fortran else "C")
