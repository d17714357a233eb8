"""A training in a run folder: resumed where it stopped, shared among the ranks, and saved."""

import warnings
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from torch import nn

from advfast.errors import InputError
from advfast.settings.training import Length, LoopSettings
from advfast.training import ranks
from advfast.training.checkpoint import Checkpoint, State
from advfast.training.identity import differences
from advfast.training.loop import Keeper, Position, fit, piece_shares
from advfast.training.method import Method
from advfast.training.progress import announce
from advfast.training.run import CHECKPOINT, SETTINGS, SKIPPED, WEIGHTS, RunWriter, new_run
from advfast.training.signals import HeldSignals

_FIRST_SECONDS = 2  # an early checkpoint shows at once whether the disk has room


@dataclass(frozen=True)
class Schedule:
    """How a training proceeds. `batch_size` counts the samples of all ranks and pieces."""

    length: Length
    batch_size: int
    loop: LoopSettings
    progress: bool = True

    def __post_init__(self) -> None:
        piece_shares(self.batch_size, self.loop.accumulate)


@contextmanager
def training_job(
    folder: Path,
    kind: str,
    settings: Mapping[str, Any],
    schedule: Schedule,
    labels: Collection[str] = (),
    *,
    may_be_finished: bool = False,
) -> Iterator["Job"]:
    """Every rank enters with the same settings; the first one holds the folder.

    `settings` must cover the data and the models, since only the same ones may resume a run.
    `labels` are their dotted keys that only name something, such as the path of the data.
    """
    settings = {**settings, "snapshots": schedule.loop.snapshots}
    first, *others = ranks.gather(settings | {"out": folder.name})
    if changes := [change for other in others for change in differences(first, other, labels)]:
        raise InputError(
            f"the ranks have different settings ({changes[0]}): give them all the same, or let"
            " each work by itself within advfast.training.ranks.alone()"
        )
    with ExitStack() as stack:
        with ranks.together():
            if ranks.is_first():
                run = new_run(folder, kind, settings, labels, may_be_finished=may_be_finished)
                stack.enter_context(run)
        with ranks.together():
            job = Job(folder, schedule)
        ranks.check_same(f"files in {folder}", [job.finished, job.stamp, job.start.steps])
        yield job


class Job(Keeper):
    def __init__(self, folder: Path, schedule: Schedule) -> None:
        self.folder, self.schedule, self.finished = folder, schedule, (folder / WEIGHTS).exists()
        if not (folder / SETTINGS).exists():
            raise InputError(f"every rank must reach the same folder {folder}")
        self.stamp = zlib.crc32((folder / SETTINGS).read_bytes())
        self._run, self._signals = RunWriter(folder), HeldSignals()
        self._checkpoint, self._skipped = None, dict[str, str]()
        if (folder / CHECKPOINT).exists() and not self.finished:
            self._checkpoint = Checkpoint.read(folder / CHECKPOINT)
            if self._checkpoint.facts["settings"] != self.stamp:
                raise InputError(f"{folder / CHECKPOINT} was not written for this {SETTINGS}")
            self.start = Position(**self._checkpoint.facts["position"])
            self._skipped = self._checkpoint.facts["skipped"]
        self._saved = self.start

    def remaining(self, order: Iterable[Sequence[int]]) -> Iterator[list[int]]:
        """This rank's part of each batch of indices that is still to be trained on."""
        for batch in islice(order, self.start.steps, None):
            yield list(batch[ranks.part(len(batch))])

    def train(
        self,
        method: Method,
        batches: Iterable[Any],
        *,
        samples: int,
        result: nn.Module,
        changing: Sequence[nn.Module],
        skipped: Callable[[], Mapping[Any, str]] = dict,
    ) -> None:
        """Train to the end and save `result`. `changing` are all modules that training changes.

        `batches` follow `remaining`. Call this within `seeded`: it sets torch's random state.
        `skipped` has a line on each image that this rank found unreadable, under a lasting key.
        """
        self._samples, self._result, self._newly_skipped = samples, result, skipped
        self._state, schedule = State(changing, method.optimizers, method.scaler), self.schedule
        with ranks.together():
            # The first batch may take long, and until it comes a signal has nothing to wait for.
            rest = iter(batches)
            batches = chain([next(rest)], rest)
            self._resume()
        if not self.start.steps:
            self._state.align()
        with self._signals, ranks.in_step(), self._naming_the_checkpoint():
            fit(
                method, batches, schedule.length, batch_size=schedule.batch_size, samples=samples,
                log=lambda metrics: self._write(lambda: self._run.log(metrics)),
                show_progress=schedule.progress, accumulate=schedule.loop.accumulate, keeper=self,
            )  # fmt: skip
            self._count_skipped()
            self._write(self._finish)

    def signal(self) -> int:
        return self._signals.pending

    def due(self, position: Position) -> bool:
        # The gaps start short and double, so that a brief run has checkpoints too.
        gap = min(max(self._saved.seconds, _FIRST_SECONDS), self.schedule.loop.checkpoint_every)
        return position.seconds - self._saved.seconds >= gap or bool(self._ended_epochs(position))

    def keep(self, position: Position, signal: int) -> None:
        tensors = self._state.capture()
        self._count_skipped()

        def save() -> None:
            facts = {"position": asdict(position), "settings": self.stamp, "split": self._split()}
            facts |= {"metrics": self._run.settle_metrics(), "skipped": self._skipped}
            self._run.write(CHECKPOINT, Checkpoint(facts, tensors).content())

        self._write(save)
        self._saved = position
        # Only now: a snapshot is never ahead of the checkpoint, so no resume can contradict it.
        self._write(self._snapshot)
        if signal:
            text = f"saved step {position.steps} in {self.folder}: the same command resumes it"
            announce(text, self.schedule.progress)
            self._signals.deliver(signal)

    def _resume(self) -> None:
        self._state.separate(self.start.steps)
        checkpoint, self._checkpoint = self._checkpoint, None
        if checkpoint is None:
            return
        try:
            self._state.restore(checkpoint.tensors)
        except (LookupError, RuntimeError, ValueError) as error:
            reason = repr(error)[:200]
            raise InputError(f"{self.folder / CHECKPOINT} does not fit: {reason}") from error
        announce(f"resuming {self.folder} after step {self.start.steps}", self.schedule.progress)
        if ranks.is_first():
            self._run.cut_metrics(checkpoint.facts["metrics"])
            self._snapshot()
            if (before := checkpoint.facts["split"]) != self._split():
                warnings.warn(
                    f"{self.folder} goes on with {self._split()}, after {before}: the batches stay"
                    " the same, but batch norm and the random draws do not",
                    stacklevel=2,
                )

    def _count_skipped(self) -> None:
        for found in ranks.gather(self._newly_skipped()):
            self._skipped |= found

    def _finish(self) -> None:
        if self._skipped:
            lines = "".join(f"{line}\n" for line in sorted(self._skipped.values()))
            self._run.write(SKIPPED, lines.encode(errors="backslashreplace"))
        self._run.finish(self._result.state_dict())
        if self._skipped:
            text = f"skipped {len(self._skipped)} unreadable image(s): see {self.folder / SKIPPED}"
            warnings.warn(text, stacklevel=2)

    def _split(self) -> str:
        return f"{ranks.count()} rank(s) × {self.schedule.loop.accumulate} piece(s)"

    def _ended_epochs(self, position: Position) -> range:
        """The epochs that need a snapshot after the last step."""
        if not self.schedule.loop.snapshots:
            return range(0)
        steps = (position.steps - 1, position.steps)
        return range(*(count * self.schedule.batch_size // self._samples + 1 for count in steps))

    def _snapshot(self) -> None:
        for epoch in self._ended_epochs(self._saved):
            self._run.snapshot(epoch, self._result.state_dict())

    def _write(self, action: Callable[[], None]) -> None:
        with ranks.together():
            if ranks.is_first():
                action()

    @contextmanager
    def _naming_the_checkpoint(self) -> Iterator[None]:
        try:
            yield
        except (OSError, FloatingPointError) as error:
            if self._saved.steps:
                error.add_note(f"{self.folder} keeps its checkpoint of step {self._saved.steps}")
            raise
