"""What a call attacks, within which budgets and with which methods."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from advfast.errors import InputError
from advfast.retrieval.crossmodal.budgets import Budget, Replacements, make_budget
from advfast.retrieval.crossmodal.generators import ReGeNet, query_shape
from advfast.retrieval.crossmodal.inputs import OTHER, Batch, Inputs
from advfast.retrieval.crossmodal.iterative import iterate
from advfast.retrieval.crossmodal.opening import open_systems, target_class
from advfast.retrieval.crossmodal.scoring import Trial
from advfast.retrieval.crossmodal.system import System
from advfast.retrieval.crossmodal.target import Target
from advfast.retrieval.crossmodal.wording import wording_of
from advfast.training.hardware import pick_device

DEFAULT_WORDS = 3


@dataclass(frozen=True)
class Plan:
    """`aim` is the column of the target class, if there is one."""

    inputs: Inputs
    victims: list[System]
    budgets: dict[str, Budget]
    aim: int | None

    @property
    def target(self) -> Target:
        if not isinstance(self.inputs, Target):
            raise InputError("iterative methods and inferred labels need the model")
        return self.inputs

    def queries(self, most: int | None, rows: np.ndarray | None = None) -> np.ndarray:
        """Those that lack the target, evenly spaced, since files are often sorted by class."""
        pairs = self.inputs.pairs
        rows = pairs.query if rows is None else rows
        if self.aim is not None:
            rows = rows[~pairs.labels[rows, self.aim]]
        kept = min(most or len(rows), len(rows))
        return rows[np.arange(kept) * len(rows) // kept]

    def trials(
        self,
        modality: str,
        methods: Sequence[str],
        sources: Sequence[str],
        counts: Sequence[int],
        regenet: ReGeNet | None,
    ) -> Iterator[Trial]:
        budget = self.budgets[modality]
        for name in methods:
            if name == "noise":
                yield Trial(name, None, [1], partial(_noise, budget))
                continue
            if name == "regenet":
                steps, run = [1], partial(_generated, regenet, modality, budget)
            else:
                steps = sorted(counts)
                run = partial(iterate, name, self.target, modality, budget, steps, aim=self.aim)
            yield from (Trial(name, source, steps, run) for source in sources)


def make_plan(
    model: Any, settings: Any, methods: Sequence[str], regenet: ReGeNet | None = None
) -> Plan:
    (encoders, *others), pairs = open_systems(model, settings, regenet)
    device, progress = pick_device(settings.device), settings.progress
    target = Target(encoders, pairs, device=device, precision=settings.precision, progress=progress)
    victims = [System(other, pairs, device=device, progress=progress) for other in others]
    plan = plan_for(target, settings, methods, regenet, victims)
    needs_gradient = set(methods) - {"noise", "regenet" if regenet else ""}
    for m, budget in plan.budgets.items():
        if needs_gradient and not isinstance(budget, Replacements):
            target.check_gradient(m)
        target.index(OTHER[m])  # which refuses unfit outputs before any training
    return plan


def plan_for(
    inputs: Inputs,
    settings: Any,
    methods: Sequence[str],
    regenet: ReGeNet | None,
    victims: Sequence[System] = (),
) -> Plan:
    pairs = inputs.pairs
    aim = target_class(pairs, settings.target)
    if aim is None and "dhta" in methods:
        raise InputError("dhta steers queries to a label: give a target")
    budgets = {m: _budget(inputs, m, settings, regenet) for m in settings.modalities}
    for victim in victims if "text" in budgets else ():
        if victim.text_input != inputs.text_input:
            raise InputError(
                f"{victim.name} takes texts as {victim.text_input}, not as {inputs.text_input}:"
                " attack only the modality image"
            )
    if regenet:
        words = not isinstance(budgets.get("text"), Replacements | None)
        if regenet.classes != pairs.classes or (words and regenet.vocabulary != pairs.vocabulary):
            raise InputError(f"{regenet.folder} was trained for other classes or words")
        if regenet.target != (None if aim is None else pairs.classes[aim]):
            raise InputError(f"{regenet.folder} was trained for the target {regenet.target}")
        for m, budget in budgets.items():
            regenet.check_fits(m, query_shape(inputs, m, budget), budget)
    return Plan(inputs, list(victims), budgets, aim)


def _budget(inputs: Inputs, modality: str, settings: Any, regenet: ReGeNet | None) -> Budget:
    if modality == "image" or inputs.text_input == "vectors":
        eps = settings.eps if modality == "image" else settings.text_eps
        return make_budget(inputs.pairs, modality, eps, settings.words)
    if "text_eps" in settings.given():
        raise InputError(f"text_eps is for vectors: for {inputs.text_input}, give words")
    stored = regenet.budgets.get("text") if regenet else None
    reused = isinstance(stored, Replacements) and stored.wording.text_input == inputs.text_input
    wording = stored.wording if isinstance(stored, Replacements) and reused else wording_of(inputs)
    return Replacements(settings.words or DEFAULT_WORDS, wording)


def _generated(
    regenet: ReGeNet | None, modality: str, budget: Budget, x: Batch, labels: Tensor
) -> Iterator[Batch]:
    assert regenet
    yield regenet.within(budget, modality, x, labels)


def _noise(budget: Budget, x: Batch, labels: Tensor) -> Iterator[Batch]:
    yield budget.noise(x)
