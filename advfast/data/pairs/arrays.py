"""Checked matrices, from arrays in memory or on disk."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from advfast.data.limits import check_size
from advfast.errors import InputError

_BLOCK = 1 << 23  # elements


def check_numbers(array: Any, name: str) -> None:
    if array.dtype.kind not in "biuf" or 0 in array.shape:
        raise InputError(f"{name} must hold numbers, but is {array.dtype} of shape {array.shape}")


def along(axis: int, index: int | slice) -> tuple[int | slice, ...]:
    return (*[slice(None)] * axis, index)


def blocks(shape: tuple[int, ...], axis: int) -> Iterator[tuple[int | slice, ...]]:
    """Indices that cut an array along `axis` into pieces small enough to convert."""
    step = max(_BLOCK * shape[axis] // math.prod(shape), 1)
    return (along(axis, slice(start, start + step)) for start in range(0, shape[axis], step))


def read_matrix(array: Any, name: str, item_axis: int = 0) -> np.ndarray:
    """A row per item: uint8 if every value is 0 or 1, and float32 if not."""
    check_numbers(array, name)
    if array.ndim != 2:
        raise InputError(f"{name} must be a matrix, but has shape {array.shape}")
    check_size(name, array.shape)
    turn = np.transpose if item_axis else np.asarray
    matrix: np.ndarray = np.zeros(array.shape[:: -1 if item_axis else 1], np.uint8)
    by_rows = isinstance(array, np.ndarray) and array.flags.c_contiguous  # MATLAB stores columns
    for index in blocks(array.shape, 0 if by_rows else 1):
        block = array[index]
        if matrix.dtype == np.uint8 and ((block != 0) & (block != 1)).any():
            matrix = matrix.astype(np.float32)
        with np.errstate(over="ignore"):
            turn(matrix)[index] = block
    if matrix.dtype == np.float32 and not np.isfinite([matrix.min(), matrix.max()]).all():
        raise bad_cell(matrix, ~np.isfinite(matrix), name, "a finite float32")
    return matrix


def bad_cell(matrix: np.ndarray, bad: np.ndarray, name: str, expected: str) -> InputError:
    row, column = np.unravel_index(bad.argmax(), bad.shape)
    return InputError(
        f"{name}, row {row}, column {column} (from 0): {matrix[row, column]:g} is not {expected}"
    )
