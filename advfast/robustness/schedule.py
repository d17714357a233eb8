"""Which attacks run in what order, on which images, and for how long.

An image's distance is the lowest margin that gradient attacks have reached, over its clean margin.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from advfast.evasion.batch import Ball, Rows, Search, run
from advfast.evasion.fab import FAB
from advfast.evasion.gradient import APGD, PGD
from advfast.evasion.objective import Objective
from advfast.evasion.square import QUERIES, Square
from advfast.models.classifier import FrozenClassifier
from advfast.ops.projected_step import project
from advfast.settings.transfer import DEFAULT_EPS
from advfast.transfer.attacks.adversary import Adversary

VERSION = 1  # a run resumes only under the same stages
FAR = 0.7
_NEAR, _NEAREST = 0.3, 0.1
_FIRST_RIVALS = 3
_SHORT, _MEDIUM, _LONG, _QUERIES = 10, 20, 100, 4000
_HOPE, _SLOW_START = 3, 2000


# What it says of the gradients if a stage breaks an image. A quick one is meant to. Many for a long
# one show a rough loss. A cross-check does not follow the loss within the budget.
Role = Literal["quick", "long", "cross-check"]


@dataclass(frozen=True)
class Stage:
    name: str
    search: Search
    role: Role
    within: float = torch.inf  # the distance of the images that it takes
    rival: int | None = None  # the place among the wrong classes of the one to aim at
    if_misled: bool = False  # whether it runs only once the gradients have proved a poor guide
    starts: Callable[[Iterable[Rows], int], Iterable[Rows]] = lambda batches, _: batches


@dataclass(frozen=True)
class Schedule:
    """`rough` may compute in bf16, whose logits are too coarse for the last steps or for Square."""

    exact: Objective
    rough: Objective
    given: Sequence[Adversary]
    surrogates: Sequence[FrozenClassifier]
    rivals: int
    full: bool
    has_gradient: bool

    def stages(self, ball: Ball) -> Iterator[Stage]:
        for attack in self.given:
            yield Stage(attack.name, _Once(attack, self.rough, ball), "quick")
        for surrogate in self.surrogates:
            search = APGD(replace(self.rough, surrogate=surrogate), ball, _MEDIUM)
            yield Stage(f"APGD from {surrogate.name}", search, "quick")
        if self.has_gradient:
            yield Stage("PGD", PGD(self.rough, ball, _SHORT), "quick")
        if self.full:
            yield from self._autoattack(ball)
            return
        if self.has_gradient:
            yield from self._where_it_pays(ball)
        for stage in self._autoattack(ball):
            yield replace(stage, name=f"{stage.name} in full", if_misled=True)

    def _autoattack(self, ball: Ball) -> Iterator[Stage]:
        if self.has_gradient:
            yield Stage("APGD-CE", APGD(self.exact, ball, _LONG), "long")
            for rival in range(self.rivals):
                yield Stage("targeted APGD", APGD(self.exact, ball, _LONG), "long", rival=rival)
            for rival in range(self.rivals):
                yield Stage("FAB", FAB(self.exact, ball, _LONG), "cross-check", rival=rival)
        # Its finest squares come only after AutoAttack's queries, so it goes on while that pays.
        longer = Square(self.exact, ball, 3 * QUERIES, (0, 3 * QUERIES))
        yield Stage("Square", _Impatient(longer, QUERIES), "cross-check")

    def _where_it_pays(self, ball: Ball) -> Iterator[Stage]:
        exact, rough = self.exact, self.rough
        for rival in range(self.rivals):
            within = torch.inf if rival < _FIRST_RIVALS else FAR
            yield Stage("targeted PGD", PGD(rough, ball, _SHORT), "quick", within, rival)
        yield Stage("APGD-CE", APGD(rough, ball, _LONG), "long", FAR)
        for rival in (*range(self.rivals), 0, 0):  # the likeliest class gets two more starts
            within = _NEAR if rival < _FIRST_RIVALS else _NEAREST
            yield Stage("targeted APGD", APGD(exact, ball, _LONG), "long", within, rival)
        yield Stage("FAB", FAB(exact, ball, _MEDIUM), "cross-check", rival=0)
        yield Stage("Square", _Impatient(Square(exact, ball, _QUERIES, (0, 16_000))), "cross-check")
        small = _Impatient(Square(exact, ball, _QUERIES, (1000, 17_000)))
        warm = partial(_warm_starts, PGD(rough, ball, _MEDIUM))
        yield Stage("Square from PGD", small, "cross-check", FAR, starts=warm)


@dataclass(frozen=True)
class _Once:
    """An attack from `advfast.transfer`, whose change is scaled to the ball under L2."""

    attack: Adversary
    objective: Objective
    ball: Ball

    def start(self, rows: Rows) -> None:
        pass

    def advance(self, rows: Rows) -> tuple[Tensor, Tensor, Tensor]:
        clean, norm, eps = rows.clean, self.ball.norm, self.ball.eps
        if norm == "linf":
            images = self.attack(clean, max(eps, 1 / 255), rows.label)
        else:
            images = clean + self.ball.filled(self.attack(clean, DEFAULT_EPS, rows.label) - clean)
        images = project(images, clean, eps, norm)
        margin = self.objective.margin(self.objective.logits(images), rows.label)
        return images, margin, rows.steps == 0


@dataclass(frozen=True)
class _Impatient:
    """Each time that its queries double, it gives up the images that it will hardly break.

    It keeps those that three times its latest pace would break, those that are all but broken,
    and at first those where it has done twice as well as the gradients.
    """

    square: Square
    first_check: int = 100

    def start(self, rows: Rows) -> None:
        self.square.start(rows)
        rows.check_at = torch.full_like(rows.steps, self.first_check // 4)
        rows.checked = rows.margin.clone()

    def advance(self, rows: Rows) -> tuple[Tensor, Tensor, Tensor]:
        images, margin, done = self.square.advance(rows)
        if (check := rows.steps == rows.check_at).any():
            doublings = (self.square.steps / rows.check_at).log2()
            hopeful = rows.margin < _HOPE * doublings * (rows.checked - rows.margin)
            leads = rows.clean_margin - rows.margin > 2 * (rows.clean_margin - rows.by_gradient)
            leads &= rows.steps < _SLOW_START
            close = rows.margin < _NEAREST / 2 * rows.clean_margin
            done |= check & (rows.steps >= self.first_check) & ~(hopeful | leads | close)
            rows.checked = rows.margin.where(check, rows.checked)
            rows.check_at = rows.check_at << check
        return images, margin, done


def _warm_starts(search: Search, batches: Iterable[Rows], size: int) -> Iterator[Rows]:
    for rows in batches:
        # All rows end together, since none is confirmed.
        *_, ended = run(search, [rows], size, lambda fooled: fooled.steps < 0)
        yield Rows(**vars(rows), start=ended.closest)
