"""Class indices from indices, WordNet ids and ImageNet's class names."""

import difflib
import re
from collections import defaultdict
from functools import cache

from advfast.data.table import plain_name
from advfast.errors import InputError

IMAGENET_CLASSES = 1000


@cache
def _imagenet() -> tuple[list[str], dict[str, set[int]]]:
    """Each class's description, and the classes that each name may mean."""
    from timm.data import ImageNetInfo  # slow to import, and indices do not need it

    info = ImageNetInfo()
    descriptions = [info.index_to_description(index) for index in range(IMAGENET_CLASSES)]
    meanings = defaultdict(set)
    for index, description in enumerate(descriptions):
        for name in (info.index_to_label_name(index), description, *description.split(",")):
            meanings[plain_name(name)].add(index)
    return descriptions, dict(meanings)


def class_name(index: int, classes: int) -> str:
    return _imagenet()[0][index].split(",")[0] if classes == IMAGENET_CLASSES else f"class {index}"


def class_index(label: int | str, classes: int, *, first: int = 0) -> int:
    """The index of `label` among a model's `classes` outputs. Numbers count from `first`."""
    text = str(label).strip()
    # Not "1.000", which may be a thousand.
    if re.fullmatch(r"[+-]?\d+([.,]0{1,2}|(\.\d+)?[eE][+-]?\d+)?", text):
        number = float(text.replace(",", "."))
        if not (first <= number < first + classes and number.is_integer()):
            raise InputError(f"class {text} is outside {first} to {first + classes - 1}")
        return int(number) - first
    if classes != IMAGENET_CLASSES:
        raise InputError(f"{text!r} is not a class index, and a {classes}-class model has no names")
    descriptions, meanings = _imagenet()
    found = sorted(meanings.get(plain_name(text), ()))
    if len(found) == 1:
        return found[0]
    if found:
        options = "; ".join(f"{index} ({descriptions[index]})" for index in found)
        raise InputError(f"{text!r} names several classes, so give the index: {options}")
    near = difflib.get_close_matches(plain_name(text), meanings, n=1, cutoff=0.8)
    hint = f": did you mean {class_name(min(meanings[near[0]]), classes)!r}?" if near else ""
    raise InputError(f"{text!r} is not an ImageNet class index, wnid or name{hint}")
