"""Label files for a folder of images, and the check for labels that are off by one."""

import re
import unicodedata
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from advfast.data.classes import class_index
from advfast.data.table import NoHeader, Table, plain_name, read_table, read_text
from advfast.errors import InputError

_COLUMNS = {
    "image": ("ImageId", "image", "filename", "file", "path", "name", "id"),
    "label": ("TrueLabel", "label", "class", "wnid", "PredictionString"),
}
_LIST_HEADINGS = {  # beside other columns, `index` would be a row number
    "image": {plain_name(name) for name in _COLUMNS["image"]},
    "label": {plain_name(name) for name in (*_COLUMNS["label"], "index")},
}
_LIST_LABEL = re.compile(r"n\d{8}|[+-]?\d+([.,]\d+([eE][+-]?\d+)?)?")
_FIRST_LINES = 50
_SHIFT_EVIDENCE = 8  # images


def same_name(name: str) -> str:
    """What is left of a name on a file system that ignores case and Unicode form."""
    return unicodedata.normalize("NFC", name.casefold())


def labels_from_file(path: Path, root: Path, names: Sequence[str], classes: int) -> list[int]:
    """The class of each of the images with these names below `root`."""
    listed = _listed(path, classes)
    above = same_name(root.resolve().name)
    owners: dict[str, str] = {}
    for name in names:
        whole = same_name(name)
        spellings = (
            spelling
            for file in (whole, f"{above}/{whole}", whole.rpartition("/")[2])
            for spelling in (file, file.rpartition(".")[0])
        )
        key = next((spelling for spelling in spellings if spelling in listed), "")
        if not key:
            raise InputError(f"{path} has no label for {name}")
        if owners.setdefault(key, name) != name:
            raise InputError(f"{key!r} in {path} could mean {owners[key]} or {name}")
    return [listed[key] for key in owners]


def _listed(path: Path, classes: int) -> dict[str, int]:
    try:
        table = read_table(path, _COLUMNS)
    except NoHeader as error:
        table = _read_list(path, error)
    heading = plain_name(table.headings["label"])
    # NIPS 2017 counts from 1.
    index = cache(partial(class_index, classes=classes, first=int(heading == "truelabel")))
    listed: dict[str, int] = {}
    for number, row in table.rows:
        try:
            label = index(_boxed(row["label"]) if heading == "predictionstring" else row["label"])
        except InputError as error:
            shifted = row["label"] == str(classes)
            hint = ": if the labels count from 1, subtract 1 from each" if shifted else ""
            raise table.error(number, "label", f"{error}{hint}") from None
        parts = same_name(row["image"]).replace("\\", "/").split("/")
        key = "/".join(part for part in parts if part not in ("", "."))
        if not key:
            raise table.error(number, "image", "the image's name is missing")
        if listed.setdefault(key, label) != label:
            raise table.error(number, "image", f"{row['image']} has two different labels")
    return listed


def _boxed(boxes: str) -> str:
    """The class in ImageNet's localisation files, which have a wnid and four numbers per box."""
    wnids = set(boxes.split()[::5])
    if len(wnids) != 1:
        raise InputError(f"the boxes must name one class, not {len(wnids)}")
    return wnids.pop()


def _read_list(path: Path, no_header: NoHeader) -> Table:
    """Lines of a name and then an index or a wnid, like Caffe's val.txt."""
    lines = [
        (number, stripped)
        for number, line in enumerate(read_text(path).split("\n"), 1)
        if (stripped := line.strip(" \t,;|")) and not stripped.startswith("#")
    ]

    def cells(line: str, separator: str) -> tuple[str, str]:
        image, _, label = line.rpartition(separator)
        return image.strip(' \t"'), label.strip(' \t"')

    def is_row(line: str, separator: str) -> bool:
        image, label = cells(line, separator)
        return bool(image and _LIST_LABEL.fullmatch(label))

    top = [line for _, line in lines[:_FIRST_LINES]]
    separator = max("\t;|, ", key=lambda mark: sum(is_row(line, mark) for line in top))
    start = next((n for n, line in enumerate(top) if is_row(line, separator)), None)
    problem = f"{no_header}; or else only lines of `name index`"
    if start is None:
        raise InputError(problem)
    headings = {"image": "name", "label": "index"}
    for number, line in lines[:start]:
        # A title may stand above the list, but a header must say that the numbers are labels.
        found = dict(zip(headings, cells(line, separator), strict=True))
        if all(plain_name(cell) in _LIST_HEADINGS[field] for field, cell in found.items()):
            headings = found
        elif found["image"] and (separator != " " or len(line.split()) == 2):
            raise InputError(f"{problem}, and row {number} is neither: {line[:80]!r}")
    rows = [(n, dict(zip(headings, cells(line, separator), strict=True))) for n, line in lines]
    return Table(path, headings, rows[start:])


def check_not_shifted(predictions: ArrayLike, labels: ArrayLike, model: str = "the model") -> None:
    """Refuse labels that a model's clean predictions, (N,) on the CPU, plainly miss by one."""
    predicted, truth = np.asarray(predictions), np.asarray(labels)
    right = int((predicted == truth).sum())
    for shift, fix in ((-1, "subtracted from"), (1, "added to")):
        hits = int((predicted == truth + shift).sum())
        # What a model that ignores the images would hit, such as one that names a single class.
        values, counts = np.unique(truth + shift, return_counts=True)
        chance = sum(n * (predicted == v).mean() for v, n in zip(values, counts, strict=True))
        if hits >= max(_SHIFT_EVIDENCE, 10 * right) and hits - chance > (len(truth) - chance) / 4:
            raise InputError(
                f"the labels are off by one: {model} gets {right:,} of {len(truth):,} clean images"
                f" right, but {hits:,} with 1 {fix} each label. Labels count from 0"
            )
