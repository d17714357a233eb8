"""Labels as an (N, C) bool matrix and the names of its columns."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from advfast.data.limits import check_size
from advfast.data.pairs.arrays import bad_cell, check_numbers, read_matrix
from advfast.data.pairs.split import Blame
from advfast.errors import InputError

_NUMBER = re.compile(r"(?i)[-+]?\d+(\.\d*)?(e[-+]?\d+)?")
_MISSING = frozenset({"nan", "n/a", "#n/a", "#ref!", "#value!", "#name?", "null", "-"})


class Labels(NamedTuple):
    matrix: np.ndarray
    classes: list[str]


def labels_from_array(
    array: Any, name: str, classes: Sequence[str] | None = None, item_axis: int = 0
) -> Labels:
    """From class ids, of shape (N,) or (N, 1), or from a matrix of 0 and 1 or of -1 and 1."""
    check_numbers(array, name)
    if array.ndim == 1 or (array.ndim == 2 and array.shape[1 - item_axis] == 1):
        return _from_ids(np.asarray(array).ravel(), name, classes)
    matrix = read_matrix(array, name, item_axis)
    if (bad := (matrix != 1) & (matrix != (-1 if matrix.min() == -1 else 0))).any():
        raise bad_cell(matrix, bad, name, "0 or 1, as labels with a column per class must be")
    count = matrix.shape[1]
    if classes is not None and len(classes) != count:
        raise InputError(f"{name} has {count} columns, but there are {len(classes)} class names")
    return Labels(matrix > 0, list(classes or (f"class {n}" for n in range(count))))


def _from_ids(ids: np.ndarray, name: str, classes: Sequence[str] | None) -> Labels:
    limit = len(classes) if classes else 2**53
    if (bad := ~((ids >= 0) & (ids < limit) & (ids == np.floor(ids)))).any():
        expected = f"a class id from 0 to {limit - 1}" if classes else "a class id"
        raise bad_cell(ids[:, None], bad[:, None], name, expected)
    known = np.arange(limit) if classes else np.unique(ids)
    check_size(name, (len(ids), len(known)))
    return Labels(ids[:, None] == known, list(classes or (f"class {int(n)}" for n in known)))


def labels_from_text(cells: Sequence[str], blame: Blame) -> Labels:
    """From cells such as `cat`, `cat; dog`, `['cat', 'dog']`, `3 7` or a multi-hot `0 1 1 0`."""
    rows = [_names_in(cell) for cell in cells]
    numbered = 2 * sum(any(map(_NUMBER.fullmatch, row)) for row in rows) > len(rows)
    for index, row in enumerate(rows):
        if not row or _MISSING.intersection(name.casefold() for name in row):
            raise blame(index, "the label is missing")
        if numbered and not all(name.isdecimal() for name in row):
            raise blame(index, f"most labels are numbers, but {cells[index]!r} is not a class id")
    if all(len(row) > 1 and set(row) <= {"0", "1"} for row in rows):
        for index, row in enumerate(rows):
            if len(row) != len(rows[0]):
                raise blame(index, f"{len(row)} labels of 0 or 1, but the first has {len(rows[0])}")
        return labels_from_array(np.array(rows) == "1", "labels")

    spelt = {name.casefold(): name for row in reversed(rows) for name in row}
    keys = sorted(spelt, key=lambda key: (len(key) if key.isdecimal() else np.inf, key))
    columns = {key: column for column, key in enumerate(keys)}
    check_size("labels", (len(rows), len(keys)))
    matrix = np.zeros((len(rows), len(keys)), bool)
    for index, row in enumerate(rows):
        for name in row:
            if " " in name and all(word in columns for word in name.casefold().split()):
                raise blame(
                    index,
                    f"{name!r} could be one class or several: put ; between classes,"
                    " or _ inside a name",
                )
            matrix[index, columns[name.casefold()]] = True
    return Labels(matrix, [f"class {key}" if key.isdecimal() else spelt[key] for key in keys])


def _names_in(cell: str) -> list[str]:
    cell = unicodedata.normalize("NFKC", cell).strip()
    if cell[:1] + cell[-1:] in ("[]", "()", "{}"):
        cell = cell[1:-1]
    names = []
    for part in re.split(r"[,;|\n]", cell):
        name = " ".join(part.split()).strip("'\"")
        if all(map(_NUMBER.fullmatch, name.split())):
            names += [f"{float(number):.17g}" for number in name.split()]
        else:
            names.append(name)
    return names
