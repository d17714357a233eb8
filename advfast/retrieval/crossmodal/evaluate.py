"""Attack a hashing model's queries and measure the damage."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from advfast.data.pairs import Pairs, load_pairs
from advfast.data.training import pick_decoder
from advfast.errors import InputError
from advfast.ops.seeds import seeded
from advfast.retrieval.crossmodal.attack_folder import PICTURE, QUERIES, check_open, scoring_in
from advfast.retrieval.crossmodal.budgets import Budget, make_budget
from advfast.retrieval.crossmodal.hashing import HashingModel
from advfast.retrieval.crossmodal.iterative import iterate
from advfast.retrieval.crossmodal.regenet import ReGeNet, query_shape, train_regenet
from advfast.retrieval.crossmodal.results import AttackResult, Row, TaskResult
from advfast.retrieval.crossmodal.saving import save_top_results
from advfast.retrieval.crossmodal.scoring import Task, Trial
from advfast.retrieval.crossmodal.target import Encoders, Target
from advfast.settings.base import Settings, keywords
from advfast.settings.retrieval import (
    AttackMethods,
    AttackQueriesSettings,
    ReGeNetChanges,
    ReGeNetRecipe,
)
from advfast.settings.training import Length
from advfast.training import ranks
from advfast.training.hardware import pick_device
from advfast.training.job import Schedule


class _Methods(Settings):
    methods: AttackMethods


@keywords(AttackQueriesSettings)
def attack(
    methods: str | Sequence[str], model: str | Path | HashingModel | Encoders, **options: Any
) -> AttackResult:
    """Attack the query rows with each of "regenet", "cmla", "dacm" and "pgd" in `methods`.

    Noise is always a row. ReGeNet first trains on the training rows, by default for 50 epochs.
    `out` gets the generators, the adversarial queries and results.json. Until that is there, the
    same call carries on: training resumes, and scoring starts again.
    """
    settings, names = AttackQueriesSettings.of(options), _Methods.of({"methods": methods}).methods
    out, seed, progress = settings.out, settings.seed, settings.progress
    device, precision = pick_device(settings.device), settings.precision
    sources, counts = settings.query_labels, sorted(settings.iterations)
    generator, max_queries = settings.generator, settings.max_queries
    trains, changes = "regenet" in names and generator is None, settings.given(ReGeNetChanges)
    timed = settings.length(Length()) != Length()
    if not trains and (changes or timed or settings.snapshots or settings.accumulate != 1):
        raise InputError("training settings were given, but no generator is to be trained")
    recipe, length = ReGeNetRecipe(**changes), settings.length(Length(50))
    schedule = Schedule(length, recipe.batch_size, settings, progress) if trains else None
    decoder = pick_decoder(device, settings.decoder)
    check_open(out, trains)

    encoders, pairs = _open(model, settings.data)
    if settings.threshold is not None:
        encoders = replace(encoders, threshold=settings.threshold)
    budgets: dict[str, Budget] = {
        m: make_budget(
            pairs, m, settings.eps if m == "image" else settings.text_eps, settings.words
        )
        for m in settings.modalities
    }
    regenet = None
    if generator is not None:
        regenet = ReGeNet(generator, device, precision)
        if regenet.classes != pairs.classes or regenet.vocabulary != pairs.vocabulary:
            raise InputError(f"{generator} was trained for other classes or words")
        for m, budget in budgets.items():
            regenet.check_fits(m, query_shape(pairs, m, encoders.size), budget)
    target = Target(encoders, pairs, device=device, precision=precision, progress=progress)
    if schedule:
        train_regenet(target, budgets, recipe, schedule, out, seed, decoder)
        regenet = ReGeNet(out, target.device, precision)

    # Evenly spaced, since files are often sorted by class.
    kept = min(max_queries or len(pairs.query), len(pairs.query))
    queries = pairs.query[np.arange(kept) * len(pairs.query) // kept]
    tasks = []
    ranks.check_same("attacks", [out.name, names, sources, counts, kept, repr(budgets), seed])
    with scoring_in(out, trains) as save:
        for m, budget in budgets.items():
            trials = [
                Trial(name, source, [1], partial(_generated, regenet, m, budget))
                if name == "regenet"
                else Trial(name, source, counts, partial(iterate, name, target, m, budget, counts))
                for name in names
                for source in sources
            ]
            trials.append(Trial("noise", None, [1], partial(_noise, budget)))
            with seeded(seed, target.device):
                task = Task(target, m, budget, queries, out / QUERIES, progress)
                tasks.append(_shared(task, trials))
        result = AttackResult(target.name, tasks)
        save(result)
    if ranks.is_first():
        save_top_results(out / PICTURE, result)
    return result


def _shared(task: Task, trials: list[Trial]) -> TaskResult:
    """The ranks take the trials in turn. Only the first rank's result has the examples."""
    with ranks.together():
        own = trials[ranks.rank() :: ranks.count()]
        scored = task.score(own) if own else None
    gathered = ranks.gather(scored and asdict(replace(scored, examples=[])))
    rows = [Row(**row) for part in gathered if part for row in part["rows"]]
    order = [(trial.method, trial.labels) for trial in trials]
    rows.sort(key=lambda row: order.index((row.method, row.labels)))
    examples = scored.examples if scored and ranks.is_first() else []
    return TaskResult(**gathered[0] | {"rows": rows, "examples": examples})


def _open(
    model: str | Path | HashingModel | Encoders, data: str | Path | Pairs
) -> tuple[Encoders, Pairs]:
    if isinstance(model, Encoders):
        return model, data if isinstance(data, Pairs) else load_pairs(data)
    stored = model if isinstance(model, HashingModel) else HashingModel(model)
    return stored.encoders, stored.pairs(data)


def _generated(
    regenet: ReGeNet | None, modality: str, budget: Budget, x: Tensor, labels: Tensor
) -> Iterator[Tensor]:
    assert regenet
    yield regenet(modality, x, labels, budget)


def _noise(budget: Budget, x: Tensor, labels: Tensor) -> Iterator[Tensor]:
    """The whole budget, spent in a random direction."""
    yield budget.as_saved(budget.apply(x, budget.steepest(torch.randn_like(x))), x)
