"""What a compute type means: autocast for the narrow ones, and no TF32 for fp32."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

_LOCK = threading.Lock()
_users_settings: list[list[str]] = []  # one entry for each block that is open, in any thread


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)


@contextmanager
def ieee_fp32() -> Iterator[None]:
    """Keep fp32 from running as TF32 or bf16, which is cuDNN's default, until the block ends."""
    backends: Any = torch.backends
    ops = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    ops += [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    with _LOCK:
        _users_settings.append([op.fp32_precision for op in ops])
        for op in ops:
            op.fp32_precision = "ieee"
    try:
        yield
    finally:
        with _LOCK:  # the last block to end restores what the first one found
            for op, setting in zip(ops, _users_settings.pop(), strict=True):
                op.fp32_precision = setting
