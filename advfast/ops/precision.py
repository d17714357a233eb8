"""What a compute type means: autocast for the narrow ones, and no TF32 for fp32."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

_LOCK = threading.Lock()
_users_settings: list[tuple[str, bool, list[str]]] = []  # for each open block, in any thread


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)


def _ops() -> list[Any]:
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    return [backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn]


def _exchange(matmul: str, cudnn: bool, by_op: list[str]) -> tuple[str, bool, list[str]]:
    """Set both generations of torch's switches: while they differ, reading the older raises."""
    found_by_op, found_matmul, found_cudnn = [op.fp32_precision for op in _ops()], "highest", True
    with suppress(RuntimeError):  # only the newer were set, so the older have their defaults
        found_matmul = torch.get_float32_matmul_precision()
    with suppress(RuntimeError):
        found_cudnn = torch.backends.cudnn.allow_tf32
    torch.set_float32_matmul_precision(matmul)
    torch.backends.cudnn.allow_tf32 = cudnn
    for op, setting in zip(_ops(), by_op, strict=True):
        op.fp32_precision = setting
    return found_matmul, found_cudnn, found_by_op


@contextmanager
def ieee_fp32() -> Iterator[None]:
    """Keep fp32 from running as TF32 or bf16, which is cuDNN's default, until the block ends."""
    with _LOCK:
        _users_settings.append(_exchange("highest", False, ["ieee"] * len(_ops())))
    try:
        yield
    finally:
        with _LOCK:  # the last block to end restores what the first one found
            _exchange(*_users_settings.pop())
