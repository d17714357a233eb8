"""Run attacks on the queries of one modality, and time, score and save the results."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from advfast.ops.pieces import Pieces
from advfast.ops.precision import ieee_fp32
from advfast.retrieval.crossmodal.budgets import Budget, Words
from advfast.retrieval.crossmodal.inputs import chunks
from advfast.retrieval.crossmodal.results import Row, TaskResult
from advfast.retrieval.crossmodal.saving import QueryWriter, example, word_changes
from advfast.retrieval.crossmodal.target import Target, batch_size_for, encode
from advfast.retrieval.metrics import chance_map
from advfast.training.progress import progress_bar


@dataclass(frozen=True)
class Trial:
    """`run(queries, labels)` yields adversarial queries after each of the iteration `counts`."""

    method: str
    labels: str | None
    counts: Sequence[int]
    run: Callable[[Tensor, Tensor], Iterator[Tensor]]

    @property
    def name(self) -> str:
        return f"{self.method}-{self.labels}" if self.labels else self.method


def perceptibility(adversarial: Tensor, clean: Tensor) -> Tensor:
    """PER of each sample: its root mean square change."""
    return (adversarial - clean).flatten(1).square().mean(1).sqrt()


@dataclass(frozen=True)
class Task:
    target: Target
    modality: str
    budget: Budget
    queries: np.ndarray
    out: Path
    progress: bool

    @torch.no_grad()
    def score(self, trials: Sequence[Trial]) -> TaskResult:
        """Run and score each trial. The examples come from the first."""
        target, modality, pairs = self.target, self.modality, self.target.pairs
        outcomes = [self._run(trial) for trial in trials]
        codes = encode(
            target.exact[modality], pairs, modality, self.queries, target.size, target.device, False
        )
        row, attacked = int(self.queries[0]), outcomes[0][1]
        clean, note = next(target.load(modality, [[row]]))[0], f"[values moved by ≤ {self.budget}] "
        if isinstance(self.budget, Words):
            added, removed = word_changes(pairs, clean, attacked).values()
            note = f"[{' '.join([f'+{w}' for w in added] + [f'−{w}' for w in removed])}] "
        return TaskResult(
            modality,
            str(self.budget),
            len(self.queries),
            target.score(modality, codes, self.queries),
            chance_map(pairs.labels[self.queries], pairs.labels[pairs.database]),
            [row for rows, _ in outcomes for row in rows],
            [
                example(target, modality, row, clean, "clean query"),
                example(target, modality, row, attacked, f"after {trials[0].method}", note),
            ],
        )

    def _attack(self, trial: Trial, rows: np.ndarray, x: Tensor) -> Iterator[tuple[Tensor, float]]:
        """Yield the adversarial batch at each count, with the attack's own seconds so far."""
        start, seconds = self._clock(), 0.0
        labels = (
            self.target.infer_labels(self.modality, x)
            if trial.labels == "inferred"
            else self.target.labels(rows)
        )
        for adversarial in trial.run(x, labels):
            seconds += self._clock() - start
            yield adversarial, seconds
            start = self._clock()

    def _clock(self) -> float:
        if self.target.device.type == "cuda":
            torch.cuda.synchronize(self.target.device)
        return time.perf_counter()

    def _run(self, trial: Trial) -> tuple[list[Row], Tensor]:
        """The trial's rows of results, and its first adversarial query."""
        target, modality = self.target, self.modality
        batches = chunks(self.queries, batch_size_for(target.pairs, modality, target.device))
        stem = self.out / f"{modality}-{trial.name}"
        writer = QueryWriter(stem, target.pairs, isinstance(self.budget, Words))
        codes: list[list[Tensor]] = []  # of each piece, at each count
        firsts: list[Tensor] = []
        totals = np.zeros((len(trial.counts), 2))

        def attack(rows: np.ndarray, x: Tensor, piece: slice) -> tuple[list[Tensor], np.ndarray]:
            rows, x = rows[piece], x[piece]
            if not firsts and trial.counts[0] <= 10:  # the first call also sets kernels up
                next(self._attack(trial, rows, x))
            found, sums = [], []
            for adversarial, seconds in self._attack(trial, rows, x):
                with ieee_fp32():
                    found.append(target.exact[modality](adversarial))
                sums.append((perceptibility(adversarial, x).sum().item(), seconds))
            writer.add(rows, x, adversarial)
            if not firsts:
                firsts.append(adversarial[0])
            return found, np.array(sums)

        pieces = Pieces()
        with progress_bar(
            f"{modality} queries, {trial.name}", self.progress and modality == "image"
        ) as update:
            for done, (rows, x) in enumerate(
                zip(batches, target.load(modality, batches), strict=True)
            ):
                for found, sums in pieces(partial(attack, rows, x), len(rows)):
                    codes.append(found)
                    totals += sums
                update((done + 1) / len(batches), f"{len(self.queries)} queries")
        writer.close()
        by_count = zip(*codes, strict=True)
        scores = [target.score(modality, torch.cat(parts), self.queries) for parts in by_count]
        means = (totals / len(self.queries)).tolist()
        return [
            Row(trial.method, trial.labels, count, score, *mean)
            for count, score, mean in zip(trial.counts, scores, means, strict=True)
        ], firsts[0]
