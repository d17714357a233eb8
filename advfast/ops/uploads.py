"""Values from the host, put on a device without waiting for it."""

from collections.abc import Sequence

import torch
from torch import Tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`, which would wait for all of a GPU's queued work."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def per_channel(values: Sequence[float], like: Tensor) -> Tensor:
    """Constants as (C, 1, 1). They are filled in, since a CUDA graph cannot hold an upload."""
    return torch.stack([like.new_full((1, 1), value) for value in values])
