"""The C++ extension, with its SIMD level capped by `ADVFAST_SIMD`."""

import os

from advfast import _C as extension
from advfast.errors import InputError

__all__ = ["LEVELS", "cap_simd", "extension", "simd_level"]

LEVELS = ("portable", "avx2", "avx512")


def simd_level() -> str:
    """The level that the CPU kernels run at."""
    return LEVELS[extension.level()]


def cap_simd(level: str) -> None:
    """Run the CPU kernels at `level`, or at the CPU's best if that is lower."""
    if level.lower() not in LEVELS:
        raise InputError(f"SIMD level must be one of {', '.join(LEVELS)}, not {level!r}")
    extension.cap_level(LEVELS.index(level.lower()))


cap_simd(os.environ.get("ADVFAST_SIMD") or LEVELS[-1])
