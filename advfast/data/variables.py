"""Names of variables that hold one role of one part of a split, such as `I_tr` or `query_L`."""

from collections.abc import Mapping, Sequence

from advfast.data.table import plain_name
from advfast.errors import InputError

PARTS = {
    "train": ("train", "training", "tr"),
    "database": ("database", "db", "retrieval", "gallery"),
    "query": ("query", "queries", "test", "testing", "te"),
}
VALIDATION = ("val", "valid", "validation", "dev")
ROLES = {
    "images": ("images", "image", "img", "i", "x"),
    "texts": ("texts", "text", "txt", "tags", "tag", "t", "y"),
    "labels": ("labels", "label", "lab", "l"),
}
_INITIALS = {"train": (), "database": ("r", "d"), "query": ("q",)}  # only in front: `id` is none


def split_variables(
    names: Sequence[str], roles: Mapping[str, Sequence[str]], where: object
) -> dict[str, dict[str, str]]:
    """part → role → the name of its variable, for the parts that have any."""
    meanings = {
        spelling: (part, role)
        for part, words in PARTS.items()
        for role, kinds in roles.items()
        for kind in kinds
        for spelling in [w + kind for w in words + _INITIALS[part]] + [kind + w for w in words]
    }
    found: dict[str, dict[str, str]] = {}
    for name in names:
        if meaning := meanings.get(plain_name(name)):
            part, role = meaning
            if other := found.setdefault(part, {}).get(role):
                raise InputError(f"{where}: both {other} and {name} could be the {part} {role}")
            found[part][role] = name
    return {part: found[part] for part in PARTS if part in found}
