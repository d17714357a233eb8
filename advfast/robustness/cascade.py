"""Run the stages in turn, each on the images that are still right."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from advfast.data.sources import ImageSource
from advfast.evasion.batch import Ball, Rows, run
from advfast.ops.quantise import as_floats
from advfast.ops.seeds import seeded
from advfast.robustness.judge import Judge, Update
from advfast.robustness.ledger import UNTRIED, Ledger, StageRecord
from advfast.robustness.results import eps_text
from advfast.robustness.schedule import FAR, Role, Stage
from advfast.shapes import Shape
from advfast.training import ranks
from advfast.training.progress import progress_bar

_MANY = 0.05  # of the survivors


@dataclass(frozen=True)
class Images:
    """The labelled images, in batches on the device."""

    source: ImageSource
    labels: Tensor
    shape: Shape
    device: torch.device
    batch_size: int

    def batches(self, index: Tensor, *, skip: bool = False) -> Iterator[Rows]:
        order = [part.tolist() for part in index.split(self.batch_size) if len(part)]
        for read, pixels in self.source.batches(order, self.shape, skip=skip):
            own = torch.tensor(read, device=self.device)
            clean = as_floats(pixels.to(self.device))
            yield Rows(clean=clean, label=self.labels[read].to(self.device), index=own)


@dataclass(frozen=True)
class Cascade:
    images: Images
    judge: Judge
    ledger: Ledger
    seed: int
    progress: bool

    def clean_pass(self, skip_unreadable: bool) -> None:
        ledger, index = self.ledger, torch.arange(len(self.images.labels))
        batches = self.images.batches(_own_share(index), skip=skip_unreadable)
        with progress_bar("clean images", self.progress) as update, self._seeded("clean"):
            ledger.record(
                ([self.judge.clean(rows)] for rows in batches),
                lambda: update(float(ledger.readable.float().mean()), f"{len(index):,} images"),
            )

    def attack(self, ball: Ball, stages: Sequence[Stage], masked: bool) -> None:
        """Those of a budget's `stages` that are not yet finished."""
        finished = sum(record.eps == ball.eps for record in self.ledger.progress.stages)
        for name, alike in groupby(stages[finished:], lambda stage: stage.name):
            group = list(alike)
            shown = self.progress and bool(self._wanted(group[0], ball, masked).any())
            with progress_bar(f"{name} at {eps_text(ball.eps)}", shown) as update:
                for place, stage in enumerate(group):
                    wanted = self._wanted(stage, ball, masked)
                    self._run(stage, ball, wanted, partial(self._show, update, place, len(group)))

    def _show(
        self, update: Callable[[float, str], None], place: int, count: int, share: float
    ) -> None:
        bound = self.ledger.hits / int(self.ledger.readable.sum())
        update((place + share) / count, f"robust accuracy at most {bound:.2%}")

    def _wanted(self, stage: Stage, ball: Ball, masked: bool) -> Tensor:
        runs = not stage.if_misled or masked or self._misled(ball)
        return self.ledger.alive & self.ledger.within(stage.within) & runs

    def _misled(self, ball: Ball) -> bool:
        """Whether the later stages broke many images, or a cross-check any that seemed far off."""
        ledger = self.ledger
        if self.judge.draws > 1:  # any stage may owe a random model's errors to luck
            return False

        def broken_by(role: Role) -> Tensor:
            records = enumerate(ledger.progress.stages)
            places = [n for n, record in records if (record.eps, record.role) == (ball.eps, role)]
            return torch.isin(ledger.stage, torch.tensor(places, dtype=torch.int64)) & ~ledger.alive

        checked = broken_by("cross-check")
        many = (checked | broken_by("long")).sum() > 2 + _MANY * ledger.alive.sum()
        return bool(many or (checked & ~ledger.within(FAR)).any())

    def _run(self, stage: Stage, ball: Ball, wanted: Tensor, show: Callable[[float], None]) -> None:
        ledger, records = self.ledger, self.ledger.progress.stages
        wanted = wanted | (ledger.margin != UNTRIED)
        index = (wanted & (ledger.margin == UNTRIED)).nonzero()[:, 0]
        count = int(wanted.sum())
        if len(index):
            with self._seeded(len(records)):
                steps = self._steps(stage, ball, _own_share(index))
                ledger.record(steps, lambda: show(int((ledger.margin != UNTRIED).sum()) / count))
        else:
            show(1)
        if stage.role != "cross-check":
            ledger.by_gradient = ledger.by_gradient.minimum(ledger.margin)
        ledger.by_any = ledger.by_any.minimum(ledger.margin)
        ledger.margin.fill_(UNTRIED)
        seconds, ledger.progress.seconds = ledger.progress.seconds, 0.0
        records.append(StageRecord(ball.eps, stage.name, stage.role, count, ledger.hits, seconds))

    def _steps(self, stage: Stage, ball: Ball, index: Tensor) -> Iterator[list[Update]]:
        """What each step of the search finds. An image's new state comes in one step, whole."""
        ledger, size, found = self.ledger, self.images.batch_size, []
        first_seed = zlib.crc32(f"{self.seed} {len(ledger.progress.stages)}".encode())

        def prepared(rows: Rows) -> Rows:
            own, device = rows.index.cpu(), rows.index.device
            rows.seed = (first_seed + 2_654_435_761 * rows.index) % 2**32
            for name in ("picked_at", "clean_margin", "by_gradient"):
                setattr(rows, name, getattr(ledger, name)[own].to(device))
            if stage.rival is not None:
                rows.rival = ledger.rivals[own, stage.rival].to(device)
            return rows

        def confirm(rows: Rows) -> Tensor:
            # A random model is first pushed as far as it goes, so that it errs in most draws.
            if self.judge.draws > 1:
                return torch.zeros_like(rows.index, dtype=torch.bool)
            found.append(self.judge.improved(rows, ball))
            return torch.isin(rows.index, found[-1]["index"])

        batches = stage.starts(map(prepared, self.images.batches(index)), size)
        for ended in run(stage.search, batches, size, confirm):
            if ended and self.judge.draws > 1:
                found.append(self.judge.improved(ended, ball))
            if ended:
                found.append({"index": ended.index, "margin": ended.margin.clamp(max=UNTRIED / 2)})
            yield found
            found = []

    def _seeded(self, stage: object) -> AbstractContextManager[None]:
        """For the model's own draws."""
        seed = zlib.crc32(f"{self.seed} {stage} {ranks.rank()}".encode())
        return seeded(seed, self.images.device)


def _own_share(index: Tensor) -> Tensor:
    """Every so many, since hard images may lie together."""
    return index[ranks.rank() :: ranks.count()]
