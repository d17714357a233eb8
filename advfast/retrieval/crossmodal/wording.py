"""Texts as strings or token ids: which of their words can be replaced, and by which."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from advfast.data.pairs.words import MAX_WORDS
from advfast.errors import InputError
from advfast.retrieval.crossmodal.inputs import Batch, Inputs, as_strings

_WORD = re.compile(r"([^\W_]+(?:['’][^\W_]+)*)")
FIXED = -1


@dataclass(frozen=True)
class Wording:
    """`words` may be put into a text. They are token ids if there is a `template`.

    That is a short training text, and `special` are the ids which always stay, such as padding.
    """

    words: list[Any]
    template: list[int] | None = None
    special: list[int] | None = None

    @property
    def text_input(self) -> str:
        return "tokens" if self.template else "strings"

    @cached_property
    def _columns(self) -> dict[Any, int]:
        columns = {word: column for column, word in enumerate(self.words)}
        return columns | dict.fromkeys(self.special or (), FIXED)

    def checked(self, texts: Any, device: torch.device) -> Batch:
        if not self.template:
            if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
                raise InputError("the queries must be a list of strings")
            return as_strings(texts)
        if not isinstance(texts, Tensor) or texts.dim() != 2 or texts.is_floating_point():
            raise InputError("the queries must be a tensor of (N, length) token ids")
        return texts.to(device, torch.int64)

    def pieces(self, x: Batch) -> list[list[Any]]:
        """Each text's tokens, or its words in turn with what lies between them."""
        return x.tolist() if self.template else list(map(_WORD.split, x))

    def columns(self, x: Batch) -> Tensor:
        """(N, pieces): each one's place in `words`, len(words) for another word, or `FIXED`."""
        texts, known, other = self.pieces(x), self._columns, len(self.words)
        found = np.full((len(texts), max(map(len, texts))), FIXED)
        for row, pieces in zip(found, texts, strict=True):
            if self.template:
                row[:] = [known.get(token, other) for token in pieces]
            else:
                row[1 : len(pieces) : 2] = [known.get(w.casefold(), other) for w in pieces[1::2]]
        return torch.from_numpy(found)

    def replaced(self, x: Batch, places: Tensor, columns: Tensor) -> Batch:
        """With words[columns] at `places` among the pieces. A place of `FIXED` changes nothing."""
        texts = self.pieces(x)
        for pieces, *chosen in zip(texts, places.tolist(), columns.tolist(), strict=True):
            for place, column in zip(*chosen, strict=True):
                if place != FIXED:
                    pieces[place] = self.words[column]
        return x.new_tensor(texts) if self.template else as_strings(map("".join, texts))

    def alone(self, columns: Iterable[int], device: torch.device) -> Batch:
        """For each of these words, a text that has no other."""
        words = [self.words[column] for column in columns]
        if not self.template:
            return as_strings(words)
        template = torch.tensor(self.template)
        stays = self.columns(template[None]) == FIXED
        return torch.where(stays, template, torch.tensor(words)[:, None]).to(device)

    def changes(self, clean: Batch, adversarial: Batch) -> list[list[dict[str, Any]]]:
        """Each text's replacements. Places count its words or tokens from 0."""
        step, found = 1 if self.template else 2, []
        for texts in zip(self.pieces(clean), self.pieces(adversarial), strict=True):
            both = enumerate(zip(*(text[step - 1 :: step] for text in texts), strict=True))
            found.append([{"place": i, "old": a, "new": b} for i, (a, b) in both if a != b])
        return found


def wording_of(inputs: Inputs) -> Wording:
    """From the training texts."""
    pairs = inputs.pairs
    if inputs.text_input == "strings":
        return _checked(Wording([word for word in pairs.vocabulary or () if _WORD.fullmatch(word)]))
    tokens = pairs.texts[pairs.train].astype(np.int64)
    ordered = np.sort(tokens, axis=1)
    ids, texts = np.unique(ordered[np.diff(ordered, prepend=-1) > 0], return_counts=True)
    # Start and end marks are in every text, and padding is what most texts end or begin with.
    special = {*ids[texts == len(tokens)].tolist(), *_padding(tokens)}
    commonest = ids[np.argsort(-texts, kind="stable")].tolist()
    words = [token for token in commonest if token not in special][:MAX_WORDS]
    lengths = (~np.isin(tokens, [*special])).sum(1)
    shortest = tokens[np.where(lengths > 0, lengths, tokens.shape[1] + 1).argmin()]
    return _checked(Wording(words, shortest.tolist(), sorted(special)))


def _padding(tokens: np.ndarray) -> Sequence[int]:
    """The id that is most often doubled at an end of a text, if that is common."""
    ends = [tokens[:, :2], tokens[:, -2:]]
    doubled = np.concatenate([end[end[:, 0] == end[:, -1], 0] for end in ends])
    ids, counts = np.unique(doubled, return_counts=True)
    return [int(ids[counts.argmax()])] if 4 * counts.max(initial=0) > len(tokens) else []


def _checked(wording: Wording) -> Wording:
    if not wording.words:
        raise InputError("the training texts have no words that could replace a query's")
    return wording
