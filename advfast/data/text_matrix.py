"""Codes or labels as text, with a row per item."""

import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Literal

import numpy as np

from advfast.data.label_list import WNID, label_column, name_length
from advfast.data.table import Row, read_sheet
from advfast.errors import InputError

Content = Literal["codes", "packed", "labels"]

_SPELLINGS = {"−": "-", "true": "1", "false": "0", ",": "."}
_NUMBER = re.compile(r"[-+]?(\.?\d[\d.]*(e[-+]?\d+)?|nan|inf)")
_COMMENT = r"#(?!N/A|[A-Z/0]+[!?]).*"  # but not a spreadsheet's error, such as #DIV/0!
_JOINT = "\x1f"  # which no cell holds


def read_text_matrix(path: Path, content: Content = "labels") -> np.ndarray:
    """The rows of numbers, without titles, headers, comments, row numbers or leading file names.

    Among "codes", `0110` is four bits. One "packed" integer a row is read exactly, as uint64.
    After a file name, "labels" are multi-hot, or else a class id or wnid and further columns.
    Other matrices are uint8 where every value fits, and float64 if not.
    """
    sheet = read_sheet(path, _is_data, comment=_COMMENT, advice="; save it as .npy")
    if sheet is None:
        raise InputError(f"{path} has no row of numbers")
    top = next(sheet.rows)
    rows, number = chain([top], sheet.rows), top[0]
    named = name_length(top[1])
    first = top[1][named:]
    bit_strings = content == "codes" and re.fullmatch("[01]{2,}", _JOINT.join(first))

    def lines() -> Iterator[str]:
        nonlocal number
        for number, cells in rows:  # noqa: B007
            if named:
                cells = [c[1:] if WNID.fullmatch(c) else c for c in cells[name_length(cells) :]]
            yield _plain(_JOINT.join("".join(cells) if bit_strings else cells)) or "nothing"

    try:
        if content == "packed" and len(first) == 1:
            return np.array([[_word(line)] for line in lines()], np.uint64)
        matrix = np.loadtxt(lines(), delimiter=_JOINT, comments=None, ndmin=2)
    except ValueError as error:
        cause = re.sub(r" at row \d+|; use `usecols`.*", "", str(error))
        raise InputError(f"{path}, line {number}: {cause}") from None

    if not named:
        matrix = matrix[1:] if len(matrix) > 1 and _counts_up(matrix[0]) else matrix
        matrix = matrix[:, 1:] if matrix.shape[1] > 1 and _counts_up(matrix[:, 0]) else matrix
    elif content == "labels" and len(first) > 1:
        matrix = _without_further_columns(path, matrix, first, sheet.above)
    fits = matrix.min() >= 0 and matrix.max() <= 255 and (matrix == matrix.round()).all()
    return matrix.astype(np.uint8) if fits else matrix


def _without_further_columns(
    path: Path, matrix: np.ndarray, first: list[str], above: list[Row]
) -> np.ndarray:
    headers = [cells for _, cells in above if len(cells) == 1 + len(first)]
    column = label_column(headers[-1], len(first)) if headers else None
    if column is None and np.isin(matrix, (-1, 0, 1)).all():
        return matrix
    if column is None and headers:
        raise InputError(f"{path} has several columns of numbers: head the right one `label`")
    if column is None:
        column = next((n for n, cell in enumerate(first) if WNID.fullmatch(cell)), 0)
        if matrix.shape[1] > 2 and np.isin(matrix[:, column : column + 2], (0, 1)).all():
            return matrix  # multi-hot with a mistake, which the index names
    return matrix[:, [column]]


def _plain(text: str) -> str:
    text = text.lower()
    for spelling, plain in _SPELLINGS.items():
        text = text.replace(spelling, plain)
    return text


def _word(text: str) -> int:
    """A hash as 64 bits. A float has lost the low bits of a large one."""
    value = int(text) if re.fullmatch(r"[-+]?\d+", text) else float(text)
    low, high = (-(2**63), 2**64) if isinstance(value, int) else (0, 2**16)
    if not low <= value < high or value % 1:
        raise ValueError(f"{text!r} is not a 64-bit integer with all its digits")
    return int(value) % 2**64


def _is_data(cells: list[str], _: str) -> bool:
    """Whether a row is mostly numbers, other than the column numbers of a header."""
    if named := name_length(cells):
        cells = [cell[1:] if WNID.fullmatch(cell) else cell for cell in cells[named:]]
    numeric = [bool(_NUMBER.fullmatch(_plain(cell))) for cell in cells]
    if cells and not numeric[0] and cells[1:] == [str(n) for n in range(len(cells) - 1)]:
        return False
    return 2 * sum(numeric) > len(cells)


def _counts_up(values: np.ndarray) -> bool:
    """Whether these are the row or column numbers that pandas and R write."""
    return len(values) > 2 and values[0] in (0, 1) and bool((np.diff(values) == 1).all())
