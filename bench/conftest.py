"""Times each contender beside the others of its group, and adds peak memory and the ratio."""

from collections import defaultdict

import pytest
import torch

from advfast.bench.timing import call_bytes, clock, warm_up
from advfast.training.hardware import pick_device

ROWS = defaultdict(dict)


def pytest_generate_tests(metafunc):
    """A test that takes `case` and `name` runs for each contender of its module's CASES."""
    if "case" in metafunc.fixturenames and hasattr(metafunc.module, "CASES"):
        pairs = [(case, name) for case in metafunc.module.CASES for name in case.contenders]
        ids = [f"{case.title}: {name}".replace("×", "x") for case, name in pairs]
        metafunc.parametrize(("case", "name"), pairs, ids=ids)


@pytest.fixture
def device():
    return pick_device().type


@pytest.fixture
def measure(benchmark, device):
    """measure(group, name, work): the one named "advfast" is what the ratios refer to."""

    def run(group, name, work, *, rounds=None, warm=True, device=device):
        where = torch.device(device)

        def finished():
            result = work()
            clock(where)
            return result

        peak = float("nan")
        if warm:  # which also compiles
            warm_up(finished, where)
            peak = call_bytes(finished, where)
        benchmark.group = group
        benchmark.extra_info["peak_mb"] = peak / 1e6
        result = benchmark.pedantic(finished, rounds=rounds) if rounds else benchmark(finished)
        if benchmark.stats:
            ROWS[group][name] = (benchmark.stats["median"], peak)
        return result

    return run


@pytest.fixture
def contend(measure):
    """contend(case, name), for the cases that `advfast bench` runs too."""
    torch.compiler.reset()  # Dynamo compiles one function at most eight times
    return lambda case, name, **more: measure(case.title, name, case.contenders[name](), **more)


def pytest_terminal_summary(terminalreporter):
    for group, rows in ROWS.items():
        terminalreporter.write_sep("-", group)
        ours = rows.get("advfast", [float("nan")])[0]
        for name, (seconds, peak) in rows.items():
            terminalreporter.write_line(
                f"{name:28}{1e3 * seconds:12.4f} ms{seconds / ours:9.2f}x{peak / 1e6:10.1f} MB"
            )
