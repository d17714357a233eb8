"""The device and the precision to compute in, and the memory that was used."""

import ctypes
import gc
import os
import resource
import sys
from contextlib import suppress
from pathlib import Path

import torch

from advfast.errors import InputError
from advfast.native import extension


def pick_device(name: str | torch.device | None = None) -> torch.device:
    """The named device, or by default a GPU if there is one: under torchrun, this rank's."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        if str(name) == "cuda" and "LOCAL_RANK" in os.environ:
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, AttributeError) as error:
        raise InputError(f"cannot use the device {name}: {str(error).splitlines()[0]}") from None


def pick_dtype(device: torch.device, precision: str = "auto") -> torch.dtype:
    """For "auto", bf16 where the hardware has it: emulated bf16 is slower than fp32."""
    if precision not in ("auto", "bf16", "fp32"):
        raise InputError(f"precision must be auto, bf16 or fp32, not {precision!r}")
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        native = device.type == "cpu" and extension.has_bf16()
    return (
        torch.bfloat16 if precision == "bf16" or (precision == "auto" and native) else torch.float
    )


def reset_peak_memory(device: torch.device) -> None:
    """So that an earlier training in this process does not count."""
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
