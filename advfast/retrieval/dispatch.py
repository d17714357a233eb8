"""Choose the kernels for an array's device."""

import numpy as np

from advfast.retrieval.arrays import Array
from advfast.retrieval.backend import HOST, Host


def backend_of(array: Array) -> Host:
    """The CUDA kernels for a CUDA tensor, and the host's for anything else."""
    if isinstance(array, np.ndarray) or not array.is_cuda:
        return HOST
    from advfast.retrieval.device import cuda_backend  # it imports torch

    return cuda_backend(array.device)
