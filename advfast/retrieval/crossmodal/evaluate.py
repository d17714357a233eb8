"""Attack a hashing model's queries and measure the damage."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from advfast.data.pairs import Pairs, load_pairs
from advfast.data.training import pick_decoder
from advfast.errors import InputError
from advfast.retrieval.crossmodal.attack_folder import QUERIES, check_open, scoring_in
from advfast.retrieval.crossmodal.budgets import Budget, make_budget
from advfast.retrieval.crossmodal.hashing import HashingModel
from advfast.retrieval.crossmodal.inputs import MODALITIES
from advfast.retrieval.crossmodal.iterative import OBJECTIVES, iterate
from advfast.retrieval.crossmodal.regenet import ReGeNet, Settings, query_shape, train_regenet
from advfast.retrieval.crossmodal.results import AttackResult, Row, TaskResult
from advfast.retrieval.crossmodal.scoring import Task, Trial
from advfast.retrieval.crossmodal.target import Encoders, Target
from advfast.training import ranks
from advfast.training.hardware import pick_device
from advfast.training.job import CHECKPOINT_SECONDS, Plan
from advfast.training.loop import Length, seeded

METHODS = ("regenet", *OBJECTIVES)
MAX_ITERATIONS = 100_000


def attack(
    methods: str | Sequence[str],
    model: str | Path | HashingModel | Encoders,
    *,
    data: str | Path | Pairs,
    out: str | Path,
    eps: float = 8 / 255,
    text_eps: float = 0.05,
    words: int | None = None,
    modalities: str | Sequence[str] = MODALITIES,
    query_labels: str | Sequence[str] = ("given", "inferred"),
    iterations: Sequence[int] = (1, 10, 100),
    max_queries: int | None = None,
    generator: str | Path | None = None,
    threshold: float | None = None,
    epochs: float | None = None,
    steps: int | None = None,
    minutes: float | None = None,
    accumulate: int = 1,
    checkpoint_every: float = CHECKPOINT_SECONDS,
    snapshots: bool = False,
    seed: int = 0,
    device: str | torch.device | None = None,
    precision: str = "auto",
    decoder: str = "auto",
    progress: bool = True,
    **settings: Any,
) -> AttackResult:
    """Attack the query rows with each of "regenet", "cmla", "dacm" and "pgd" in `methods`.

    Images may change by `eps`, and texts by `text_eps` or else by `words` words. Labels are
    "given", or "inferred" from a query's nearest database items. Noise is always a row.
    `threshold` replaces that of `Encoders`: 0.5 for sigmoid outputs.

    ReGeNet first trains on the training rows, by default for 50 epochs, with `settings` such as
    `gcn=False`; `generator` names an earlier attack's folder to use instead. `out` gets the
    generators, the adversarial queries and results.json. Until that is there, the same call
    carries on: training resumes, and scoring starts again.
    """
    out, names = Path(out), _chosen("method", methods, METHODS)
    sources = _chosen("query labels", query_labels, ("given", "inferred"))
    counts = sorted(set(iterations))
    if not counts or not 1 <= counts[0] <= counts[-1] <= MAX_ITERATIONS:
        raise InputError(f"iterations must lie in 1 to {MAX_ITERATIONS:,}, not {list(iterations)}")
    if max_queries is not None and max_queries < 1:
        raise InputError(f"max_queries must be at least 1, not {max_queries}")
    if unknown := settings.keys() - {field.name for field in fields(Settings)}:
        raise InputError(f"unknown setting {min(unknown)!r}")
    trains = "regenet" in names and generator is None
    lengths = [x for x in (epochs, steps, minutes) if x is not None]
    if not trains and (settings or lengths or snapshots or accumulate != 1):
        raise InputError("training settings were given, but no generator is to be trained")
    training, length = Settings(**settings), Length.of(epochs, steps, minutes, Length(50))
    plan = None
    if trains:
        plan = Plan(length, training.batch_size, accumulate, checkpoint_every, snapshots, progress)
    decoder = pick_decoder(pick_device(device), decoder)
    check_open(out, trains)

    encoders, pairs = _open(model, data)
    if threshold is not None:
        encoders = replace(encoders, threshold=threshold)
    budgets = {
        m: make_budget(pairs, m, eps if m == "image" else text_eps, words)
        for m in _chosen("modalities", modalities, MODALITIES)
    }
    regenet = None
    if generator is not None:
        regenet = ReGeNet(generator, device, precision)
        if regenet.classes != pairs.classes or regenet.vocabulary != pairs.vocabulary:
            raise InputError(f"{generator} was trained for other classes or words")
        for m, budget in budgets.items():
            regenet.check_fits(m, query_shape(pairs, m, encoders.size), budget)
    target = Target(encoders, pairs, device=device, precision=precision, progress=progress)
    if plan:
        train_regenet(target, budgets, training, plan, out, seed, decoder)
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


def _chosen(what: str, given: str | Sequence[str], allowed: Sequence[str]) -> list[str]:
    parts = given.split(",") if isinstance(given, str) else given
    names = list(dict.fromkeys(part.strip().lower() for part in parts))
    if not names or not set(names) <= set(allowed):
        raise InputError(f"{what} must be among {', '.join(allowed)}, not {given!r}")
    return names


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
