"""`Pairs`, from arrays or from any of the layouts of files."""

import hashlib
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from advfast.data.images import ImageFiles
from advfast.data.limits import refuse_pickle
from advfast.data.pairs.arrays import read_matrix
from advfast.data.pairs.csv_file import read_csv
from advfast.data.pairs.images import image_files, images_from_array
from advfast.data.pairs.labels import Labels, labels_from_array, labels_from_text
from advfast.data.pairs.mirflickr import find_mirflickr, read_mirflickr
from advfast.data.pairs.source import Source, blame_row
from advfast.data.pairs.split import Split, named_split, seeded_split
from advfast.data.pairs.words import bags_of_words, choose_vocabulary
from advfast.errors import InputError

_ARCHIVES = (".mat", ".npz", ".npy")


@dataclass(frozen=True, eq=False)
class Pairs:
    """N pairs. Exactly one of `read_image` and `image_features` is set."""

    texts: np.ndarray
    """(N, V): uint8 for a bag of words of 0 and 1, and float32 for any other values."""
    labels: np.ndarray
    """(N, C) bool. Without labels C is 0, and a query's one relevant item is its own pair."""
    train: np.ndarray
    database: np.ndarray
    query: np.ndarray
    """Increasing int64 row numbers, like `train` and `database`. With labels it is disjoint from
    both; without, it is part of the database."""
    classes: list[str]
    vocabulary: list[str] | None = field(repr=False)
    read_image: Callable[[int, int], np.ndarray] | None
    """(row, size) → (size, size, 3) uint8. Threads may call it at once."""
    image_features: np.ndarray | None
    """(N, D) float32."""
    captions: list[str] | None = field(repr=False)
    split: dict[str, Any] = field(default_factory=dict, repr=False)
    """The keywords `split` and `seed` that chose the rows."""

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def bag_of_words(self) -> bool:
        return self.texts.dtype == np.uint8

    @cached_property
    def relevance(self) -> np.ndarray:
        """The labels, or else an (N,) id: the first row that has the same image file."""
        if self.classes:
            return self.labels
        if not isinstance(self.read_image, ImageFiles):
            return np.arange(len(self))
        first: dict[str, int] = {}
        return np.array([first.setdefault(x, row) for row, x in enumerate(self.read_image.names)])

    def fingerprint(self) -> str:
        """A short hash of the labels, the texts and the split. It does not cover the images."""
        digest = hashlib.sha256()
        for array in (self.labels, self.texts, self.train, self.database, self.query):
            digest.update(repr(array.shape).encode())
            content = np.packbits(array) if array.itemsize == 1 else np.ascontiguousarray(array)
            digest.update(content.data)
        return digest.hexdigest()[:16]

    @staticmethod
    def from_arrays(
        images: Any,
        texts: Any,
        labels: Any = None,
        *,
        split: str | Sequence[str] | None = None,
        seed: int = 0,
        vocabulary: Sequence[str] | None = None,
        classes: Sequence[str] | None = None,
    ) -> "Pairs":
        """Pairs from arrays, CPU tensors or lists, each with the items on its first axis.

        Args:
            images: (N, H, W, 3) or (N, 3, H, W) pixels, 0 to 255 or floats from 0 to 1;
                (N, D) features; or N file paths.
            texts: (N, V) bags of words, features or padded token ids, or N strings.
            labels: N class ids, an (N, C) multi-hot matrix, or N strings such as "cat; dog".
            split: as for `load_pairs`, or each row's "train", "database" or "query".
            vocabulary: the words to look for in strings, or the names of the columns of `texts`.
            classes: the names of the ids from 0, or of the columns of `labels`.
        """
        if not callable(images):
            images = _strings_or_array(images, "images")
            images = (
                image_files([Path(name) for name in images], blame_row("images"))
                if isinstance(images, list)
                else images_from_array(images, "images")
            )
        texts = _strings_or_array(texts, "texts")
        own_split = None
        if split is not None and not isinstance(split, str):
            parts, split = [str(part) for part in split], None
            if len(parts) != len(texts):
                raise InputError(f"the split names {len(parts):,} rows of {len(texts):,}")
            own_split = partial(named_split, parts, blame_row("split"))
        texts = texts if isinstance(texts, list) else read_matrix(texts, "texts")
        source = Source(images, texts, _labels(labels, classes), own_split)
        return _assemble(source, split, seed, vocabulary)


def _labels(labels: Any, classes: Sequence[str] | None) -> Labels | None:
    if labels is None:
        if classes is not None:
            raise InputError("there are classes, but no labels")
        return None
    labels = _strings_or_array(labels, "labels")
    if not isinstance(labels, list):
        return labels_from_array(labels, "labels", None if classes is None else list(classes))
    if classes is not None:
        raise InputError("the labels are names already, so give no classes")
    return labels_from_text(labels, blame_row("labels"))


def load_pairs(
    path: Any,
    *,
    split: str | None = None,
    seed: int = 0,
    vocabulary: Sequence[str] | None = None,
) -> Pairs:
    """Read a CSV, a .mat or .npz file, or a folder of those or of raw MIRFLICKR.

    A Dataset of (image, text, label) tuples, or of such dicts, may stand for the path.

    Args:
        split: "flickr25k", "nuswide" or counts "QUERY,TRAIN[,DATABASE]". By default, the file's
            own split, else the preset for its number of rows, else a fifth as queries.
        seed: shuffles the rows, except for a file's own split.
        vocabulary: the words to look for, in place of those of the training texts.
    """
    if isinstance(path, str | os.PathLike):
        return _assemble(_read(Path(path)), split, seed, vocabulary)
    from advfast.data.pairs.samples import read_samples  # it builds on the classifiers' sources

    found = read_samples(path)
    return Pairs.from_arrays(
        found["image"], found["text"], found.get("labels"), split=split or found.get("split"),
        seed=seed, vocabulary=vocabulary,
    )  # fmt: skip


def _read(path: Path) -> Source:
    if not path.exists():
        raise InputError(f"there is no file or folder {path}")
    if path.is_dir():
        return _read_folder(path)
    refuse_pickle(path)
    return _read_archives(path, [path]) if path.suffix.lower() in _ARCHIVES else read_csv(path)


def _read_folder(folder: Path) -> Source:
    if tables := _files(folder, "", (".csv", ".tsv")):
        tables = [table for table in tables if table.stem.lower() == "pairs"] or tables
        if len(tables) > 1:
            raise InputError(f"{folder} holds {len(tables)} CSV files: give the path of one")
        return read_csv(tables[0])
    if archives := _files(folder, "", _ARCHIVES):
        return _read_archives(folder, archives)
    if root := find_mirflickr(folder):
        return read_mirflickr(folder, root)
    if archives := _files(folder, "[!._]*/", (".mat",)):  # IAll/, YAll/ and LAll/, as published
        return _read_archives(folder, archives)
    raise InputError(f"{folder} holds no .csv, .mat, .npz or .npy file, and no MIRFLICKR meta/tags")


def _files(folder: Path, below: str, suffixes: tuple[str, ...]) -> list[Path]:
    return sorted(path for path in folder.glob(f"{below}[!.]*") if path.suffix.lower() in suffixes)


def _read_archives(path: Path, files: list[Path]) -> Source:
    from advfast.data.pairs.archive import read_archives  # SciPy and h5py are slow to import

    return read_archives(path, files)


def _strings_or_array(values: Any, name: str) -> list[str] | np.ndarray:
    if not hasattr(values, "__len__") or isinstance(values, str) or not len(values):
        raise InputError(f"{name} must be an array or a list with an entry per pair")
    if all(isinstance(value, str | Path) for value in values):
        return [str(value) for value in values]
    try:
        return np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name} cannot be made one array: {error}") from None


def _assemble(
    source: Source, split: str | None, seed: int, vocabulary: Sequence[str] | None
) -> Pairs:
    images, texts = source.images, source.texts
    labels, classes = source.labels or Labels(np.zeros((len(texts), 0), bool), [])
    if not len(images) == len(texts) == len(labels):
        raise InputError(
            f"there are {len(images):,} images, {len(texts):,} texts and {len(labels):,} labels"
        )
    if source.labels and (labels == labels[0]).all():
        raise InputError("every pair has the same labels, so no ranking is better than another")
    if split is None and source.own_split:
        rows = source.own_split()
    elif source.may_repeat:
        raise InputError(
            "the training variables may repeat the database's, so another split would leak"
            " queries: keep the file's own split"
        )
    else:
        rows = seeded_split(len(labels), split, seed)
    if isinstance(images, ImageFiles):
        _warn_of_leaks(images.names, rows)
    if not classes:  # each query's own pair is searched, among all that training has not seen
        unseen = np.setdiff1d(rows.database, rows.train)
        rows = rows._replace(database=np.union1d(unseen, rows.query))

    if isinstance(vocabulary, str | Path):
        raise InputError("the vocabulary must be a list of words")
    words = source.vocabulary if vocabulary is None else list(vocabulary)
    captions = None
    if isinstance(texts, list):
        captions = texts
        if words is None:
            words = choose_vocabulary([captions[row] for row in rows.train], source.tokenise)
        texts = bags_of_words(captions, words, source.tokenise)
    elif words is not None and len(words) != texts.shape[1]:
        raise InputError(f"the texts have {texts.shape[1]} columns, not one for {len(words)} words")
    elif source.vocabulary not in (None, words):
        raise InputError("the columns of the texts stand for other words than the vocabulary's")

    return Pairs(
        texts,
        labels,
        *rows,
        classes=classes,
        vocabulary=words,
        read_image=None if isinstance(images, np.ndarray) else images,
        image_features=images if isinstance(images, np.ndarray) else None,
        captions=captions,
        split={"split": split, "seed": seed},
    )


def _warn_of_leaks(paths: Sequence[str], rows: Split) -> None:
    seen = {paths[row] for row in np.union1d(rows.train, rows.database)}
    if leaks := [paths[row] for row in rows.query if paths[row] in seen]:
        warnings.warn(
            f"{len(leaks):,} queries have an image that is also a training or database row, such"
            f" as {Path(leaks[0]).name}, which inflates MAP: give each image one row",
            stacklevel=4,
        )
