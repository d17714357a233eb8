"""Which attacks run in what order, on which images, and for how long.

An image's distance is the lowest margin that gradient attacks have reached, over its clean margin.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from advfast.evasion.batch import Ball, Rows, Search, run
from advfast.evasion.gradient import APGD, PGD
from advfast.evasion.objective import Network, Objective
from advfast.evasion.square import Square
from advfast.ops.projected_step import project
from advfast.settings.transfer import DEFAULT_EPS
from advfast.transfer.attacks.adversary import Adversary

VERSION = 1  # a run resumes only under the same stages
FAR = 0.7
_NEAR, _NEAREST = 0.3, 0.1
_FIRST_RIVALS = 3
_SHORT, _TRANSFER, _LONG, _QUERIES = 10, 20, 100, 2000
_FIRST_CHECK, _HOPE = 100, 3


@dataclass(frozen=True)
class Stage:
    name: str
    search: Search
    within: float = torch.inf  # the distance of the images that it takes
    rival: int | None = None  # the place among the wrong classes of the one to aim at
    queries: bool = False  # whether it is one of those that need no gradient
    if_misled: bool = False  # whether it runs only once the gradients have proved a poor guide
    starts: Callable[[Iterable[Rows], int], Iterable[Rows]] = lambda batches, _: batches


def stages(
    ball: Ball,
    exact: Objective,
    rough: Objective,
    given: Sequence[Adversary],
    surrogates: Sequence[tuple[str, Network]],
    rivals: int,
    full: bool,
) -> Iterator[Stage]:
    """`rough` may compute in bf16, whose logits are too coarse for the last steps or for Square."""
    for attack in given:
        yield Stage(attack.name, _Once(attack, rough, ball))
    for name, surrogate in surrogates:
        guided = replace(rough, surrogate=surrogate)
        yield Stage(f"APGD from {name}", APGD(guided, ball, _TRANSFER))
    yield Stage("PGD", PGD(rough, ball, _SHORT))
    if full:
        yield Stage("APGD-CE", APGD(rough, ball, _LONG))
        for rival in range(rivals):
            yield Stage("targeted APGD", APGD(exact, ball, _LONG), rival=rival)
        yield Stage("Square", Square(exact, ball), queries=True)
        return

    for rival in range(rivals):
        within = torch.inf if rival < _FIRST_RIVALS else FAR
        yield Stage("targeted PGD", PGD(rough, ball, _SHORT), within, rival)
    yield Stage("APGD-CE", APGD(rough, ball, _LONG), FAR)
    for rival in range(rivals):
        within = _NEAR if rival < _FIRST_RIVALS else _NEAREST
        yield Stage("targeted APGD", APGD(exact, ball, _LONG), within, rival)
    quick = _Impatient(Square(exact, ball, _QUERIES, (0, 8000)))
    yield Stage("Square", quick, queries=True)
    small = _Impatient(Square(exact, ball, _QUERIES, (1000, 9000)))
    warm = partial(_warm_starts, PGD(rough, ball, _TRANSFER))
    yield Stage("Square from PGD", small, FAR, queries=True, starts=warm)
    yield Stage("Square in full", Square(exact, ball), queries=True, if_misled=True)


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

    It keeps those that three times its latest pace would break, and those where it has done twice
    as well as the gradients.
    """

    square: Square

    def start(self, rows: Rows) -> None:
        self.square.start(rows)
        rows.check_at = torch.full_like(rows.steps, _FIRST_CHECK // 4)
        rows.checked = rows.margin.clone()

    def advance(self, rows: Rows) -> tuple[Tensor, Tensor, Tensor]:
        images, margin, done = self.square.advance(rows)
        if (check := rows.steps == rows.check_at).any():
            doublings = (self.square.steps / rows.check_at).log2()
            hopeful = rows.margin < _HOPE * doublings * (rows.checked - rows.margin)
            leads = rows.clean_margin - rows.margin > 2 * (rows.clean_margin - rows.by_gradient)
            close = rows.margin < _NEAREST / 2 * rows.clean_margin
            done |= check & (rows.steps >= _FIRST_CHECK) & ~(hopeful | leads | close)
            rows.checked = rows.margin.where(check, rows.checked)
            rows.check_at = rows.check_at << check
        return images, margin, done


def _warm_starts(search: Search, batches: Iterable[Rows], size: int) -> Iterator[Rows]:
    for rows in batches:
        # All rows end together, since none is confirmed.
        *_, ended = run(search, [rows], size, lambda fooled: fooled.steps < 0)
        yield Rows(**vars(rows), start=ended.closest)
