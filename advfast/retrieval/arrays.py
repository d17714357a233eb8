"""Helpers that take NumPy arrays and tensors alike, and never import torch."""

import operator
import sys
from typing import Any, TypeAlias

import numpy as np

from advfast.errors import InputError

Array: TypeAlias = Any
"""A NumPy array or a torch tensor."""


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def kind(array: Array) -> str:
    """NumPy's letter for the kind of the elements."""
    dtype = array.dtype
    if isinstance(dtype, np.dtype):
        return dtype.kind
    if dtype.is_floating_point or dtype.is_complex:
        return "c" if dtype.is_complex else "f"
    return "b" if dtype == sys.modules["torch"].bool else "i" if dtype.is_signed else "u"


def as_array(value: Any, name: str) -> Array:
    """`value` as an array or a tensor of real numbers, without a copy where it is one."""
    try:
        array = value.detach() if is_tensor(value) else np.asarray(value)
    except ValueError as error:
        raise InputError(f"{name} are not a rectangular array: {error}") from None
    if kind(array) not in "biuf":
        raise InputError(
            f"{name} must be a dense array of real numbers, "
            f"not {type(value).__name__} of {array.dtype}"
        )
    return array


def to_numpy(array: Array) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else array.numpy(force=True)


def in_kind(result: Array, given: object) -> Array:
    """`result` as a tensor on the device of `given` if that is one, or else as a NumPy array."""
    if not is_tensor(given):
        return to_numpy(result)
    torch, device = sys.modules["torch"], given.device  # type: ignore[attr-defined]
    result = torch.from_numpy(result) if isinstance(result, np.ndarray) else result
    if device.type == "mps" and result.dtype == torch.float64:  # which it lacks
        result = result.float()
    return result.to(device)


def whole_number(value: Any, name: str, least: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise InputError(f"{name} must be a whole number, not {value!r}") from None
    if number < least:
        raise InputError(f"{name} must be at least {least}, not {number}")
    return number
