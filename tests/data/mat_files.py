"""Writes .mat files as MATLAB does."""

import h5py
import numpy as np
import scipy.io
import scipy.sparse


def save_v5(path, variables):
    scipy.io.savemat(path, variables, do_compression=True)


def save_v73(path, variables):
    with h5py.File(path, "w", userblock_size=512) as file:
        file.create_group("#refs#")
        for name, value in variables.items():
            if not scipy.sparse.issparse(value):
                file[name] = np.atleast_2d(value).T
                continue
            group = file.create_group(name)
            group.attrs["MATLAB_sparse"] = np.uint64(value.shape[0])
            group["jc"] = value.indptr.astype(np.uint64)
            if value.nnz:
                group["data"], group["ir"] = value.data, value.indices.astype(np.uint64)
    with open(path, "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
