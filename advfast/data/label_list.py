"""Lists of a name and a label on each line, such as Caffe's val.txt or DeepHash's database.txt."""

import re
from pathlib import Path

from advfast.data.table import NoHeader, Records, find_columns, read_sheet
from advfast.errors import InputError

COLUMNS = {
    "image": ("ImageId", "image", "filename", "file", "path", "name", "id"),
    "label": ("TrueLabel", "label", "class", "wnid", "PredictionString"),
}
WNID = re.compile(r"(?i)n\d{8}")
_INDEX = re.compile(r"[+-]?\d+([.,]\d+)?([eE][+-]?\d+)?")
_FILE = re.compile(r"(?i).\.(jpe?g|png|webp|bmp|tiff?|gif|ppm|avi|mp4|npy)$")


def name_length(cells: list[str]) -> int:
    """How many cells a leading file name takes up, or 0. A name may hold the separator."""
    return next((n for n, cell in enumerate(cells, 1) if _FILE.search(cell)), 0)


def label_column(header: list[str], width: int) -> int | None:
    """Where `header` puts the label among the `width` cells that follow a name, if anywhere."""
    # Beside other columns, `index` would be a row number.
    names = COLUMNS["label"] + (("index",) if width == 1 else ())
    return find_columns(header[1:], {"label": names}).get("label")


def read_label_list(path: Path, classes: int, no_header: NoHeader) -> Records:
    """The label is the column that a header names, or else a wnid, or else the first number."""
    sheet = read_sheet(path, _is_entry, comment=r"^[ \t]*#.*")
    problem = f"{no_header}; or else only lines of `name index`"
    if sheet is None:
        raise InputError(problem)
    entries = [(number, *_entry(cells, sheet.separator)) for number, cells in sheet.rows]
    first = entries[0][2]
    headings, column = {"image": "name", "label": "index"}, None
    for number, cells in sheet.above:
        # A title may stand above the list, but a header must say which numbers are labels.
        place = label_column(cells, len(first))
        if place is not None and find_columns(cells[:1], COLUMNS).keys() == {"image"}:
            headings, column = {"image": cells[0], "label": cells[1 + place]}, place
        elif len(cells) == 1 + len(first) or (len(cells) > 1 and sheet.separator != " "):
            line = sheet.separator.join(cells)
            raise InputError(f"{problem}, and row {number} is neither: {line[:80]!r}")

    one_hot = column is None and len(first) > 1 and all(_is_binary(e[2]) for e in entries)
    if column is None:
        column = next((n for n, cell in enumerate(first) if WNID.fullmatch(cell)), 0)
    table = Records(path, headings, [])
    for number, name, cells in entries:
        label = cells[column] if column < len(cells) else ""
        if one_hot:
            hot = [n for n, cell in enumerate(cells) if _number(cell)]
            if len(hot) != 1 or not 2 < len(cells) == classes:
                cause = f"{len(cells)} columns of 0 and 1 do not name one of {classes} classes"
                raise table.error(number, "label", f"{cause}: head the right column `label`")
            label = str(hot[0])
        table.rows.append((number, {"image": name, "label": label}))
    return table


def _entry(cells: list[str], separator: str) -> tuple[str, list[str]]:
    """A row's name, and the cells after it."""
    length = name_length(cells)
    if not length and separator == " ":  # with no suffix, a name runs up to a wnid or the last cell
        wnids = (n for n, cell in enumerate(cells) if n and WNID.fullmatch(cell))
        length = next(wnids, len(cells) - 1)
    return separator.join(cells[: length or 1]), cells[length or 1 :]


def _is_entry(cells: list[str], separator: str) -> bool:
    name, rest = _entry(cells, separator)
    if not (name and rest):
        return False
    return bool(_FILE.search(name) or _INDEX.fullmatch(rest[0]) or any(map(WNID.fullmatch, rest)))


def _number(cell: str) -> float | None:
    return float(cell.replace(",", ".")) if _INDEX.fullmatch(cell) else None


def _is_binary(cells: list[str]) -> bool:
    return all(_number(cell) in (0, 1) for cell in set(cells))
