"""MIRFLICKR as it is downloaded: imN.jpg, meta/tags/tagsN.txt and a list of ids per class."""

import re
from pathlib import Path

import numpy as np

from advfast.data.pairs.images import image_files
from advfast.data.pairs.labels import Labels
from advfast.data.pairs.source import Source, read_lines
from advfast.errors import InputError


def find_mirflickr(folder: Path) -> Path | None:
    """The folder of the images: this one, or one up to two levels below."""
    for depth in range(3):
        found = sorted(folder.glob("[!._]*/" * depth + "meta/tags"))
        if len(found) > 1:
            raise InputError(f"both {found[0]} and {found[1]} hold tags: give the folder of one")
        if found:
            return found[0].parents[1]
    return None


def read_mirflickr(folder: Path, root: Path) -> Source:
    """The images that have a class and a common tag, in order of id, as the field keeps them."""
    members = {path.stem: _ids_in(path) for path in _class_lists(folder, root)}
    common = root / "doc" / "common_tags.txt"
    vocabulary = None
    if common.is_file():  # a tag and its count on each line
        vocabulary = [line.split()[0] for line in read_lines(common) if line.strip()]
    known = set(vocabulary or ())

    captions = {}
    for number in sorted(set().union(*members.values())):
        tags = " ".join(read_lines(root / "meta" / "tags" / f"tags{number}.txt")).split()
        if known.intersection(tags) if known else tags:
            captions[number] = " ".join(tags)
    if not captions:
        raise InputError(f"no image in {root} has both a class and a tag")

    paths = [root / f"im{number}.jpg" for number in captions]
    labels = np.array([[number in ids for ids in members.values()] for number in captions])
    return Source(
        image_files(paths, lambda _, problem: InputError(problem)),
        list(captions.values()),
        Labels(labels, list(members)),
        vocabulary=vocabulary,
        tokenise=str.split,
    )


def _class_lists(folder: Path, root: Path) -> list[Path]:
    for place in (root, root.resolve().parent, folder):
        paths = sorted(place.glob("*[aA]nnotation*/**/[!.]*.txt"), key=lambda path: path.stem)
        if not paths and any(place.glob("*_r1.txt")):  # the archive was unpacked in place
            paths = sorted(place.glob("[!.]*.txt"), key=lambda path: path.stem)
        # The _r1 files are a stricter labelling of some of the same classes.
        paths = [path for path in paths if not re.fullmatch(r"(?i)readme|.*_r1", path.stem)]
        if len({path.parent for path in paths}) > 1:
            raise InputError(f"{place} holds several folders of annotations: keep one")
        if paths:
            return paths
    raise InputError(f"unpack mirflickr25k_annotations_v080, the lists of classes, beside {root}")


def _ids_in(path: Path) -> set[int]:
    lines = [line.strip() for line in read_lines(path)]
    for number, line in enumerate(lines, 1):
        if not re.fullmatch(r"\d{0,18}", line):
            raise InputError(f"{path}, line {number}: {line[:40]!r} is not an image number")
    return {int(line) for line in lines if line}
