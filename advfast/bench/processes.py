"""A case timed in several fresh processes, since the state of a heap can decide a ratio."""

import multiprocessing
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace

import torch

from advfast.bench.case import Case
from advfast.bench.timing import Timing, alternate, check_request
from advfast.errors import InputError

Results = tuple[list[Timing], dict[str, str]]  # and the error of each contender that failed


def compare(
    make: Callable[[], Case],
    contenders: Sequence[str] | None = None,
    *,
    seconds: float = 1.0,
    processes: int = 3,
) -> Results:
    """`alternate` in one fresh process after another, or for 0 `processes` in this one.

    `make` is sent to them, so it is a case's function or a `functools.partial` of one.
    """
    case = make()
    names = list(case.contenders if contenders is None else contenders)
    check_request(case, names, seconds)
    if processes < 0:
        raise InputError(f"processes must not be negative, but is {processes}")
    runs: list[Timing] = []
    failures: dict[str, str] = {}
    for _ in range(processes or 1):
        timings, errors = (_afresh if processes else _here)(make, names, seconds)
        runs, failures = runs + timings, failures | errors
        if not (names := [name for name in names if name not in failures]):
            break
    return [_joined([run for run in runs if run.contender == name]) for name in names], failures


def _here(make: Callable[[], Case], names: list[str], seconds: float) -> Results:
    errors: dict[str, str] = {}

    def failed(name: str, error: RuntimeError) -> None:
        errors[name] = str(error)

    return alternate(make(), names, seconds=seconds, failed=failed), errors


def _afresh(make: Callable[[], Case], names: list[str], seconds: float) -> Results:
    spawn, threads = multiprocessing.get_context("spawn"), torch.get_num_threads()
    try:
        with ProcessPoolExecutor(1, spawn, torch.set_num_threads, (threads,)) as pool:
            return pool.submit(_here, make, names, seconds).result()
    except BrokenProcessPool:
        return [], dict.fromkeys(names, "its process was ended, perhaps for lack of memory")


def _joined(runs: list[Timing]) -> Timing:
    each = [run.seconds for run in runs]
    middle = runs[each.index(statistics.median_high(each))]
    return replace(middle, rounds=sum(run.rounds for run in runs), by_process=each)
