"""Run attacks on the queries of one modality, and time, score and save the results."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from advfast.ops.pieces import Pieces
from advfast.ops.precision import ieee_fp32
from advfast.retrieval.crossmodal.budgets import Budget
from advfast.retrieval.crossmodal.inputs import OTHER, Batch
from advfast.retrieval.crossmodal.results import Row, Scores, TaskResult, Victim
from advfast.retrieval.crossmodal.saving import QueryWriter, examples
from advfast.retrieval.crossmodal.system import System
from advfast.retrieval.crossmodal.target import Target
from advfast.retrieval.metrics import chance_map
from advfast.training.progress import progress_bar


@dataclass(frozen=True)
class Trial:
    """`run(queries, labels)` yields adversarial queries after each of the iteration `counts`."""

    method: str
    labels: str | None
    counts: Sequence[int]
    run: Callable[[Batch, Tensor], Iterator[Batch]]

    @property
    def name(self) -> str:
        return f"{self.method}-{self.labels}" if self.labels else self.method


@dataclass(frozen=True)
class Task:
    """Queries are made on `target`, and scored on it and on the `victims`."""

    target: Target
    victims: Sequence[System]
    modality: str
    budget: Budget
    queries: np.ndarray
    aim: int | None
    out: Path | None

    @property
    def _systems(self) -> list[System]:
        return [self.target, *self.victims]

    @torch.no_grad()
    def score(self, trials: Sequence[Trial]) -> TaskResult:
        """Run and score each trial. The examples come from the first."""
        target, modality, aim = self.target, self.modality, self.aim
        if {trial.method for trial in trials} - {"regenet", "noise"}:
            target.prepare(self.budget)
        # The victims see the clean queries as they see the others: at the target's size.
        (clean,), _ = self._run(Trial("clean", None, [1], lambda x, _: iter([x])), None)
        outcomes = [self._run(trial, self.out) for trial in trials]
        own, *ceilings = (None if aim is None else x.ceiling(modality, aim) for x in self._systems)
        relevance = target.pairs.relevance
        return TaskResult(
            modality,
            str(self.budget),
            len(self.queries),
            clean.map,
            chance_map(relevance[self.queries], relevance[target.database[OTHER[modality]]]),
            [row for rows, _ in outcomes for row in rows],
            examples(
                target,
                modality,
                self.budget,
                int(self.queries[0]),
                outcomes[0][1],
                trials[0].method,
            ),
            clean.recall,
            clean.t_map,
            own,
            [
                Victim(victim.name, victim.outputs, scores, best)
                for victim, scores, best in zip(self.victims, clean.victims, ceilings, strict=True)
            ],
        )

    def _attack(self, trial: Trial, rows: np.ndarray, x: Batch) -> Iterator[tuple[Batch, float]]:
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

    def _run(self, trial: Trial, out: Path | None) -> tuple[list[Row], Batch]:
        """The trial's rows of results, and its first adversarial query as a batch."""
        target, modality = self.target, self.modality
        batches = target.batches(modality, self.queries)
        writer = out and QueryWriter(out / f"{modality}-{trial.name}", target.pairs, self.budget)
        outputs: list[list[list[Tensor]]] = []  # of each piece, at each count, for each system
        firsts: list[Batch] = []
        totals = np.zeros((len(trial.counts), 2))

        def attack(rows: np.ndarray, x: Batch, piece: slice) -> np.ndarray:
            rows, x = rows[piece], x[piece]
            if not firsts and trial.counts[0] <= 10:  # the first call also sets kernels up
                next(self._attack(trial, rows, x))
            found, sums = [], []
            for adversarial, seconds in self._attack(trial, rows, x):
                with ieee_fp32():
                    found.append([system.exact[modality](adversarial) for system in self._systems])
                sums.append((self.budget.perceptibility(adversarial, x).sum().item(), seconds))
            if writer:
                writer.add(rows, x, adversarial)
            if not firsts:
                firsts.append(adversarial[:1])
            outputs.append(found)
            return np.array(sums)

        pieces, title = Pieces(), f"{modality} queries, {trial.name}"
        with progress_bar(title, target.shows_progress(modality)) as update:
            for done, (rows, x) in enumerate(
                zip(batches, target.load(modality, batches), strict=True)
            ):
                totals += sum(pieces(partial(attack, rows, x), len(rows)))
                update((done + 1) / len(batches), f"{len(self.queries)} queries")
        if writer:
            writer.close()
        results, means = [], (totals / len(self.queries)).tolist()
        for count, parts, mean in zip(trial.counts, zip(*outputs, strict=True), means, strict=True):
            own, *others = self._scores(parts)
            row = Row(trial.method, trial.labels, count, own.map, *mean)
            results.append(replace(row, recall=own.recall, t_map=own.t_map, victims=others))
        return results, firsts[0]

    def _scores(self, pieces: Sequence[list[Tensor]]) -> Iterator[Scores]:
        for system, *parts in zip(self._systems, *pieces, strict=True):
            yield system.score(self.modality, torch.cat(parts), self.queries, self.aim)
