"""A small training with all that a checkpoint must hold, and real processes to run it in."""

import itertools
import json
import multiprocessing
import os
import signal
from contextlib import contextmanager
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import nn

from advfast.data.loader import shuffled
from advfast.ops.seeds import seeded
from advfast.settings.training import Length, LoopSettings
from advfast.training import loop
from advfast.training.job import Schedule, training_job
from advfast.training.loop import cosine_decay
from advfast.training.method import Method

SAMPLES, BATCH = 20, 7
DATA = torch.randn(SAMPLES, 3, 4, 4, generator=torch.Generator().manual_seed(0))

# Forked from a server that has imported these, a process starts in milliseconds.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(
    ["pytest", "torch._dynamo", "advfast.retrieval.crossmodal", "advfast.transfer"]
)


class Gan(Method):
    """Two optimisers in turn. Unless `plain`, with dropout and batch norm that is read back."""

    rate = staticmethod(cosine_decay)

    def __init__(self, plain=False, hook=None):
        extras = [] if plain else [nn.BatchNorm2d(3), nn.Dropout()]
        self.maker = nn.Sequential(nn.Conv2d(3, 3, 3, padding=1), *extras)
        self.maker.to(memory_format=torch.channels_last)
        self.critic, self.hook = nn.Sequential(nn.Flatten(), nn.Linear(48, 1)), hook
        self.optimizers = [
            torch.optim.SGD(self.critic.parameters(), 0.01, momentum=0.9),
            torch.optim.SGD(self.maker.parameters(), 0.1)
            if plain
            else torch.optim.AdamW(self.maker.parameters(), 0.01, fused=True),
        ]

    def losses(self, batch, done):
        number, x = batch["number"], batch["x"]
        if self.hook:
            x = x * (self.hook(self, number) or 1)
        fake, settled = self.maker.train()(x), self.maker.eval()(x).detach()
        yield "critic loss", (self.critic(settled) - 1).square().mean(), self.optimizers[0]
        yield "loss", self.critic(fake).square().mean(), self.optimizers[1]


def train(folder, length=None, *, plain=False, hook=None, settings=None, **options):
    """`hook(method, step)` runs within each step, and may return a factor on its batch."""
    length = length or Length(steps=12)
    progress = options.pop("progress", False)
    plan = Schedule(length, BATCH, LoopSettings.of({"checkpoint_every": 0} | options), progress)
    record = {"length": vars(length)} | (settings or {})
    with seeded(0, torch.device("cpu")), training_job(folder, "toy", record, plan, ["name"]) as job:
        method = Gan(plain, hook)
        order = enumerate(job.remaining(shuffled(SAMPLES, BATCH, 0)), job.start.steps + 1)
        batches = ({"number": number, "x": DATA[rows]} for number, rows in order)
        changing = [method.maker, method.critic]
        job.train(method, batches, samples=SAMPLES, result=method.maker, changing=changing)


class Crash(Exception):
    pass


@contextmanager
def crashing(number):
    """Any training in this block crashes at its step of that number, counted from here."""
    calls, step = itertools.count(1), loop.step

    def counted(*args):
        if next(calls) == number:
            raise Crash
        return step(*args)

    with patch.object(loop, "step", counted):
        yield


class At:
    """A hook that sends this process a signal, or else raises Crash, at a step of one rank."""

    def __init__(self, step, number=None, rank=0):
        self.step, self.number, self.rank = step, number, rank

    def __call__(self, method, step):
        if step == self.step and self.rank == (dist.get_rank() if dist.is_initialized() else 0):
            if self.number is None:
                raise Crash
            signal.raise_signal(self.number)


def weights(folder):
    return (folder / "weights.safetensors").read_bytes()


def metrics(folder, *leave_out):
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in row.items() if key not in leave_out} for row in rows]


@contextmanager
def started(function, *args, **options):
    process = PROCESSES.Process(target=function, args=args, kwargs=options)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def _as_rank(meeting, rank, count, function, args, options):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    store = dist.FileStore(str(meeting / "store"), count)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=count)
    try:
        outcome = function(*args, **options)
    except BaseException as error:
        outcome = f"{type(error).__name__}: {error}"
    (meeting / f"{rank}.json").write_text(json.dumps(outcome, default=repr))
    os._exit(0)


def on_ranks(meeting, count, function, *args, **options):
    """What each of `count` processes returned or raised, or "dead"."""
    jobs = [(meeting, rank, count, function, args, options) for rank in range(count)]
    processes = [PROCESSES.Process(target=_as_rank, args=job) for job in jobs]
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join(120)
            assert process.exitcode is not None, "a rank hangs"
    finally:
        for process in processes:
            process.kill()
    files = [meeting / f"{rank}.json" for rank in range(count)]
    return [json.loads(file.read_text()) if file.exists() else "dead" for file in files]
