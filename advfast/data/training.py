"""Batches for training: decoded once, with a stand-in for each unreadable image."""

import os
import random
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor

from advfast.data.cache import ImageCache
from advfast.data.images import ImageFiles, UnreadableImage
from advfast.data.loader import (
    Picture,
    Read,
    ahead,
    attempt,
    decoding_threads,
    stacked,
    warn_skipped,
)
from advfast.errors import InputError
from advfast.shapes import Shape, Size

DECODERS = ("auto", "pillow", "dali")
_SAMPLE = 100  # images that decide whether most are unreadable, and tries at a stand-in

_Outcome = Picture | UnreadableImage


def pick_decoder(device: torch.device, decoder: str = "auto") -> str:
    """For "auto", DALI on a GPU where it is installed."""
    if decoder not in DECODERS:
        raise InputError(f"the decoder must be one of {', '.join(DECODERS)}, not {decoder!r}")
    installed = find_spec("nvidia") and find_spec("nvidia.dali")
    if decoder == "dali" and not installed:
        raise InputError("DALI is not installed: pip install 'advfast[dali]'")
    if decoder == "auto":
        return "dali" if installed and device.type == "cuda" else "pillow"
    return decoder


class TrainingImages:
    """The images read(row, size) of `rows`, which may be a count. Indices are places in `rows`.

    >>> images = TrainingImages(folder.read, len(folder), 224, device)
    >>> for indices, pixels in images.batches(shuffled(len(folder), 16, seed)):
    ...     step(pixels / 255, labels[indices])

    `skipped` has the reason for each unreadable index that a batch has asked for so far.
    """

    def __init__(
        self,
        read: Read,
        rows: int | Sequence[int] | np.ndarray,
        size: Size | Shape,
        device: str | torch.device = "cpu",
        *,
        decoder: str = "auto",
        cache: bool = True,
    ) -> None:
        self._read, self._size = read, size
        self._rows = range(rows) if isinstance(rows, int) else rows
        self._device = torch.empty(0, device=device).device  # with its number, for other threads
        # Only CUDA may be called from a second thread.
        self._staging = self._device if self._device.type == "cuda" else torch.device("cpu")
        self.decoder = pick_decoder(self._device, decoder)
        self._dali = None
        channels, height, width = Shape.of(size)
        if not (
            isinstance(read, ImageFiles) and (read.fit, channels, height) == ("crop", 3, width)
        ):
            self.decoder = "pillow"
        elif self.decoder == "dali":
            from advfast.data.dali import DaliDecoder

            self._dali = DaliDecoder(read, width, self._staging)
        self._cache = ImageCache(len(self._rows) if cache else 0, size, self._staging)
        self._unreadable: dict[int, tuple[int, UnreadableImage]] = {}  # with the file's stamp
        self._sampled = False
        # Only the one worker touches the cache. The threads end when the loader is collected.
        self._worker, self._pool = ThreadPoolExecutor(1), ThreadPoolExecutor(decoding_threads())
        self.skipped: dict[int, str] = {}

    def batches(self, order: Iterable[Iterable[int]]) -> Iterator[tuple[list[int], Tensor]]:
        """For each batch, the indices really used and their channels-last uint8 pixels.

        `order` is read a few batches ahead. Further calls share the cache.
        """
        started = (self._worker.submit(self._batch, list(map(int, batch))) for batch in order)
        for future in ahead(started):
            indices, pixels, errors = future.result()
            for index, error in errors.items():
                if index not in self.skipped:
                    self.skipped[index] = str(error)
                    warn_skipped(error)
            yield indices, pixels.to(self._device)

    def _batch(self, asked: list[int]) -> tuple[list[int], Tensor, dict[int, UnreadableImage]]:
        found = self._fetch(asked)
        errors = {i: error for i, error in found.items() if isinstance(error, UnreadableImage)}
        if errors and not self._sampled:
            self._check_most_readable()
        used = [self._stand_in(index, found) if index in errors else index for index in asked]
        pixels = stacked([found[index] for index in used], self._staging)
        self._cache.trim()
        return used, pixels, errors

    def _stand_in(self, index: int, found: dict[int, _Outcome]) -> int:
        """The first readable image of a random sequence that the index seeds."""
        draws = random.Random(index)
        for _ in range(_SAMPLE):
            other = int(draws.random() * len(self._rows))  # randrange may change with Python
            if other not in found:
                found |= self._fetch([other])
            if not isinstance(found[other], UnreadableImage):
                return other
        raise InputError(f"the images can no longer be read: {found[index]}")

    def _check_most_readable(self) -> None:
        """By a fixed sample, so that every rank and every resumed run decides alike."""
        count = len(self._rows)
        sample = random.Random(0).sample(range(count), min(count, _SAMPLE))
        errors = [e for e in self._fetch(sample).values() if isinstance(e, UnreadableImage)]
        if 2 * len(errors) > len(sample):
            raise InputError(
                f"most images are unreadable, {len(errors)} of the {len(sample)} tried: {errors[0]}"
            )
        self._sampled = True

    def _fetch(self, indices: list[int]) -> dict[int, _Outcome]:
        found: dict[int, _Outcome] = {}
        stamps = {index: self._stamp(index) for index in indices}
        for index, stamp in stamps.items():
            if (image := self._cache.get(index, stamp)) is not None:
                found[index] = image
            elif index in self._unreadable and self._unreadable[index][0] == stamp:
                found[index] = self._unreadable[index][1]
        new = [index for index in stamps if index not in found]
        decoded = self._decode([int(self._rows[index]) for index in new])
        for index, outcome in zip(new, decoded, strict=True):
            found[index] = outcome
            if isinstance(outcome, UnreadableImage):
                self._unreadable[index] = stamps[index], outcome
            else:
                self._cache.put(index, stamps[index], outcome)
        return found

    def _stamp(self, index: int) -> int:
        """Changes with the file. Taken before the read, so that a change during it is seen."""
        if not isinstance(self._read, ImageFiles):
            return 0
        try:
            status = os.stat(self._read.path(self._rows[index]))
        except OSError:
            return 0
        return hash((status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))

    def _decode(self, rows: list[int]) -> list[_Outcome]:
        found: dict[int, _Outcome] = {**self._dali(rows, self._pool)} if self._dali else {}
        rest = [row for row in rows if row not in found]
        decoded = self._pool.map(partial(attempt, self._read, self._size), rest)
        found |= zip(rest, decoded, strict=True)
        return [found[row] for row in rows]
