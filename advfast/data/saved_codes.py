"""The files in which hashing papers save their codes and labels."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from advfast.data.limits import refuse_pickle
from advfast.data.npy import numpy_errors, read_npy
from advfast.data.text_matrix import Content, read_text_matrix
from advfast.data.variables import ROLES, split_variables
from advfast.errors import InputError

_ROLES = {
    "images": (*ROLES["images"], "bx", "bi"),
    "texts": (*ROLES["texts"], "by", "bt"),
    "codes": ("codes", "code", "hash", "binary", "b"),
    "labels": ROLES["labels"],
}
# Each task's query codes and database codes.
_CROSS_MODAL = {"image to text": ("images", "texts"), "text to image": ("texts", "images")}
_ONE_MODALITY = {"query to database": ("codes", "codes")}


class SavedCodes(NamedTuple):
    """One retrieval task, in the argument order of `mean_average_precision`."""

    query_codes: np.ndarray
    database_codes: np.ndarray
    query_labels: np.ndarray
    database_labels: np.ndarray


def read_saved_codes(paths: Sequence[Path], packed: bool = False) -> dict[str, SavedCodes]:
    """Tasks by name, from one .mat or .npz, or from a file for each of four arrays."""
    if len(paths) == 4:
        codes = [_read_array(path, "packed" if packed else "codes") for path in paths[:2]]
        labels = [_read_array(path, "labels") for path in paths[2:]]
        return {"query to database": _items_first(*codes, *labels)}
    if len(paths) != 1 or paths[0].suffix.lower() not in (".mat", ".npz"):
        raise InputError(
            "give one .mat or .npz file of codes and labels, or four files: "
            "query codes, database codes, query labels, database labels"
        )
    with _open_archive(paths[0]) as (archive, names):
        parts = split_variables(names, _ROLES, paths[0])
        query, database = parts.get("query", {}), parts.get("database") or parts.get("train", {})

        def read(part: str, found: dict[str, str], role: str) -> np.ndarray:
            if role not in found:
                raise InputError(
                    f"{paths[0]} lacks the {part} {role}: it has {', '.join(names) or 'nothing'},"
                    " and needs names like q_img q_txt r_img r_txt q_l r_l, or B_te B_db L_te L_db"
                )
            return np.asarray(archive[found[role]])

        # Beside codes, images and texts are the features that they were made from.
        tasks = _ONE_MODALITY if "codes" in query | database else _CROSS_MODAL
        labels = [read("query", query, "labels"), read("database", database, "labels")]
        return {
            task: _items_first(read("query", query, one), read("database", database, two), *labels)
            for task, (one, two) in tasks.items()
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


def _read_array(path: Path, content: Content) -> np.ndarray:
    suffix = path.suffix.lower()
    if suffix == ".npy":
        return read_npy(path)
    refuse_pickle(path)
    if suffix not in (".mat", ".npz"):
        return read_text_matrix(path, content)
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
