"""Pairs as a reader returns them, before a split and a vocabulary are chosen."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from advfast.data.limits import check_text_file
from advfast.data.pairs.labels import Labels
from advfast.data.pairs.split import Blame, Split
from advfast.data.pairs.words import Tokenise, words_in
from advfast.errors import InputError


@dataclass(frozen=True)
class Source:
    images: Any  # (N, D) features, or read(row, size) with a length
    texts: list[str] | np.ndarray
    labels: Labels | None
    own_split: Callable[[], Split] | None = None  # checked only if it is used
    vocabulary: list[str] | None = None
    tokenise: Tokenise = words_in
    may_repeat: bool = False  # rows may occur twice, so only `own_split` is safe


def blame_row(name: str) -> Blame:
    return lambda row, problem: InputError(f"{name}, row {row} (from 0): {problem}")


def read_lines(path: Path) -> list[str]:
    check_text_file(path)
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return list(file)  # splitlines would also cut a caption at a Unicode separator
