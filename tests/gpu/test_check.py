"""gpu-check's own workings, rehearsed on a few of its jobs."""

import json
import threading
import time
from pathlib import Path

import pytest

from tests.gpu import check

TOY_TESTS = """
import os, pytest
def test_good(): pass
def test_bad(): assert 1 == 2
def test_left_out(): pytest.skip("no card")
def test_last(): os._exit(3)
"""


@pytest.fixture(autouse=True)
def _from_the_root(monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])


@pytest.mark.slow
def test_it_goes_on_past_a_failure_and_a_crash(tmp_path, monkeypatch):
    (tmp_path / "test_toy.py").write_text(TOY_TESTS)
    monkeypatch.setattr(check, "TESTS", {str(tmp_path / "test_toy.py"): 1})
    out = tmp_path / "check.json"
    assert check.main(["--rehearse", "--out", str(out), "--only", "toy|time ops"]) == 1
    report = json.loads(out.read_text())
    outcomes = [row["outcome"] for row in report["results"]]
    assert outcomes == ["passed", "failed", "skipped", "failed", *["timed"] * 9]
    assert "1 == 2" in report["results"][1]["detail"]
    assert report["rehearsal"]
    assert not report["targets"]
    assert report["environment"]["torch"]


@pytest.mark.parametrize("seconds", [-1, 0.2])
def test_a_job_ends_at_the_deadline(seconds):
    job = ["tests", "gpu/test_replay.py"]
    (result,) = check.run_job("slow", job, time.time() + seconds, threading.Event())
    assert result["outcome"] == "unfinished"


def test_every_file_is_there_and_every_contender_is_timed_once():
    together, alone = check.jobs(tiny=True)
    files = [
        file for job in (together | alone).values() if job[0] == "tests" for file in job[1].split()
    ]
    assert all(Path("tests", file).is_file() for file in files)
    timed = [tuple(pair) for job in alone.values() if job[0] == "timings" for pair in job[2]]
    known = [(job, name) for job, case in check.cases(True).items() for name in case.contenders]
    assert sorted(timed) == sorted(known)


def test_targets_follow_from_the_timings():
    def row(job, contender, seconds, rate=None):
        return {
            "job": job,
            "contender": contender,
            "seconds": seconds,
            "gb_per_second": rate,
            "peak_bytes": 3e9,
        }

    timings = [row("step 16", "advfast", 1), row("step 16", "eager", 5), row("map", "eager", 1)]
    timings += [row("copy", "copy", 1, 100), row("sic_views", "advfast", 1, 50)]
    assert [(t["name"], t["value"], t["met"]) for t in check.targets(timings)] == [
        ("step 16, times eager", 5, True),
        ("sic_views, share of copy", 0.5, False),
        ("step 16, GB", 3, False),
    ]
