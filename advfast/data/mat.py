"""MATLAB files: v5 through SciPy, and v7.3 lazily through h5py. Axes are always MATLAB's."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import h5py
import numpy as np
import scipy.io
import scipy.sparse

from advfast.data.limits import check_size
from advfast.errors import InputError

MAX_ELEMENTS = 4_000_000_000
"""The most that is read whole. A `LazyArray` may be larger."""

_DAMAGE = (
    scipy.io.matlab.MatReadError,
    zlib.error,
    IndexError,
    NotImplementedError,  # SciPy's answer to a v7.3 header with no HDF5 after it
    OSError,
    RecursionError,  # a cell that holds itself
    TypeError,
    ValueError,
)


class LazyArray:
    """A v7.3 array that reads what is indexed, while its file is open. `np.asarray` reads all.

    An index has at most one entry per axis: an int, a slice or (once) an increasing list.
    """

    def __init__(self, dataset: h5py.Dataset) -> None:
        self._dataset = dataset
        self.shape: tuple[int, ...] = dataset.shape[::-1]
        self.dtype: np.dtype = dataset.dtype
        self.ndim = len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> np.ndarray:
        index = index if isinstance(index, tuple) else (index,)
        index += (slice(None),) * (self.ndim - len(index))
        return self._dataset[index[::-1]].T

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        check_size(self._dataset.name.lstrip("/"), self.shape, MAX_ELEMENTS)
        return np.asarray(self[()], dtype)


class MatFile:
    """The variables of a .mat file, read on demand. Sparse ones come back dense.

    Text is an array with a string per row, and a cell array is an object array of arrays.

    >>> with MatFile("labels.mat") as file:
    ...     labels = np.asarray(file["LAll"])
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.path.open("rb").close()  # so that a missing file is not called a damaged one
        with self._reading():
            self._hdf5 = h5py.File(path, "r") if h5py.is_hdf5(path) else None
            if self._hdf5 is None:
                listing = scipy.io.whosmat(path, appendmat=False)
                self._shapes = {name: shape for name, shape, _ in listing}
            names = self._shapes if self._hdf5 is None else self._hdf5
            self.names: list[str] = [name for name in names if not name.startswith("#")]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._hdf5 is not None:
            self._hdf5.close()

    def __contains__(self, name: str) -> bool:
        return name in self.names

    def __getitem__(self, name: str) -> np.ndarray | LazyArray:
        if name not in self:
            raise InputError(f"{self.path} has no {name}, only: {', '.join(self.names)}")
        with self._reading():
            value = self._read_v5(name) if self._hdf5 is None else self._read_v73(self._hdf5[name])
            if not scipy.sparse.issparse(value):
                return value
            check_size(name, value.shape, MAX_ELEMENTS)
            value = value.tocsc()
            value.check_format()  # toarray trusts the indices
            return value.toarray()

    def _read_v5(self, name: str) -> Any:
        check_size(name, self._shapes[name], MAX_ELEMENTS)
        return scipy.io.loadmat(self.path, appendmat=False, variable_names=[name])[name]

    def _read_v73(self, node: Any) -> Any:
        if "MATLAB_sparse" in node.attrs:
            shape = int(node.attrs["MATLAB_sparse"]), len(node["jc"]) - 1
            if "data" not in node:
                return scipy.sparse.csc_array(shape)
            return scipy.sparse.csc_array(tuple(node[k][()] for k in ("data", "ir", "jc")), shape)
        if node.attrs.get("MATLAB_empty"):  # such a dataset holds the shape
            return np.empty((0, 0))
        if node.attrs.get("MATLAB_class") == b"char":
            rows = np.asarray(LazyArray(node), "<u2")
            return np.array([row.tobytes().decode("utf-16-le", "replace") for row in rows])
        if node.attrs.get("MATLAB_class") == b"cell":
            read = np.frompyfunc(lambda link: np.asarray(self._read_v73(node.file[link])), 1, 1)
            return read(np.asarray(LazyArray(node)))
        if not isinstance(node, h5py.Dataset) or node.dtype.kind not in "biuf":
            raise InputError(f"{self.path}: {node.name.lstrip('/')} is not an array of numbers")
        return LazyArray(node)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except _DAMAGE as error:
            raise InputError(f"{self.path} is damaged or is not a .mat file: {error}") from None
