"""The C++ extension, with its SIMD level capped by `ADVFAST_SIMD`."""

import ctypes
import importlib.util
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from advfast.errors import InputError


def _load_torchs_openmp() -> None:
    """The extension then shares it, even before torch is imported or where the system has none."""
    torch = importlib.util.find_spec("torch")
    if torch and torch.origin:
        library = Path(torch.origin).parent / "lib" / "libgomp.so.1"
        if library.exists():
            ctypes.CDLL(str(library))


_load_torchs_openmp()

from advfast import _C as extension  # noqa: E402

__all__ = ["LEVELS", "cap_simd", "extension", "on_live_threads", "simd_level"]

T = TypeVar("T")

LEVELS = ("portable", "avx2", "avx512")


def simd_level() -> str:
    """The level that the CPU kernels run at."""
    return LEVELS[extension.level()]


def cap_simd(level: str) -> None:
    """Run the CPU kernels at `level`, or at the CPU's best if that is lower."""
    if level.lower() not in LEVELS:
        raise InputError(f"SIMD level must be one of {', '.join(LEVELS)}, not {level!r}")
    extension.cap_level(LEVELS.index(level.lower()))


def on_live_threads(torch_call: Callable[[], T]) -> T:
    """Make a call that may use OpenMP, even if a fork took its threads; see csrc/parallel.cpp."""
    if not extension.may_have_lost_threads():
        return torch_call()
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as new_thread:
        return new_thread.submit(torch_call).result()


cap_simd(os.environ.get("ADVFAST_SIMD") or LEVELS[-1])
