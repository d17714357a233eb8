"""Pairs as named variables in .mat, .npz and .npy files, in one file or spread over several."""

import re
import zipfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from advfast.data.images import ImageFiles
from advfast.data.limits import check_size
from advfast.data.mat import MatFile
from advfast.data.npy import numpy_errors, read_npy
from advfast.data.pairs.arrays import read_matrix
from advfast.data.pairs.images import Pixels, image_files, images_from_array, is_file
from advfast.data.pairs.labels import labels_from_array, labels_from_text
from advfast.data.pairs.source import Source, blame_row, read_lines
from advfast.data.pairs.split import named_split
from advfast.data.variables import ROLES, split_variables
from advfast.errors import InputError

# The names of a variable that holds every pair. The first one present is read.
_WHOLE = {
    "images": ("images", "IAll", "index", "FAll", "image_features", "XAll"),
    "texts": ("texts", "YAll", "TAll", "caption", "captions", "tags"),
    "labels": ("labels", "LAll", "category"),
}
_FAMILY = re.compile(r"(?i)(.*)[ifxytl]all\.mat|(?:index|caption|label)\.mat")


class _Variable(NamedTuple):
    path: Path
    name: str
    read: Callable[[], Any]

    def __str__(self) -> str:
        return f"{self.name} in {self.path}"


def read_archives(path: Path, files: Sequence[Path]) -> Source:
    """The pairs in `files`. Errors name `path`, which the user gave."""
    variables = [variable for file in _with_siblings(files) for variable in _variables(file)]
    chosen = [variable for names in _WHOLE.values() if (variable := _find(variables, names))]
    parts: list[str] | None = None
    if len(chosen) == len(_WHOLE):
        images, texts, labels = _read(chosen)
    else:
        groups = _split_groups(path, variables)
        items = {part: _read(group) for part, group in groups.items()}
        images, texts, labels = map(_concatenated, zip(*items.values(), strict=True))
        chosen = [variable for group in groups.values() for variable in group]
        parts = [part for part, (first, *_) in items.items() for _ in range(len(first))]
    may_repeat = {"train", "database"} <= set(parts or ())

    # Network weights in the same folder may also have `classes`.
    used = {variable.path for variable in chosen}
    nearby = [extra for extra in variables if extra.path in used or extra.path.stem == extra.name]
    named, classes, vocabulary = (
        None if extra is None else [_text(entry) for entry in np.ravel(extra.read())]
        for extra in (_find(nearby, [name]) for name in ("split", "classes", "vocabulary"))
    )
    parts = parts or named
    if parts is not None and len(parts) != len(texts):
        raise InputError(f"{path}: the split names {len(parts):,} rows of {len(texts):,}")
    return Source(
        _images(images),
        texts.strings() or read_matrix(texts.array, texts.name, texts.axis),
        labels_from_text(names_, blame_row(labels.name))
        if (names_ := labels.strings("; "))
        else labels_from_array(labels.array, labels.name, classes, labels.axis),
        None if parts is None else partial(named_split, parts, blame_row(f"split in {path}")),
        vocabulary,
        may_repeat=may_repeat,
    )


def _read(variables: list[_Variable]) -> list["_Items"]:
    arrays = [variable.read() for variable in variables]
    return list(map(_Items, variables, arrays, _item_axes(variables, arrays)))


def _split_groups(path: Path, variables: list[_Variable]) -> dict[str, list[_Variable]]:
    """The images, texts and labels of each part, in files with variables such as I_tr and I_te."""
    by_name = {variable.name: variable for variable in variables}
    found = split_variables([variable.name for variable in variables], ROLES, path)
    listing = ", ".join(by_name) or "nothing"
    if not found:
        role = next(role for role, names in _WHOLE.items() if not _find(variables, names))
        raise InputError(f"{path} has no {role} ({', '.join(_WHOLE[role])}), only: {listing}")
    for part, names in found.items():
        if missing := [role for role in ROLES if role not in names]:
            raise InputError(f"{path} has no {part} {missing[0]}, only: {listing}")
    return {part: [by_name[names[role]] for role in ROLES] for part, names in found.items()}


def _concatenated(parts: Sequence["_Items"]) -> "_Items":
    name = " + ".join(part.variable.name for part in parts)
    arrays = [np.moveaxis(np.asarray(part.array), part.axis, 0) for part in parts]
    try:
        whole = np.concatenate(arrays)
    except (ValueError, TypeError):
        shapes = ", ".join(f"{part.name} is {part.array.shape}" for part in parts)
        raise InputError(f"the parts differ in more than their number of pairs: {shapes}") from None
    return _Items(parts[0].variable._replace(name=name), whole, 0)


def _with_siblings(files: Sequence[Path]) -> list[Path]:
    """Add the other files of a published set, such as caption.txt and label.mat to index.mat."""
    if len(files) == 1 and (given := _FAMILY.fullmatch(files[0].name)):
        matches = {file: _FAMILY.fullmatch(file.name) for file in files[0].parent.iterdir()}
        files = sorted(file for file, match in matches.items() if match and match[1] == given[1])
    captions = [file.with_name("caption.txt") for file in files if file.name == "index.mat"]
    unsaved = [
        file for file in captions if file.is_file() and file.with_suffix(".mat") not in files
    ]
    return [*files, *unsaved]


def _variables(path: Path) -> list[_Variable]:
    suffix = path.suffix.lower()
    if suffix == ".mat":
        file = MatFile(path)  # stays open for as long as one of its arrays is in use
        return [_Variable(path, name, partial(file.__getitem__, name)) for name in file.names]
    if suffix == ".txt":
        return [_Variable(path, path.stem, lambda: np.array(read_lines(path), object))]
    if suffix == ".npy":
        return [_Variable(path, path.stem, partial(read_npy, path))]
    with numpy_errors(path), zipfile.ZipFile(path) as archive:
        members = [Path(name) for name in archive.namelist() if name.endswith(".npy")]
    return [_Variable(path, member.stem, partial(_read_npz, path, member)) for member in members]


def _read_npz(path: Path, member: Path) -> np.ndarray:
    name = f"{member.stem} in {path}"
    with numpy_errors(name), zipfile.ZipFile(path) as archive:
        info = archive.getinfo(member.as_posix())
        check_size(f"{name}, as bytes,", (info.file_size,))
        with archive.open(info) as stream:
            return np.lib.format.read_array(stream, allow_pickle=False)


def _find(variables: list[_Variable], names: Sequence[str]) -> _Variable | None:
    for name in names:
        found = [variable for variable in variables if variable.name.lower() == name.lower()]
        if len(found) > 1:
            raise InputError(f"there is both {found[0]} and {found[1]}: give the path of one file")
        if found:
            return found[0]
    return None


def _item_axes(variables: list[_Variable], arrays: list[Any]) -> list[int]:
    """NumPy files have the items first. MATLAB's have them first or last, variable by variable."""
    ends = [
        {0, array.ndim - 1} if variable.path.suffix.lower() == ".mat" else {0}
        for variable, array in zip(variables, arrays, strict=True)
    ]
    shapes = [array.shape or (1,) for array in arrays]
    lengths = [{shape[axis] for axis in axes} for shape, axes in zip(shapes, ends, strict=True)]
    counts = set.intersection(*lengths) - {0, 1}
    listing = ", ".join(f"{name} is {shape}" for name, shape in zip(variables, shapes, strict=True))
    if not counts:
        raise InputError(f"the variables do not hold the same number of pairs: {listing}")
    found = [
        [axis for axis in axes if shape[axis] in counts]
        for shape, axes in zip(shapes, ends, strict=True)
    ]
    if any(len(axes) > 1 for axes in found):
        raise InputError(
            f"either the first or the last axis could count the pairs: {listing};"
            " save them as .npz, where it is the first"
        )
    return [axis for (axis,) in found]


class _Items:
    """An array with an item at each index of one axis."""

    def __init__(self, variable: _Variable, array: Any, axis: int) -> None:
        self.name, self.folder = str(variable), variable.path.parent
        self.variable, self.array, self.axis = variable, array, axis

    def __len__(self) -> int:
        return self.array.shape[self.axis]

    def strings(self, joint: str = " ") -> list[str] | None:
        if self.array.dtype.kind not in "USO":
            return None
        rows = np.moveaxis(self.array, self.axis, 0)
        try:
            return [_text(row, joint) for row in rows]
        except InputError as error:
            raise InputError(f"{self.name}: {error}") from None


def _text(value: Any, joint: str = " ") -> str:
    """All the strings in a cell, without the spaces that pad the rows of a character matrix."""
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if isinstance(value, str):
        return value.strip()
    if not isinstance(value, np.ndarray):
        raise InputError(f"expected text, but found {value}")
    return joint.join(filter(None, (_text(entry, joint) for entry in value.flat)))


def _images(items: _Items) -> ImageFiles | Pixels | np.ndarray:
    names = items.strings()
    if names is None:
        return images_from_array(items.array, items.name, items.axis)
    # The paths are those of the machine that wrote them, so look for the longest ending of one.
    paths = [PurePosixPath(name.replace("\\", "/")).parts for name in names]
    below = sorted(path for path in items.folder.iterdir() if path.is_dir())
    for skip in range(len(paths[0])):
        for roots in ([items.folder], below, [items.folder.resolve().parent]):
            found = [root for root in roots if is_file(root.joinpath(*paths[0][skip:]))]
            if len({root.joinpath(*paths[0][skip:]).resolve() for root in found}) > 1:
                raise InputError(f"{items.name}: {names[0]} is in both {found[0]} and {found[1]}")
            if found:
                files = [found[0].joinpath(*parts[skip:]) for parts in paths]
                return image_files(files, blame_row(items.name))
    raise InputError(
        f"{items.name} names {names[0]}: put or link the folder of the images in {items.folder}"
    )
