"""Times each case beside the others of its group, and adds peak memory and the ratio."""

import re
from collections import defaultdict
from pathlib import Path

import pytest
import torch

from advfast.training.hardware import peak_memory, reset_peak_memory

ROWS = defaultdict(dict)


@pytest.fixture
def device():
    return "cuda" if torch.cuda.is_available() else "cpu"


def status(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def peak_bytes(work, device):
    """What one call adds at its peak: allocated memory on a GPU, resident memory on Linux."""
    if device != "cuda" and not Path("/proc/self/clear_refs").exists():
        return float("nan")
    where = torch.device(device)
    reset_peak_memory(where)
    before = peak_memory(where)  # just reset, so what is in use
    work()
    return peak_memory(where) - before


@pytest.fixture
def measure(benchmark, device):
    """measure(group, name, work): the case named "advfast" is the one that ratios refer to."""

    def run(group, name, work, *, rounds=None, warm_up=True, device=device):
        def finished():
            result = work()
            if device == "cuda":
                torch.cuda.synchronize()
            return result

        peak = float("nan")
        if warm_up:  # which also compiles
            finished()
            peak = peak_bytes(finished, device)
        benchmark.group = group
        benchmark.extra_info["peak_mb"] = peak / 1e6
        result = benchmark.pedantic(finished, rounds=rounds) if rounds else benchmark(finished)
        if benchmark.stats:
            ROWS[group][name] = (benchmark.stats["median"], peak)
        return result

    return run


def pytest_terminal_summary(terminalreporter):
    for group, rows in ROWS.items():
        terminalreporter.write_sep("-", group)
        ours = rows.get("advfast", [float("nan")])[0]
        for name, (seconds, peak) in rows.items():
            terminalreporter.write_line(
                f"{name:28}{1e3 * seconds:12.4f} ms{seconds / ours:9.2f}x{peak / 1e6:10.1f} MB"
            )
