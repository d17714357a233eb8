"""The files in which hashing papers save their codes and labels."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from advfast.data.limits import refuse_pickle
from advfast.data.npy import numpy_errors, read_npy
from advfast.data.text_matrix import read_text_matrix
from advfast.errors import InputError

# Query images and texts, database images and texts, query and database labels.
LAYOUTS = (
    ("q_img", "q_txt", "r_img", "r_txt", "q_l", "r_l"),
    ("Qi", "Qt", "Di", "Dt", "query_L", "retrieval_L"),
)


class SavedCodes(NamedTuple):
    """One retrieval task, in the argument order of `mean_average_precision`."""

    query_codes: np.ndarray
    database_codes: np.ndarray
    query_labels: np.ndarray
    database_labels: np.ndarray


def read_saved_codes(paths: Sequence[Path]) -> dict[str, SavedCodes]:
    """Tasks by name, from one .mat or .npz of `LAYOUTS`, or from a file for each of four arrays."""
    if len(paths) == 4:
        arrays = [_read_array(path, bit_strings=n < 2) for n, path in enumerate(paths)]
        return {"query to database": _items_first(*arrays)}
    if len(paths) != 1 or paths[0].suffix.lower() not in (".mat", ".npz"):
        raise InputError(
            "give one .mat or .npz file of cross-modal codes, or four files: "
            "query codes, database codes, query labels, database labels"
        )
    with _open_archive(paths[0]) as (archive, names):
        spelt = {name.lower(): name for name in names}
        layout = max(LAYOUTS, key=lambda layout: sum(name.lower() in spelt for name in layout))
        if missing := [name for name in layout if name.lower() not in spelt]:
            raise InputError(
                f"{paths[0]} lacks {', '.join(missing)}: it has {', '.join(names) or 'nothing'}, "
                f"and needs {' or '.join(' '.join(layout) for layout in LAYOUTS)}"
            )
        images, texts, all_images, all_texts, *labels = (
            np.asarray(archive[spelt[name.lower()]]) for name in layout
        )
    return {
        "image to text": _items_first(images, all_texts, *labels),
        "text to image": _items_first(texts, all_images, *labels),
    }


@contextmanager
def _open_archive(path: Path) -> Iterator[tuple[Any, list[str]]]:
    if path.suffix.lower() == ".mat":
        from advfast.data.mat import MatFile  # SciPy and h5py are slow to import

        with MatFile(path) as file:
            yield file, file.names
        return
    with numpy_errors(path), path.open("rb") as stream:
        arrays = dict(np.lib.npyio.NpzFile(stream, allow_pickle=False))
    yield arrays, list(arrays)


def _read_array(path: Path, bit_strings: bool) -> np.ndarray:
    suffix = path.suffix.lower()
    if suffix == ".npy":
        return read_npy(path)
    refuse_pickle(path)
    if suffix not in (".mat", ".npz"):
        return read_text_matrix(path, bit_strings=bit_strings)
    with _open_archive(path) as (archive, names):
        if len(names) != 1:
            raise InputError(f"{path} should hold one array, but has: {', '.join(names)}")
        return np.asarray(archive[names[0]])


def _items_first(*arrays: np.ndarray) -> SavedCodes:
    """Turn arrays that were saved with an item per column, which MATLAB code often does."""
    queries, database, query_labels, labels = arrays
    if queries.ndim == database.ndim == 2:
        if queries.shape[1] != database.shape[1] and len(queries) == len(database):
            queries, database = queries.T, database.T
        if labels.ndim == 2 and len(labels) != len(database) == labels.shape[1]:
            query_labels, labels = query_labels.T, labels.T
    return SavedCodes(queries, database, query_labels, labels)
