"""Label files for a folder of images, and the check for labels that are off by one."""

import re
import unicodedata
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from advfast.data.classes import IMAGENET_CLASSES, class_index
from advfast.data.label_list import COLUMNS, read_label_list
from advfast.data.table import NoHeader, plain_name, read_table
from advfast.errors import InputError

_SHIFT_EVIDENCE = 8  # images


def same_name(name: str) -> str:
    """`name` as a file system that ignores case and Unicode form compares it."""
    return unicodedata.normalize("NFC", name.casefold())


def labels_from_file(
    path: Path, root: Path, names: Sequence[str], classes: int, column: str | None = None
) -> list[int]:
    """The class of each of the images with these names below `root`: its label, or in `column`."""
    listed = _listed(path, classes, column)
    above = _key(root.resolve().name)
    owners: dict[str, str] = {}
    for name in names:
        whole = _key(name)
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


def _key(name: str) -> str:
    """Also without the spaces that cutting a row into cells drops."""
    return re.sub(r" +(?=[ ,;|])|(?<=[,;|]) +", "", same_name(name))


def _listed(path: Path, classes: int, column: str | None) -> dict[str, int]:
    try:
        table = read_table(path, COLUMNS | ({"label": (column,)} if column else {}))
    except NoHeader as error:
        if column:
            raise
        table = read_label_list(path, classes, error)
    heading = plain_name(table.headings["label"])
    # NIPS 2017 counts from 1, as does a model with a background class before ImageNet's.
    first = int(heading in ("truelabel", "targetclass") and classes != IMAGENET_CLASSES + 1)
    index = cache(partial(class_index, classes=classes, first=first))
    listed: dict[str, int] = {}
    for number, row in table.rows:
        try:
            label = index(_boxed(row["label"]) if heading == "predictionstring" else row["label"])
        except InputError as error:
            shifted = row["label"] == str(classes)
            hint = ": if the labels count from 1, subtract 1 from each" if shifted else ""
            raise table.error(number, "label", f"{error}{hint}") from None
        parts = _key(row["image"]).replace("\\", "/").split("/")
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
