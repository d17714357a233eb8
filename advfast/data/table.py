"""The one reader of delimited text, as spreadsheets and scripts save it."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from advfast.data.limits import check_text_file
from advfast.errors import InputError

Row = tuple[int, list[str]]
"""A row's number, as a spreadsheet shows it, and its cells."""

_SEPARATORS = ";|\t, "  # first among equals; a comma beside another one is a decimal mark
_TOP = 50  # rows, which decide the separator


class NoHeader(InputError):
    """No row near the top has the headings that are needed."""


@dataclass(frozen=True)
class Sheet:
    separator: str
    above: list[Row]  # titles and headers
    rows: Iterator[Row]


@dataclass(frozen=True)
class Records:
    path: Path
    headings: dict[str, str]  # field → its heading in the file
    rows: list[tuple[int, dict[str, str]]]  # row number, field → cell

    def error(self, row: int, field: str, problem: str) -> InputError:
        return InputError(f"{self.path}, row {row}, column {self.headings[field]!r}: {problem}")


def plain_name(text: str) -> str:
    """`text` without case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", text).casefold())


def read_sheet(
    path: Path,
    fits: Callable[[list[str], str], bool],
    *,
    separators: str = _SEPARATORS,
    comment: str | None = None,
    advice: str = "",
) -> Sheet | None:
    """The rows from the first that `fits(cells, separator)`, or None if none near the top does.

    The separator is the one under which most rows fit. Empty rows, empty cells at the end of a
    row, spaces around cells and matches of the pattern `comment` are left out. `advice` ends the
    message for a file that is too large, or is not text.
    """
    check_text_file(path, advice)
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text{advice or ': save it as CSV UTF-8'}") from None
    if comment and "#" in text:
        text = re.sub(comment, "", text, flags=re.MULTILINE)
    stream = io.StringIO(text)
    del text

    def rows(separator: str, strict: bool) -> Iterator[Row]:
        stream.seek(0)
        lines = (line.replace("\t", " ") for line in stream) if separator == " " else stream
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
        number = 0
        try:
            for number, row in enumerate(reader, 1):
                cells = list(map(str.strip, row))
                while cells and not cells[-1]:
                    cells.pop()
                if cells:
                    yield number, cells
        except csv.Error as error:
            if strict:  # or else an open quote would swallow the rows after it
                raise InputError(f"{path}, row {number + 1}: check its quotes ({error})") from None

    tops = {mark: list(islice(rows(mark, False), _TOP)) for mark in separators}
    fitting = {mark: [row for row in top if fits(row[1], mark)] for mark, top in tops.items()}
    separator = max(
        separators,
        key=lambda mark: (sum(len(cells) > 1 for _, cells in fitting[mark]), len(fitting[mark])),
    )
    if not fitting[separator]:
        return None
    start = tops[separator].index(fitting[separator][0])
    return Sheet(separator, tops[separator][:start], islice(rows(separator, True), start, None))


def find_columns(header: list[str], columns: Mapping[str, Sequence[str]]) -> dict[str, int]:
    """The place of each field that `header` has, under the first of its headings."""
    present = [plain_name(cell) for cell in header]
    return {
        field: present.index(plain_name(name))
        for field, names in columns.items()
        for name in reversed(names)
        if plain_name(name) in present
    }


def read_table(
    path: Path, columns: Mapping[str, Sequence[str]], optional: Sequence[str] = ()
) -> Records:
    """The fields in `columns`, from the rows below a header. Repeats of the header are left out."""
    needed = [field for field in columns if field not in optional]

    def is_header(cells: list[str], _: str) -> bool:
        return find_columns(cells, columns).keys() >= set(needed)

    sheet = read_sheet(path, is_header, separators=",;\t|")  # names and captions hold spaces
    if sheet is None:
        listing = "; ".join(" or ".join(columns[field]) for field in needed)
        raise NoHeader(f"{path} needs a UTF-8 header row with these columns: {listing}")
    _, header = next(sheet.rows)
    places, present = find_columns(header, columns), [plain_name(cell) for cell in header]
    for place in places.values():
        if present.count(present[place]) > 1:
            raise InputError(f"{path} has two columns named {header[place]!r}")
    table = Records(path, {field: header[place] for field, place in places.items()}, [])
    for number, cells in sheet.rows:
        if len(cells) > len(header):
            raise InputError(
                f"{path}, row {number}: {len(cells)} cells under {len(header)} headings;"
                " put quotes around cells that hold the separator"
            )
        if cells != header:
            cells += [""] * (len(header) - len(cells))
            table.rows.append((number, {field: cells[place] for field, place in places.items()}))
    return table
