"""Score attacks on victims, on exactly the pixels that `generate` would save."""

from collections.abc import Sequence
from pathlib import Path

import torch

from advfast.data.folder import ImageFolder
from advfast.errors import InputError
from advfast.models.ensemble import Classifiers
from advfast.ops.quantise import budget_levels
from advfast.training.hardware import pick_device
from advfast.transfer.adversary import DEFAULT_EPS
from advfast.transfer.iterative import Iterative
from advfast.transfer.lookup import AttackLike, as_attacks
from advfast.transfer.results import Evaluation
from advfast.transfer.scorer import Scorer
from advfast.transfer.targets import Targets, only_target


def evaluate(
    *runs: AttackLike,
    data: str | Path,
    victims: Classifiers,
    eps: float | Sequence[float] = DEFAULT_EPS,
    defences: str | Sequence[str] = (),
    adapt: bool = False,
    quality: bool = False,
    labels: str | Path | None = None,
    saved: str | Path | None = None,
    max_images: int | None = None,
    skip_unreadable: bool = False,
    target: Targets = None,
    surrogate: Classifiers | None = None,
    iterations: int | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    device: str | torch.device | None = None,
    precision: str = "fp32",
    progress: bool = True,
) -> list[Evaluation]:
    """A result for each run, target and `eps`, with no defence and then each of `defences`.

    `target` chooses among the targets of a run that has several; by default all are scored.
    A run may also be "mim", "dim", "noise" or "clean", which take `iterations`, `target` ("none" is
    untargeted) and `surrogate`, by default the first trained run's. With `adapt`, mim and dim
    attack through each defence. `quality` adds SSIM, LPIPS and L2.

    ASR leaves out images whose label is the target. `labels` names a CSV, where `data` does not
    hold just one. `saved` scores the PNGs that `generate` wrote there in place of new images.
    """
    budgets = list(eps) if isinstance(eps, Sequence) else [eps]
    for budget in budgets:
        budget_levels(budget)
    if not runs or not budgets or (saved is not None and len(runs) * len(budgets) > 1):
        raise InputError("give at least one run and eps, and exactly one with saved images")
    where, folder = pick_device(device), ImageFolder(data, max_images=max_images, seed=seed)
    attacks = as_attacks(runs, where, target, surrogate, iterations, seed)
    if saved is not None:
        only_target(attacks[0].name, [attack.target for attack in attacks])
    if adapt and (saved or not defences or not any(isinstance(a, Iterative) for a in attacks)):
        raise InputError("only mim and dim can adapt, to defences, and not from saved images")
    scorer = Scorer(
        folder, victims, where, labels=labels, defences=defences, quality=quality,
        skip_unreadable=skip_unreadable, precision=precision,
        batch_size=batch_size, progress=progress,
    )  # fmt: skip
    for attack in attacks:
        scorer.check(attack.name, attack.classes, attack.target)
    stored = None if saved is None else Path(saved)
    return [
        result
        for attack in attacks
        for budget in budgets
        for result in scorer.score(attack, budget, adapt=adapt, saved=stored)
    ]
