"""CSV files as spreadsheets save them."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

from advfast.data.limits import check_text_file
from advfast.errors import InputError

_HEADER_WITHIN = 50  # rows


class NoHeader(InputError):
    """No row near the top has the headings that are needed."""


@dataclass(frozen=True)
class Table:
    path: Path
    headings: dict[str, str]  # field → its heading in the file
    rows: list[tuple[int, dict[str, str]]]  # row number as a spreadsheet shows it, field → cell

    def error(self, row: int, field: str, problem: str) -> InputError:
        return InputError(f"{self.path}, row {row}, column {self.headings[field]!r}: {problem}")


def plain_name(text: str) -> str:
    """Without case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", text).casefold())


def read_text(path: Path) -> str:
    check_text_file(path)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text: save it as CSV UTF-8") from None


def read_table(
    path: Path, columns: Mapping[str, Sequence[str]], optional: Sequence[str] = ()
) -> Table:
    """Read the fields in `columns`, each under the first of its headings that the file has.

    Cells may be separated by commas, semicolons, tabs or bars. Rows above the header, empty rows,
    repeats of the header and spaces around cells are ignored.
    """
    text = read_text(path)
    try:
        for separator in ",;\t|":
            reader = partial(
                csv.reader, io.StringIO(text), delimiter=separator, skipinitialspace=True
            )
            for number, header in enumerate(islice(reader(), _HEADER_WITHIN), 1):
                places = _find_columns(header, columns)
                if places.keys() >= columns.keys() - set(optional):
                    rows = _numbered(path, reader(strict=True), number)
                    return _table(path, header, places, rows)
    except csv.Error as error:
        raise InputError(f"{path} is not a CSV file: {error}") from None
    needed = (" or ".join(names) for field, names in columns.items() if field not in optional)
    raise NoHeader(f"{path} needs a UTF-8 header row with these columns: {'; '.join(needed)}")


def _numbered(
    path: Path, rows: Iterable[list[str]], number: int
) -> Iterator[tuple[int, list[str]]]:
    try:
        for row in rows:
            number += 1
            yield number, row
    except csv.Error as error:  # read loosely, an open quote would swallow the rows after it
        raise InputError(f"{path}, row {number + 1}: check its quotes ({error})") from None


def _find_columns(header: list[str], columns: Mapping[str, Sequence[str]]) -> dict[str, int]:
    present = [plain_name(cell) for cell in header]
    return {
        field: present.index(plain_name(name))
        for field, names in columns.items()
        for name in reversed(names)
        if plain_name(name) in present
    }


def _table(
    path: Path, header: list[str], places: dict[str, int], rows: Iterable[tuple[int, list[str]]]
) -> Table:
    present = [plain_name(cell) for cell in header]
    for place in places.values():
        if present.count(present[place]) > 1:
            raise InputError(f"{path} has two columns named {header[place].strip()!r}")
    table = Table(path, {field: header[place].strip() for field, place in places.items()}, [])
    for number, row in rows:
        if row == header or not any(cell.strip() for cell in row):
            continue
        if any(cell.strip() for cell in row[len(header) :]):
            raise InputError(
                f"{path}, row {number}: {len(row)} cells under {len(header)} headings;"
                " put quotes around cells that hold the separator"
            )
        row += [""] * (len(header) - len(row))
        table.rows.append((number, {field: row[place].strip() for field, place in places.items()}))
    return table
