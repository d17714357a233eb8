"""Tables as plain text, CSV, Markdown and LaTeX. Names stay text in each."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tabulate import tabulate

_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
    | {"±": r"$\pm$", "→": r"$\to$", "–": "--", "†": r"$\dagger$", "∞": r"$\infty$"}
)


def aligned(rows: Sequence[Sequence[str]], left: int = 1) -> str:
    """Columns with the first `left` flush left. Nothing is cut to fit, so no digit is lost."""
    return _rendered(rows, left, "simple")


def _rendered(rows: Sequence[Sequence[str]], left: int, form: str) -> str:
    sides = ["left" if index < left else "right" for index in range(len(rows[0]))]
    # A name such as "1e5" stays as it is.
    return tabulate(
        rows[1:], rows[0], form, disable_numparse=True, colalign=sides if rows[1:] else None
    )


@dataclass(frozen=True)
class Number:
    value: float
    form: str = ".1f"
    spread: float | None = None
    white_box: bool = False
    heat: float | None = None  # how far an attack got, from 0 to 1: the colour on a page
    too_weak: bool = False

    def __str__(self) -> str:
        spread = "" if self.spread is None else f" ± {self.spread:{self.form}}"
        return f"{self.value:{self.form}}{spread}{'*' * self.white_box}{'†' * self.too_weak}"


Cell = str | Number | None


@dataclass(frozen=True)
class Table:
    """The first `left` columns hold names, and the rest numbers."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    left: int = 1
    note: str = ""

    def strings(self) -> list[list[str]]:
        lines = [self.header, *self.rows]
        return [["–" if cell is None else _one_line(cell) for cell in line] for line in lines]

    def text(self) -> str:
        return f"{self.title}\n{aligned(self.strings(), self.left)}\n{self.note}".rstrip()

    def markdown(self) -> str:
        def escaped(text: str) -> str:
            return re.sub(r"([\\`*_\[\]<>|&~$#:@])", r"\\\1", _one_line(text))

        body = _rendered([list(map(escaped, line)) for line in self.strings()], self.left, "pipe")
        return f"### {escaped(self.title)}\n\n{body}\n\n{escaped(self.note)}\n"

    def latex(self) -> str:
        # tabulate's own escapes miss |, [ and Unicode.
        rows = [[cell.translate(_LATEX) for cell in line] for line in self.strings()]
        caption = _one_line(f"{self.title}. {self.note}").translate(_LATEX)
        body = _rendered(rows, self.left, "latex_raw")
        return f"\\begin{{table}}\n\\centering\n\\caption{{{caption}}}\n{body}\n\\end{{table}}\n"

    def csv(self) -> str:
        """Numbers stay numbers, so spreads and marks get columns of their own."""
        columns: list[list[Any]] = []
        for name, *cells in zip(self.header, *self.rows, strict=True):
            columns.append([name, *(getattr(cell, "value", cell) for cell in cells)])
            for extra, unset in (("spread", None), ("white_box", False), ("too_weak", False)):
                values = [getattr(cell, extra, unset) for cell in cells]
                if any(value is not unset for value in values):
                    columns.append([f"{name} {extra}", *values])
        rows = (map(_inert, line) for line in zip(*columns, strict=True))
        csv.writer(file := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC).writerows(rows)
        return file.getvalue()


def _one_line(cell: object) -> str:
    return " ".join(str(cell).split())


def _inert(cell: Any) -> Any:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe leads it."""
    return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[-=+@]", cell) else cell
