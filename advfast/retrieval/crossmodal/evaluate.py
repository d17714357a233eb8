"""Attack a retrieval model's queries and measure the damage."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from advfast.errors import InputError
from advfast.ops.seeds import seeded
from advfast.results import as_stored, from_stored
from advfast.retrieval.crossmodal.attack_folder import PICTURE, QUERIES, check_open, scoring_in
from advfast.retrieval.crossmodal.generators import ReGeNet
from advfast.retrieval.crossmodal.opening import ModelLike
from advfast.retrieval.crossmodal.plan import Plan, make_plan
from advfast.retrieval.crossmodal.results import AttackResult, TaskResult
from advfast.retrieval.crossmodal.saving import save_top_results
from advfast.retrieval.crossmodal.scoring import Task, Trial
from advfast.retrieval.crossmodal.training import regenet_training
from advfast.settings.base import Commas, Settings, keywords
from advfast.settings.retrieval import (
    METHODS,
    AttackMethods,
    AttackQueriesSettings,
    EvaluateQueriesSettings,
    ReGeNetChanges,
)
from advfast.settings.training import Length
from advfast.training import ranks

AttackLike = str | Path | ReGeNet


class _Methods(Settings):
    methods: AttackMethods


class _Attacks(Settings):
    attacks: Commas[Any]


@keywords(AttackQueriesSettings)
def attack(methods: str | Sequence[str], model: ModelLike, **options: Any) -> AttackResult:
    """`train`, `evaluate` and `generate` in one, for "regenet" and the iterative `methods`.

    Noise is always a row. ReGeNet first trains on the training rows, by default for 50 epochs.
    `out` gets the generators, the adversarial queries and results.json. Until that is there, the
    same call carries on: training resumes, and scoring starts again.
    """
    settings, names = AttackQueriesSettings.of(options), _Methods.of({"methods": methods}).methods
    trains, regenet = "regenet" in names and settings.generator is None, None
    changed = settings.given(ReGeNetChanges) or settings.length(Length()) != Length()
    if not trains and (changed or settings.snapshots or settings.accumulate != 1):
        raise InputError("training settings were given, but no generator is to be trained")
    check_open(settings.out, trains)
    train = regenet_training(settings) if trains else None
    if settings.generator is not None:
        regenet = ReGeNet(settings.generator, settings.device, settings.precision)
        settings = AttackQueriesSettings.of({"target": regenet.target, **options})
    plan = make_plan(model, settings, names, regenet)
    return _scored(plan, names, train(plan) if train else regenet, settings, trains)


@keywords(EvaluateQueriesSettings)
def evaluate(
    attacks: AttackLike | Sequence[AttackLike], model: ModelLike, **options: Any
) -> AttackResult:
    """Score iterative methods and a trained ReGeNet, or its folder, on `model` and the `victims`.

    A ReGeNet brings its own modalities, budgets and target, unless others are given.
    """
    names, regenet, settings = opened_attacks(attacks, EvaluateQueriesSettings, options)
    if settings.out:
        check_open(settings.out, trains=False)
    return _scored(make_plan(model, settings, names, regenet), names, regenet, settings, False)


def opened_attacks(
    attacks: Any, kind: type[Settings], options: Mapping[str, Any]
) -> tuple[list[str], ReGeNet | None, Any]:
    """The names of the methods, any ReGeNet among them, and the settings with its defaults."""
    settings: Any = kind.of(options)
    names, regenet = [], None
    for given in _Attacks.of({"attacks": attacks}).attacks:
        name = given.lower() if isinstance(given, str) else None
        if name in (*METHODS[1:], "noise"):
            names.append(name)
            continue
        if not (isinstance(given, ReGeNet) or Path(str(given)).is_dir()):
            known = ", ".join(METHODS[1:])
            raise InputError(f"an attack is a trained ReGeNet's folder or one of {known}: {given}")
        if regenet:
            raise InputError("give one ReGeNet at a time")
        if not isinstance(given, ReGeNet):
            given = ReGeNet(given, settings.device, settings.precision)
        regenet, settings = given, kind.of({**given.settings, **options})
        names.append("regenet")
    return names, regenet, settings


def _scored(
    plan: Plan, names: Sequence[str], regenet: ReGeNet | None, settings: Any, trains: bool
) -> AttackResult:
    target, out, seed = plan.target, settings.out, settings.seed
    sources, counts = settings.query_labels, settings.iterations
    names, queries = [*dict.fromkeys([*names, "noise"])], plan.queries(settings.max_queries)
    same = [out and out.name, names, sources, counts, len(queries), repr(plan.budgets), seed]
    ranks.check_same("attacks", [*same, plan.aim, len(plan.victims)])
    with scoring_in(out, trains) if out else nullcontext() as save:
        tasks = []
        for m, budget in plan.budgets.items():
            task = Task(target, plan.victims, m, budget, queries, plan.aim, out and out / QUERIES)
            with seeded(seed, target.device):
                tasks.append(_shared(task, [*plan.trials(m, names, sources, counts, regenet)]))
        aimed = None if plan.aim is None else target.pairs.classes[plan.aim]
        relevance = "label" if target.pairs.classes else "pair"
        result = AttackResult(target.name, tasks, target.outputs, relevance, aimed)
        if regenet:
            result = replace(result, recipe=regenet.recipe.recipe)
        if save:
            save(result)
    if out and ranks.is_first():
        save_top_results(out / PICTURE, result)
    return result


def _shared(task: Task, trials: list[Trial]) -> TaskResult:
    """The ranks take the trials in turn. Only the first rank's result has the examples."""
    with ranks.together():
        own = trials[ranks.rank() :: ranks.count()]
        scored = task.score(own) if own else None
    gathered = ranks.gather(scored and as_stored(scored))
    parts = [from_stored(part, TaskResult) for part in gathered if part]
    rows = [row for part in parts for row in part.rows]
    order = [(trial.method, trial.labels) for trial in trials]
    rows.sort(key=lambda row: order.index((row.method, row.labels)))
    examples = scored.examples if scored and ranks.is_first() else []
    return replace(parts[0], rows=rows, examples=examples)
