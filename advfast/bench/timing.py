"""The time and the memory of one contender, and the machine that they belong to."""

import math
import platform
import statistics
import time
import timeit
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import torch

from advfast.bench.case import Case, Work
from advfast.errors import InputError
from advfast.native import simd_level
from advfast.ops.seeds import seeded
from advfast.training.hardware import peak_memory, reset_peak_memory

_ROUNDS = 3  # at least
_ROUND_SECONDS = 0.02  # quick calls run back to back, so that a GPU's queue stays full
_GPU_WARM_UPS = 5  # CUDA graphs are recorded only after some plain calls


@dataclass(frozen=True)
class Timing:
    case: str
    contender: str
    seconds: float  # the median for one call
    rounds: int
    peak_bytes: int  # from before the set-up: inputs, weights and kept buffers count
    call_bytes: int  # what one call adds to that which is kept between calls
    gb_per_second: float | None


def clock(device: torch.device) -> float:
    """Seconds, once the device has done all that it was given."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def _in_use(device: torch.device) -> int:
    reset_peak_memory(device)
    return peak_memory(device)


def call_bytes(work: Work, device: torch.device) -> int:
    """What one call adds at its peak: tensors on a GPU, and resident memory on a CPU."""
    before = _in_use(device)
    work()
    return peak_memory(device) - before


def warm_up(work: Work, device: torch.device) -> None:
    for _ in range(_GPU_WARM_UPS if device.type == "cuda" else 1):
        work()


def measure(case: Case, contender: str = "advfast", *, seconds: float = 1.0) -> Timing:
    """Set the contender up, warm it, and time it for `seconds` or at least three calls."""
    if contender not in case.contenders:
        raise InputError(f"{case.title} has {'; '.join(case.contenders)}, but no {contender!r}")
    if not 0 <= seconds < math.inf:
        raise InputError(f"seconds must not be negative, but is {seconds}")
    device = case.device
    with seeded(0, device):
        start = _in_use(device)
        work = case.contenders[contender]()
        warm_up(work, device)
        peak = peak_memory(device)
        added = call_bytes(work, device)
        peak = max(peak, peak_memory(device))

        timer = timeit.Timer(work, timer=lambda: clock(device))
        times: list[float] = []
        calls, end = 1, clock(device) + seconds
        while len(times) < _ROUNDS or clock(device) < end:
            times.append(timer.timeit(calls) / calls)
            calls = math.ceil(min(_ROUND_SECONDS, seconds) / min(times)) or 1
    median = statistics.median(times)
    rate = case.moved and case.moved / median / 1e9
    return Timing(case.title, contender, median, len(times), peak - start, added, rate)


def environment(device: torch.device) -> dict[str, Any]:
    """What a timing depends on, besides the case."""
    facts: dict[str, Any] = {
        "advfast": version("advfast"),
        "torch": str(torch.__version__),
        "cpu": f"{platform.machine()}, {simd_level()}",
        "threads": torch.get_num_threads(),
        "device": str(device),
    }
    if device.type == "cuda":
        facts |= {
            "device": torch.cuda.get_device_name(device),
            "cuda": torch.version.cuda,
            "cudnn": torch.backends.cudnn.version(),
            "cudnn_benchmark": torch.backends.cudnn.benchmark,
            "cudnn_tf32": torch.backends.cudnn.allow_tf32,
            "matmul_tf32": torch.backends.cuda.matmul.allow_tf32,
        }
    return facts
