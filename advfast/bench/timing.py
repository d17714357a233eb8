"""The time and the memory of a case's contenders, and the machine that they belong to."""

import itertools
import math
import platform
import statistics
import time
import timeit
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import torch

from advfast.bench.case import Case, Work
from advfast.errors import InputError
from advfast.native import simd_level
from advfast.ops.seeds import seeded
from advfast.training.hardware import peak_memory, reset_peak_memory

_TURNS = 3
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
    by_process: list[float]  # `seconds` is their median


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


class _Runner:
    """A contender that is set up and warm, and its rounds so far."""

    def __init__(self, case: Case, name: str) -> None:
        self.case, self.name, device = case, name, case.device
        with seeded(0, device):
            start = _in_use(device)
            work = case.contenders[name]()
            warm_up(work, device)
            peak = peak_memory(device)
            self.call_bytes = call_bytes(work, device)
        self.peak_bytes = max(peak, peak_memory(device)) - start
        self.timer = timeit.Timer(work, timer=lambda: clock(device))
        self.times: list[float] = []

    def turn(self, seconds: float) -> None:
        end, device = clock(self.case.device) + seconds, self.case.device
        while True:
            quickest = min(self.times, default=math.inf)
            calls = math.ceil(min(_ROUND_SECONDS, seconds) / quickest) or 1
            self.times.append(self.timer.timeit(calls) / calls)
            if clock(device) >= end:
                return

    def timing(self) -> Timing:
        median, case = statistics.median(self.times), self.case
        sizes, rate = (self.peak_bytes, self.call_bytes), case.moved and case.moved / median / 1e9
        return Timing(case.title, self.name, median, len(self.times), *sizes, rate, [median])


def check_request(case: Case, contenders: Sequence[str], seconds: float) -> None:
    if unknown := set(contenders) - case.contenders.keys():
        raise InputError(f"{case.title} has {'; '.join(case.contenders)}, but no {min(unknown)!r}")
    if not 0 <= seconds < math.inf:
        raise InputError(f"seconds must not be negative, but is {seconds}")


def alternate(
    case: Case,
    contenders: Sequence[str],
    *,
    seconds: float = 1.0,
    failed: Callable[[str, RuntimeError], None] | None = None,
) -> list[Timing]:
    """Time the contenders in turns, so that they meet the same machine and the same heap.

    Each runs for `seconds`, and at least three calls. With `failed`, one that raises is handed to
    it, and the others go on.
    """
    check_request(case, contenders, seconds)
    torch.compiler.reset()  # Dynamo compiles one function at most eight times
    runners: dict[str, _Runner] = {}
    with seeded(0, case.device):
        for turn, name in itertools.product(range(1 + _TURNS), contenders):
            try:
                if not turn:
                    runners[name] = _Runner(case, name)
                elif name in runners:
                    runners[name].turn(seconds / _TURNS)
            except RuntimeError as error:  # out of memory, or no compiler
                if failed is None:
                    raise
                runners.pop(name, None)
                failed(name, error)
    return [runner.timing() for runner in runners.values()]


def measure(case: Case, contender: str = "advfast", *, seconds: float = 1.0) -> Timing:
    """One contender, alone and in this process."""
    return alternate(case, [contender], seconds=seconds)[0]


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
