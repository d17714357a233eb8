"""`make gpu-check`: the tests that need a GPU, then the benchmarks, into one JSON file.

Each job is a process, since a fault in CUDA spoils its whole process. It appends a line for each
result to a file, so a job that is stopped at the deadline keeps what it has found.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import asdict
from functools import partial
from importlib.metadata import version
from pathlib import Path

import pytest
import torch

from advfast import bench
from advfast.training.hardware import pick_device

# Files, and the number of processes that share each.
TESTS = {
    "gpu/test_replay.py": 3, "ops/test_sic_views.py": 2, "gpu/test_training.py": 1,
    "ops/test_smooth_project.py ops/test_cosine_loss.py": 1,
    "ops/test_dispatch.py ops/test_projected_step.py": 1,
    "retrieval/test_search.py": 1, "retrieval/test_metrics.py": 1, "data/test_dali.py": 1,
    "gpu/test_frozen_in_torch.py gpu/test_iterative.py": 1,
}  # fmt: skip
ALONE = "gpu/test_launches.py"  # it takes half of an H100's memory
ON_THE_CPU = "portable or avx2 or avx512 or reference"
JOB_BYTES = 5 << 30
SIDE_BY_SIDE = 0.5  # of the time. The rest is for benchmarks, one at a time.
COMPILERS = ("compile", "reduce-overhead")


def cases(tiny):
    images = {"batch": 2, "size": 16} if tiny else {"batch": 256}
    model = {"surrogate": "test_resnet", "size": 32} if tiny else {}
    codes = {"queries": 5, "database": 200} if tiny else {}
    found = {
        "copy": bench.copy(**images),
        "smooth_project": bench.smooth_project(**images, channels_last=True),
        "sic_views": bench.sic_views(**images, dtype=torch.bfloat16),
        "map": bench.mean_average_precision(**codes),
        "step 16": bench.step(batch=2 if tiny else 16, **model),
        "step 64": bench.step(batch=2 if tiny else 64, **model),
        "search": bench.search(**codes),
        "cosine_loss": bench.cosine_loss(),
        "projected_step": bench.projected_step(**images),
    }
    for job in ("step 16", "step 64"):  # there is time to compile the target's and the fastest
        for name in ("compile bf16", "reduce-overhead"):
            found[job].contenders.pop(name, None)
    return found


def targets(timings):
    """What is wanted of an H100. A figure whose timings are missing is left out."""
    by_name = {(row["job"], row["contender"]): row for row in timings}

    def speedup(job, other):
        return by_name[job, other]["seconds"] / by_name[job, "advfast"]["seconds"]

    def bandwidth(job):
        return by_name[job, "advfast"]["gb_per_second"] / by_name["copy", "copy"]["gb_per_second"]

    wanted = [
        *(
            (f"{job}, times {other}", partial(speedup, job, other), least)
            for job in ("step 16", "step 64")
            for other, least in (("eager", 4), ("compile", 1.5))
        ),
        *(
            (f"{op}, share of copy", partial(bandwidth, op), 0.8)
            for op in ("smooth_project", "sic_views")
        ),
        ("map, times eager", partial(speedup, "map", "eager"), 20),
    ]
    found = []
    for name, figure, least in wanted:
        with suppress(KeyError):
            found.append(
                {"name": name, "value": figure(), "least": least, "met": figure() >= least}
            )
    with suppress(KeyError):
        peak = by_name["step 16", "advfast"]["peak_bytes"] / 1e9
        found.append({"name": "step 16, GB", "value": peak, "most": 2.2, "met": peak <= 2.2})
    return found


class Plugin:
    """Has pytest run one share of its tests, and note each outcome."""

    def __init__(self, note, part, parts):
        self.note, self.part, self.parts = note, part, parts

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        items[:] = items[self.part :: self.parts]

    def pytest_collectreport(self, report):
        if not report.passed:
            self.note(
                name=report.nodeid, outcome=report.outcome, detail=report.longreprtext[-2000:]
            )

    def pytest_runtest_logreport(self, report):
        if report.when == "call" and report.passed:
            self.note(name=report.nodeid, outcome="passed")
        self.pytest_collectreport(report)


def run_tests(note, files, part=0, parts=1):
    # Here the CPU's kernels only serve as oracles.
    options = ["-q", "-p", "no:cacheprovider", "-k", f"not ({ON_THE_CPU})"]
    paths = [str(Path("tests", file)) for file in files.split()]
    status = pytest.main([*options, *paths], [Plugin(note, part, parts)])
    if status not in (status.OK, status.TESTS_FAILED, status.NO_TESTS_COLLECTED):
        sys.exit(status)


def run_timings(note, tiny, wanted):
    known = cases(tiny)
    for job, contender in wanted:
        name = f"{job}: {contender}"
        try:
            timing = bench.measure(known[job], contender, seconds=0 if tiny else 0.5)
            note(name=name, outcome="timed", job=job, **asdict(timing))
        except Exception:
            note(name=name, outcome="failed", detail=traceback.format_exc()[-2000:])


def work(path, function, *args):
    def note(**result):
        with open(path, "a") as file:
            print(json.dumps(result), file=file)

    {"tests": run_tests, "timings": run_timings}[function](note, *args)


def run_job(name, job, deadline, stop):
    """Its results, and one more if it crashed or ran out of time."""
    with tempfile.TemporaryDirectory() as folder:
        results, log, status = Path(folder, "results"), Path(folder, "log"), None
        results.touch()
        command = [sys.executable, "-m", __spec__.name, "--job", json.dumps([str(results), *job])]
        with log.open("w") as file:
            if time.time() < deadline and not stop.is_set():
                # In a group of its own, so that its compilers end with it.
                process = subprocess.Popen(command, stdout=file, stderr=file, process_group=0)
                try:
                    while status is None and time.time() < deadline and not stop.wait(0.1):
                        status = process.poll()
                finally:
                    if status is None:
                        os.killpg(process.pid, signal.SIGKILL)
                        process.wait()
        found = [json.loads(line) for line in results.read_text().split("\n")[:-1]]
        if status != 0:
            outcome = "unfinished" if status is None else "failed"
            tail = log.read_text(errors="replace")[-2000:]
            found.append({"name": name, "outcome": outcome, "detail": tail})
    print(f"{name}: {dict(Counter(row['outcome'] for row in found))}", file=sys.stderr)
    return found


def jobs(tiny):
    """Those that run side by side, and those that have the GPU to themselves."""
    together = {
        f"test {files}, {part + 1} of {parts}": ["tests", files, part, parts]
        for files, parts in TESTS.items()
        for part in range(parts)
    }
    timed, warmed = defaultdict(list), defaultdict(list)
    for job, case in cases(tiny).items():
        for name in case.contenders:
            compiles = name.startswith(COMPILERS)
            if job.startswith("step"):
                timed[job].append([job, name])
                if compiles or name == "advfast":
                    warmed[f"{job}: {name}"].append([job, name])
            elif compiles:
                warmed["compiled ops"].append([job, name])
            else:
                timed["retrieval" if job in ("map", "search") else "ops"].append([job, name])
    timed["compiled ops"] = warmed["compiled ops"]
    # These only fill Inductor's cache: their time is taken later, on a quiet GPU.
    together |= {f"warm {name}": ["timings", tiny, pairs] for name, pairs in warmed.items()}
    alone = {f"time {name}": ["timings", tiny, pairs] for name, pairs in timed.items()}
    return together, {f"test {ALONE}": ["tests", ALONE]} | alone


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default="gpu-check.json")
    parser.add_argument("--rehearse", action="store_true", help="at tiny sizes, on any device")
    parser.add_argument("--seconds", type=float, default=470)
    parser.add_argument("--since", type=float, default=time.time(), help="when the build began")
    parser.add_argument("--only", default="", help="a pattern for the names of the jobs")
    parser.add_argument("--job", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args(argv)
    if args.job:
        return work(*args.job)
    device, workers = pick_device(), len(os.sched_getaffinity(0))
    if device.type == "cuda":
        workers = max(1, min(workers, torch.cuda.mem_get_info()[1] // JOB_BYTES))
    elif not args.rehearse:
        sys.exit("gpu-check needs a CUDA GPU; `make gpu-rehearse` runs on the CPU")
    else:
        os.environ["TRITON_INTERPRET"] = "1"  # a job imports Triton before conftest.py sets this
    report = {
        "format_version": 1,
        "rehearsal": args.rehearse,
        "environment": bench.environment(device) | {"triton": version("triton")},
    }
    together, alone = (
        {name: job for name, job in group.items() if re.search(args.only, name)}
        for group in jobs(args.rehearse)
    )
    now, end, results = time.time(), args.since + args.seconds, []

    def save():
        timings = [row for row in results if row["outcome"] == "timed"]
        report.update(
            seconds=time.time() - args.since,
            counts=Counter(row["outcome"] for row in results),
            targets=[] if args.rehearse else targets(timings),
            results=results,
        )
        args.out.write_text(json.dumps(report, indent=1))

    save()
    stop = threading.Event()
    with ThreadPoolExecutor(workers) as pool, ExitStack() as stack:
        stack.callback(stop.set)  # Ctrl-C reaches neither the threads nor their processes
        run = partial(run_job, deadline=now + SIDE_BY_SIDE * (end - now), stop=stop)
        for name, found in zip(together, pool.map(run, together, together.values()), strict=True):
            results += [] if name.startswith("warm") else found
            save()
    for name, job in alone.items():
        results += run_job(name, job, end, threading.Event())
        save()
    for target in report["targets"]:
        print(f"{target['name']:32}{target['value']:8.2f}  {'met' if target['met'] else 'MISSED'}")
    bad = [row for row in results if row["outcome"] in ("failed", "unfinished")]
    for row in bad:
        print(f"{row['outcome']}: {row['name']}")
    print(f"{report['environment']['device']}: {dict(report['counts'])}; see {args.out}")
    return 1 if bad or not results else 0


if __name__ == "__main__":
    sys.exit(main())
