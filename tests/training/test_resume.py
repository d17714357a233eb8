import errno
import gc
import itertools
import json
import os
import random
import resource
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from advfast.errors import InputError
from advfast.settings.training import Length
from advfast.training import checkpoint, loop
from advfast.training.checkpoint import Checkpoint
from advfast.training.run import CHECKPOINT, open_run
from tests.training.toy_job import At, Crash, metrics, started, train, weights

STOPS = (signal.SIGINT, signal.SIGTERM)


def crash(folder, step, *args, **options):
    with pytest.raises(Crash):
        train(folder, *args, hook=At(step), **options)


def saved_step(folder):
    return Checkpoint.read(folder / CHECKPOINT).facts["position"]["steps"]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def assert_same_run(folder, whole):
    names = sorted(path.name for path in folder.glob("[!.]*/"))
    assert names == ["epoch-1", "epoch-2", "epoch-3", "epoch-4"]
    for name in ("", *names):
        assert weights(folder / name) == weights(whole / name)
        ours, theirs = (metrics(run / name, "seconds", "peak_bytes") for run in (folder, whole))
        assert ours == theirs
    assert not (folder / CHECKPOINT).exists()


@pytest.mark.slow
def test_a_resumed_run_makes_only_the_missing_steps(tmp_path, whole):
    for step in (1, 2, 4, 9):
        crash(tmp_path, step, snapshots=True)
    made = []
    train(tmp_path, snapshots=True, hook=lambda _, step: made.append(step))
    assert made == [9, 10, 11, 12]
    assert_same_run(tmp_path, whole)


def test_a_snapshot_is_the_run_that_ends_there(tmp_path, monkeypatch):
    monkeypatch.setattr("tests.training.toy_job.Gan.rate", lambda *_: 1.0)
    train(tmp_path / "long", Length(epochs=3), snapshots=True)
    train(tmp_path / "short", Length(epochs=2))
    assert weights(tmp_path / "long/epoch-2") == weights(tmp_path / "short")
    assert weights(tmp_path / "long/epoch-3") == weights(tmp_path / "long")
    with open_run(tmp_path / "long/epoch-2", "toy") as (settings, _):
        assert (settings["length"]["epochs"], settings["snapshot_of"]["epochs"]) == (2, 3)
    last = metrics(tmp_path / "long/epoch-2")[-1]
    assert (last["step"], last["samples"]) == (6, 42)


def die_at_sync(folder, count):
    """Every save syncs its file before the rename, and the folder after it."""
    calls, sync = itertools.count(1), os.fsync
    os.fsync = lambda file: signal.raise_signal(9) if next(calls) == count else sync(file)
    train(folder, snapshots=True)


@pytest.mark.slow
def test_sigkill_within_saves(tmp_path, whole):
    draws, kills = random.Random(0), 0
    while not (tmp_path / "weights.safetensors").exists():
        with started(die_at_sync, tmp_path, draws.randint(1, 14)) as process:
            process.join(120)
            assert process.exitcode in (0, -signal.SIGKILL)
            kills += bool(process.exitcode)
    assert kills > 8
    (tmp_path / CHECKPOINT).unlink(missing_ok=True)  # a kill may fall just before its removal
    assert_same_run(tmp_path, whole)


def slowly(method, step):
    time.sleep(120 if step == 150 else 0.002)  # so that the run cannot end before its kill


@pytest.mark.slow
def test_sigkill_at_random_moments(tmp_path):
    draws, length, folder = random.Random(0), Length(steps=150), tmp_path / "killed"
    options = {"checkpoint_every": 0.01, "hook": slowly}
    train(tmp_path / "whole", length, checkpoint_every=60)
    for _ in range(8):
        (folder / ".advfast.lock").unlink(missing_ok=True)
        with started(train, folder, length, **options) as process:
            while process.is_alive() and not (folder / ".advfast.lock").exists():
                time.sleep(0.002)
            time.sleep(draws.uniform(0, 0.15))
            assert process.is_alive()
    train(folder, length, checkpoint_every=60)
    assert weights(folder) == weights(tmp_path / "whole")
    steps = [row["step"] for row in metrics(folder)]
    assert steps == sorted(set(steps))


@pytest.fixture
def usual_handlers():
    """A background job inherits an ignored SIGINT."""
    usual = (signal.default_int_handler, signal.SIG_DFL)
    before = list(map(signal.signal, STOPS, usual))
    yield usual
    list(map(signal.signal, STOPS, before))


@pytest.mark.parametrize(
    ("number", "outcome"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_saves_first(tmp_path, whole, usual_handlers, number, outcome):
    with pytest.raises(outcome):
        train(tmp_path, hook=At(5, number), checkpoint_every=1000)
    assert saved_step(tmp_path) == 5
    assert tuple(map(signal.getsignal, STOPS)) == usual_handlers
    with pytest.raises(outcome):
        train(tmp_path, hook=At(12, number))
    train(tmp_path)
    assert weights(tmp_path) == weights(whole)


def test_a_second_ctrl_c_does_not_wait(tmp_path, usual_handlers):
    once = At(5, signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, hook=lambda *args: once(*args) or once(*args))
    assert saved_step(tmp_path) == 4


def test_the_programs_own_handler_runs_after_the_save(tmp_path, whole, usual_handlers):
    seen = []
    signal.signal(signal.SIGTERM, lambda *_: seen.append(saved_step(tmp_path)))
    train(tmp_path, hook=At(5, signal.SIGTERM), checkpoint_every=1000)
    assert seen == [5]
    assert weights(tmp_path) == weights(whole)


def test_training_off_the_main_thread(tmp_path, whole):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(train, tmp_path).result()
    assert weights(tmp_path) == weights(whole)


def test_minutes_resume_their_remaining_time(tmp_path, monkeypatch):
    made = []
    monkeypatch.setattr(loop, "time", type("Clock", (), {"monotonic": lambda: 500 + len(made)}))

    def second(method, step):
        made.append(step)
        if len(made) == 21:
            raise Crash

    options = {"length": Length(minutes=0.5), "hook": second, "checkpoint_every": 60}
    with pytest.raises(Crash):
        train(tmp_path, **options)
    train(tmp_path, **options)
    assert made == [*range(1, 22), *range(17, 31)]  # checkpoints after 2, 4, 8 and 16 seconds
    assert [row["seconds"] for row in metrics(tmp_path)] == list(range(2, 31, 2))


def test_other_settings_are_refused_and_lose_nothing(tmp_path, whole):
    settings = {"name": "here", "data": {"fingerprint": "a", "images": 20}}
    crash(tmp_path, 5, settings=settings)
    before = contents(tmp_path)
    for options, message in [
        ({"length": Length(steps=13)}, "length.steps was 12, not 13"),
        ({"snapshots": True}, "snapshots was false, not true"),
        (
            {"settings": settings | {"data": {"fingerprint": "b", "images": 20}}},
            "print has changed",
        ),
    ]:
        with pytest.raises(InputError, match=message):
            train(tmp_path, **{"settings": settings} | options)
    assert contents(tmp_path) == before
    (tmp_path / "slurm-1.out").write_text("pre-empted")
    train(tmp_path, settings=settings | {"name": "there"})
    assert weights(tmp_path) == weights(whole)


def test_a_second_writer_is_refused(tmp_path, whole):
    def intrude(method, step):
        with pytest.raises(InputError, match="another process"):
            train(tmp_path)

    train(tmp_path, hook=intrude)
    assert weights(tmp_path) == weights(whole)


def poison_buffer(method, step):
    if step == 5:  # the losses stay finite
        method.maker[1].running_var.fill_(torch.inf)


@pytest.mark.parametrize("hook", [lambda _, step: step == 5 and torch.nan, poison_buffer])
def test_values_that_are_not_finite_never_replace_a_checkpoint(tmp_path, whole, hook):
    with pytest.raises(FloatingPointError, match="keeps its checkpoint of step 4"):
        train(tmp_path, hook=hook)
    assert saved_step(tmp_path) == 4
    train(tmp_path)
    assert weights(tmp_path) == weights(whole)


def test_a_full_disk_keeps_the_checkpoint(tmp_path, whole):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill(method, step):
        if step == 5:
            resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))

    try:
        with pytest.raises(OSError, match=rf"(?s)cannot write .*{CHECKPOINT}.*of step 4") as caught:
            train(tmp_path, hook=fill)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert not (tmp_path / ".advfast.partial").exists()
    train(tmp_path)
    assert weights(tmp_path) == weights(whole)
    assert [row["step"] for row in metrics(tmp_path)] == list(range(1, 13))


def test_any_damage_to_a_checkpoint_is_named(tmp_path):
    crash(tmp_path, 5)
    good, draws = (tmp_path / CHECKPOINT).read_bytes(), random.Random(0)
    flipped = [bytearray(good) for _ in range(60)]
    for content in flipped:
        content[draws.randrange(len(good))] ^= 1 << draws.randrange(8)
    for content in [b"", good[:-1], good[: len(good) // 2], *flipped]:
        (tmp_path / CHECKPOINT).write_bytes(content)
        with pytest.raises(InputError, match=f"{CHECKPOINT} is damaged"):
            train(tmp_path)
        assert (tmp_path / CHECKPOINT).read_bytes() == content


def test_unfit_runs_are_named(tmp_path, monkeypatch):
    ours, other = tmp_path / "ours", tmp_path / "other"
    crash(ours, 5)
    crash(other, 5, Length(steps=13))
    shutil.copy(ours / CHECKPOINT, other)
    with pytest.raises(InputError, match="not written for this settings"):
        train(other, Length(steps=13))
    for text, message in [("{", "is damaged"), (json.dumps({"format_version": 2}), "newer")]:
        (other / "settings.json").write_text(text)
        with pytest.raises(InputError, match=message):
            train(other)
    monkeypatch.setattr(checkpoint, "_VERSION", 0)
    with pytest.raises(InputError, match=f"{CHECKPOINT} has format version 1"):
        train(ours)


@pytest.mark.slow
def test_memory_stays_flat(tmp_path):
    counts = {}

    def count(method, step):
        if step in (200, 2000):
            gc.collect()
            counts[step] = len(gc.get_objects())

    train(tmp_path, Length(steps=2000), hook=count, checkpoint_every=0.05)
    assert counts[2000] - counts[200] < 900  # one object kept at each step would be 1,800


def test_peak_memory_is_this_trainings_own(tmp_path):
    train(tmp_path / "large", hook=lambda _, step: step == 3 and torch.ones(50_000_000)[0].item())
    train(tmp_path / "small")
    large, small = (metrics(tmp_path / name)[-1]["peak_bytes"] for name in ("large", "small"))
    assert large - small == pytest.approx(200e6, rel=0.2)
