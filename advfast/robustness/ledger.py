"""What is known of each image. Every rank holds all of it, and the first one saves it."""

import json
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from itertools import chain

import torch
from pydantic import TypeAdapter
from safetensors.torch import load, save
from torch import Tensor

from advfast.errors import InputError
from advfast.robustness.images import ImageFile
from advfast.robustness.judge import Update
from advfast.robustness.schedule import Role
from advfast.training import ranks
from advfast.training.run import CHECKPOINT, RunWriter
from advfast.training.signals import HeldSignals
from advfast.training.tensor_files import plain_copies, read_tensors, serialise

UNTRIED = torch.finfo(torch.float32).max  # as a margin
_SHARING_SECONDS = 0.5


@dataclass(frozen=True)
class StageRecord:
    eps: float
    name: str
    role: Role
    attacked: int
    hits: int  # images that were right after it
    seconds: float


@dataclass
class Progress:
    """`stages` has a record for each one that is finished, over all budgets."""

    stages: list[StageRecord] = field(default_factory=list)
    seconds: float = 0.0  # spent on the next one so far
    complete: bool = False  # whether the clean rows of the image file are written, too


class Ledger:
    """Each tensor has a row for each image."""

    def __init__(self, count: int, rivals: int, checkpoint_every: float) -> None:
        self.readable = torch.zeros(count, dtype=torch.bool)
        self.clean_right, self.clean_margin = torch.zeros(count), torch.zeros(count)
        self.rivals = torch.zeros(count, rivals, dtype=torch.int64)  # the best wrong classes
        # Of the image that is held: the share of draws that were right when it was picked, and
        # of fresh ones; the stage that found it; its class; whether it is one of 8 bits.
        self.picked_at, self.right = torch.zeros(count), torch.zeros(count)
        self.stage, self.predicted = torch.full((count,), -1), torch.zeros(count, dtype=torch.int64)
        self.in_8_bits = torch.zeros(count, dtype=torch.bool)
        # The lowest margins: in this stage, and in finished ones by gradients and by any attack.
        self.margin = torch.full((count,), UNTRIED)
        self.by_gradient, self.by_any = self.margin.clone(), self.margin.clone()

        self.progress = Progress()
        self.writer: RunWriter | None = None
        self.images: ImageFile | None = None
        self._checkpoint_every, self._saved = checkpoint_every, time.monotonic()

    @property
    def alive(self) -> Tensor:
        return self.picked_at > 0

    @property
    def hits(self) -> int:
        return round(float(self.right.double().sum()))

    @property
    def clean_hits(self) -> int:
        return round(float(self.clean_right.double().sum()))

    def within(self, distance: float) -> Tensor:
        """Whether gradients have brought the margin below this share of the clean one."""
        return (self.by_gradient < distance * self.clean_margin) | (self.clean_margin <= 0)

    def _columns(self) -> dict[str, Tensor]:
        return {name: x for name, x in vars(self).items() if isinstance(x, Tensor)}

    def record(self, steps: Iterable[list[Update]], show: Callable[[], None]) -> None:
        """Take this rank's updates, and share them with the others as they come."""
        work, everyone_done = chain(steps, [None]), False
        with HeldSignals() as signals:
            while not everyone_done:
                start, done = time.monotonic(), True
                updates: list[Update] = []
                with ranks.together():
                    for step in work:
                        updates += step or ()
                        if step is not None and time.monotonic() > start + _SHARING_SECONDS:
                            done = False
                            break
                updates = _from_all_ranks(updates)
                with ranks.together():
                    for update in updates:
                        self._apply(update)
                self.progress.seconds += time.monotonic() - start
                due = time.monotonic() > self._saved + self._checkpoint_every
                busy, stop, saving = ranks.largest(not done, signals.pending, due)
                everyone_done = not busy
                show()
                if stop or saving:
                    self.save()
                if stop:
                    signals.deliver(int(stop))

    def _apply(self, update: Update) -> None:
        index, columns = update["index"].cpu(), self._columns()
        if "image" in update:
            self.stage[index] = len(self.progress.stages)
            if self.images:
                self.images.write(index.tolist(), update["image"])
        for name in update.keys() & columns.keys():
            columns[name][index] = update[name].cpu()

    def save(self) -> None:
        with ranks.together():
            if self.writer:
                if self.images:
                    self.images.sync()
                text = bytearray(json.dumps(asdict(self.progress)).encode())
                state = self._columns() | {"progress": torch.frombuffer(text, dtype=torch.uint8)}
                self.writer.write(CHECKPOINT, serialise(state))
        self._saved = time.monotonic()

    def resume(self, writer: RunWriter | None) -> bool:
        """Whether the first rank, which has the `writer`, found a checkpoint."""
        states = []
        with ranks.together():
            if writer and (writer.folder / CHECKPOINT).exists():
                states.append(read_tensors(writer.folder / CHECKPOINT, needs_checksum=True))
        for state in (states := _from_all_ranks(states)):
            try:
                self.progress = TypeAdapter(Progress).validate_json(
                    state["progress"].numpy().tobytes()
                )
                for name, column in self._columns().items():
                    column.copy_(state[name])
            except (KeyError, TypeError, ValueError, RuntimeError) as error:
                raise InputError(f"the audit's checkpoint is damaged: {error!r:.200}") from None
        return bool(states)


def _from_all_ranks(updates: list[Update]) -> list[Update]:
    if ranks.count() == 1:
        return updates
    flat = {f"{n} {name}": x for n, update in enumerate(updates) for name, x in update.items()}
    shared: dict[tuple[int, int], Update] = {}
    for rank, content in enumerate(ranks.gather_bytes(save(plain_copies(flat)))):
        for key, values in load(content).items():
            place, name = key.split()
            shared.setdefault((rank, int(place)), {})[name] = values
    return [shared[key] for key in sorted(shared)]
