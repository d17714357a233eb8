"""Which pairs train a model, which are searched and which are the queries."""

import hashlib
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from advfast.data.table import plain_name
from advfast.data.variables import PARTS, VALIDATION
from advfast.errors import InputError

# Query, train and database sizes from Table 2 of the ReGeNet paper.
PRESETS = {"flickr25k": (1_000, 5_000, 14_015), "nuswide": (2_100, 5_000, 183_321)}
# The paper's NUS-WIDE has 190,421 pairs, and the field's files 195,834.
_PRESET_BY_COUNT = {20_015: "flickr25k", 190_421: "nuswide", 195_834: "nuswide"}
_MOST_QUERIES = 2_000
_MOST_TRAINING = 10_000

_SPELLINGS = PARTS | {"unused": ("unused", *VALIDATION)}
_PART_OF = {spelling: part for part, spellings in _SPELLINGS.items() for spelling in spellings}

Blame = Callable[[int, str], InputError]
"""(row, problem) → an error that says where in the user's data that row is."""


class Split(NamedTuple):
    train: np.ndarray
    database: np.ndarray
    query: np.ndarray


def named_split(names: Sequence[str], blame: Blame) -> Split:
    """The split in which each row names its own part."""
    rows: dict[str, list[int]] = {part: [] for part in _SPELLINGS}
    for row, name in enumerate(names):
        parts = {_PART_OF.get(plain_name(word), "") for word in re.split("[,;|+]", name)}
        if "" in parts or (len(parts) > 1 and parts != {"train", "database"}):
            raise blame(row, f"{name!r} is not train, database, train+database, query or unused")
        for part in parts:
            rows[part].append(row)
    train, database = rows["train"] or rows["database"], rows["database"] or rows["train"]
    if not train or not rows["query"]:
        raise InputError(
            f"the split names no {'query (or test)' if train else 'train'} rows: mark some,"
            " or give a split of QUERY,TRAIN counts"
        )
    return Split(*(np.array(part, np.int64) for part in (train, database, rows["query"])))


def seeded_split(count: int, split: str | None, seed: int) -> Split:
    """Queries, then training rows, from the front of one shuffle; the database from its back.

    So the database holds training rows only where it is too large to avoid them.
    """
    query, train, database = _sizes(count, split or _PRESET_BY_COUNT.get(count))
    if min(query, train, database) < 1 or query + max(train, database) > count:
        raise InputError(
            f"cannot split {count:,} pairs into {query:,} queries and, apart from them,"
            f" {train:,} training and {max(database, 0):,} database rows"
        )
    # NumPy's shuffles may change between its versions, and a stored model holds only the seed.
    keys = hashlib.shake_256(f"advfast split {seed:d}".encode()).digest(8 * count)
    order = np.argsort(np.frombuffer(keys, "<u8"), kind="stable").astype(np.int64)
    parts = order[query : query + train], order[count - database :], order[:query]
    return Split(*map(np.sort, parts))


def _sizes(count: int, split: str | None) -> tuple[int, int, int]:
    if split is None:
        query = min(max(count // 5, 1), _MOST_QUERIES)
        return query, min(count - query, _MOST_TRAINING), count - query
    if preset := PRESETS.get(plain_name(split).removeprefix("mir")):
        return preset
    if not re.fullmatch(r"(0|[1-9]\d{0,11})(,(0|[1-9]\d{0,11})){1,2}", split.replace(" ", "")):
        raise InputError(
            f"the split must be {', '.join(PRESETS)} or counts QUERY,TRAIN[,DATABASE]"
            f" such as 200,800, not {split!r}"
        )
    query, train, *database = map(int, split.replace(" ", "").split(","))
    return query, train, database[0] if database else count - query
