"""The device and the precision to compute in, and the memory that was used."""

import ctypes
import gc
import os
import resource
import sys
from contextlib import suppress
from pathlib import Path

import torch
from torch.amp import GradScaler

from advfast.errors import InputError
from advfast.native import extension


def pick_device(name: str | torch.device | None = None) -> torch.device:
    """The named device, or by default a GPU if there is one: under torchrun, this rank's."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        if str(name) == "cuda" and "LOCAL_RANK" in os.environ:
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        device = torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, AttributeError) as error:
        raise InputError(f"cannot use the device {name}: {str(error).splitlines()[0]}") from None
    if device.type == "meta":
        raise InputError("cannot use the device meta: its tensors hold no values")
    return device


def pick_dtype(
    device: torch.device, precision: str = "auto", *, scaled: bool = False
) -> torch.dtype:
    """For "auto", bf16 where the hardware has it: emulated bf16 is slower than fp32.

    Gradients underflow in fp16, so it is only for a caller whose loss is `scaled`. There it is
    what "auto" means on the cards that have tensor cores but no bf16.
    """
    dtypes = {"bf16": torch.bfloat16} | ({"fp16": torch.float16} if scaled else {})
    if precision not in ("auto", "fp32", *dtypes):
        raise InputError(f"precision must be auto, {', '.join(dtypes)} or fp32, not {precision!r}")
    if precision == "auto" and device.type == "cuda":
        major = torch.cuda.get_device_capability(device)[0]
        precision = "bf16" if major >= 8 else "fp16" if major == 7 else "fp32"
    elif precision == "auto" and device.type == "cpu" and extension.has_bf16():
        precision = "bf16"
    return dtypes.get(precision, torch.float32)


def loss_scaler(device: torch.device, dtype: torch.dtype) -> GradScaler | None:
    return GradScaler(device.type) if dtype is torch.float16 else None


def reset_peak_memory(device: torch.device) -> None:
    """Reset the peak, so that an earlier training in this process does not count."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    elif sys.platform == "linux":
        with suppress(AttributeError):  # only glibc has it, and keeps freed memory resident
            ctypes.CDLL(None).malloc_trim(0)
        with suppress(OSError):  # some containers forbid it
            Path("/proc/self/clear_refs").write_text("5")


def peak_memory(device: torch.device) -> int:
    """In bytes: of the tensors on a GPU, and else of the whole process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "linux":  # its getrusage also counts the process that started this one
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
