"""A CSV with a row per pair."""

from functools import partial
from pathlib import Path

from advfast.data.pairs.images import image_files, is_file
from advfast.data.pairs.labels import labels_from_text
from advfast.data.pairs.source import Source
from advfast.data.pairs.split import Blame, named_split
from advfast.data.table import read_table
from advfast.errors import InputError

COLUMNS = {
    "image": ("image", "images", "image_path", "img", "filename", "filepath", "file", "path"),
    "text": ("text", "texts", "caption", "captions", "sentence", "description", "tags"),
    "labels": ("labels", "label", "classes", "class", "categories", "category"),
    "split": ("split", "set", "subset", "partition"),
}


def read_csv(path: Path) -> Source:
    table = read_table(path, COLUMNS, optional=("labels", "split"))
    if not table.rows:
        raise InputError(f"{path} has no rows below its header")

    def blame(field: str) -> Blame:
        return lambda index, problem: table.error(table.rows[index][0], field, problem)

    cells = {field: [row[field] for _, row in table.rows] for field in table.headings}
    for field in ("image", "text"):
        if "" in cells[field]:
            raise blame(field)(cells[field].index(""), f"the {field} is missing")
    labels = labels_from_text(cells["labels"], blame("labels")) if "labels" in cells else None

    names = [name.replace("\\", "/") for name in cells["image"]]
    roots = path.parent, path.parent / "images"
    root = next((root for root in roots if is_file(root / names[0])), path.parent)
    images = image_files([root / name for name in names], blame("image"))

    parts = cells.get("split", [])
    own_split = partial(named_split, parts, blame("split")) if any(parts) else None
    return Source(images, cells["text"], labels, own_split)
