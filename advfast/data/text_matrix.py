"""A matrix of numbers as text, as scripts and spreadsheets write it."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from advfast.data.limits import check_text_file
from advfast.errors import InputError

_SPELLINGS = {"−": "-", "true": "1", "false": "0", '"': ""}
_PADDING = " \t\r,;|"
_NUMBER = re.compile(r"[-+]?(\.?\d[\d.]*(e[-+]?\d+)?|nan|inf)")


def read_text_matrix(path: Path, *, bit_strings: bool = False) -> np.ndarray:
    """The rows of numbers, as uint8 if they all fit and float64 if not.

    Titles, headers, empty rows, comments and a column of row numbers are left out.
    With `bit_strings`, a row such as `0110` is four numbers.
    """
    check_text_file(path, "; save it as .npy")
    try:
        text = path.read_text(encoding="utf-8-sig").lower()
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text, nor named .npy, .npz or .mat") from None
    for spelling, plain in _SPELLINGS.items():
        text = text.replace(spelling, plain)
    lines = [line.partition("#")[0].rstrip(_PADDING) for line in text.split("\n")]
    del text

    start = next((n for n, line in enumerate(lines) if _is_data(line)), None)
    if start is None:
        raise InputError(f"{path} has no row of numbers")
    first = lines[start].strip()
    separator = next((mark for mark in ";|\t," if mark in first), None)
    spread = bit_strings and re.fullmatch("[01]{2,}", first)
    current = start

    def rows() -> Iterator[str]:
        nonlocal current
        for current in range(start, len(lines)):
            if line := lines[current].strip():
                # Beside another separator, a comma is the decimal mark.
                line = line if separator in (",", None) else line.replace(",", ".")
                yield " ".join(line) if spread else line

    try:
        matrix = np.loadtxt(rows(), delimiter=separator, ndmin=2)
    except ValueError as error:
        cause = re.sub(r" at row \d+|; use `usecols`.*", "", str(error))
        raise InputError(f"{path}, line {current + 1}: {cause}") from None

    if len(matrix) > 1 and _counts_up(matrix[0]):
        matrix = matrix[1:]
    if matrix.shape[1] > 1 and _counts_up(matrix[:, 0]):
        matrix = matrix[:, 1:]
    fits = matrix.min() >= 0 and matrix.max() <= 255 and (matrix == matrix.round()).all()
    return matrix.astype(np.uint8) if fits else matrix


def _is_data(line: str) -> bool:
    """Whether a line is mostly numbers, other than the column numbers of a header."""
    cells = re.split(r"[\s,;|]+", line.strip())
    numeric = [bool(_NUMBER.fullmatch(cell)) for cell in cells]
    if not numeric[0] and cells[1:] == [str(n) for n in range(len(cells) - 1)]:
        return False
    return 2 * sum(numeric) > len(cells)


def _counts_up(values: np.ndarray) -> bool:
    """Whether these are the row or column numbers that pandas and R write."""
    return len(values) > 2 and values[0] in (0, 1) and bool((np.diff(values) == 1).all())
