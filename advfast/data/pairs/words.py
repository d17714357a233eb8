"""Captions as bags of words."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from advfast.data.limits import check_size
from advfast.errors import InputError

MAX_WORDS = 2_000
_FEW_CAPTIONS = 100  # among fewer, a word that occurs once still counts

_STOP_WORDS = frozenset(
    re.findall(
        r"\w+",
        "a an and are as at be been being but by for from has have he her his in into is it its of"
        " on or s she that the their them there these they this those to was were which while who"
        " with",
    )
)

Tokenise = Callable[[str], Iterable[str]]


def words_in(caption: str) -> list[str]:
    return re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", caption).casefold())


def choose_vocabulary(captions: Sequence[str], tokenise: Tokenise) -> list[str]:
    """The words in most captions, commonest first and alphabetical among equals."""
    uses = Counter(word for caption in captions for word in set(tokenise(caption)) - _STOP_WORDS)
    least = 1 if len(captions) < _FEW_CAPTIONS else 2
    ranked = sorted((-count, word) for word, count in uses.items() if count >= least)
    if not ranked:
        raise InputError(f"no word occurs in {least} or more of the training texts")
    return [word for _, word in ranked[:MAX_WORDS]]


def bags_of_words(
    captions: Sequence[str], vocabulary: Sequence[str], tokenise: Tokenise
) -> np.ndarray:
    """(N, V) uint8: whether each caption holds each word."""
    columns = {word: column for column, word in enumerate(vocabulary)}
    if len(columns) < len(vocabulary):
        raise InputError(f"the vocabulary repeats {Counter(vocabulary).most_common(1)[0][0]!r}")
    check_size("the bag of words", (len(captions), len(columns)))
    bags = np.zeros((len(captions), len(columns)), np.uint8)
    for bag, caption in zip(bags, captions, strict=True):
        bag[[columns[word] for word in tokenise(caption) if word in columns]] = 1
    if not bags.any():
        raise InputError("no word of the vocabulary occurs in the texts")
    return bags
