"""Score attacks on victims, on exactly the pixels that `generate` would save."""

from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch

from advfast.data.folder import ImageFolder
from advfast.eps import parse_eps
from advfast.errors import InputError
from advfast.models.ensemble import Classifiers
from advfast.ops.quantise import budget_levels
from advfast.training.hardware import pick_device
from advfast.transfer.attacks.adversary import DEFAULT_EPS
from advfast.transfer.attacks.iterative import Iterative
from advfast.transfer.attacks.lookup import AttackLike, as_attacks
from advfast.transfer.evaluation.results import Evaluation
from advfast.transfer.evaluation.scorer import Scorer, load_victims
from advfast.transfer.targets import UNSET, TargetsLike, Unset, only_target


@torch.inference_mode(False)
def evaluate(
    *runs: AttackLike,
    data: str | Path,
    victims: Classifiers,
    eps: float | str | Iterable[float | str] = DEFAULT_EPS,
    defences: str | Sequence[str] = (),
    adapt: bool = False,
    quality: bool = False,
    labels: str | Path | None = None,
    saved: str | Path | None = None,
    max_images: int | None = None,
    skip_unreadable: bool = False,
    check_accuracy: bool = True,
    target: TargetsLike | Unset = UNSET,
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
    A run may also be "mim", "dim", "noise" or "clean", which take `iterations`, `target` (None is
    untargeted) and `surrogate`, by default the first trained run's. With `adapt`, mim and dim
    attack through each defence. `quality` adds SSIM, LPIPS and L2.

    ASR leaves out images whose label is the target. `labels` names a CSV, where `data` does not
    hold just one. `saved` scores the PNGs that `generate` wrote there in place of new images.

    With `check_accuracy`, a victim whose clean accuracy is near chance, or clearly better under
    another class order or usual preprocessing, is refused.
    """
    given: Any = getattr(eps, "tolist", lambda: eps)()  # arrays and tensors
    given = given.split(",") if isinstance(given, str) else given
    budgets = [parse_eps(str(each)) for each in (given if isinstance(given, Iterable) else [given])]
    for budget in budgets:
        budget_levels(budget)
    if not runs or not budgets or (saved is not None and len(runs) * len(budgets) > 1):
        raise InputError("give at least one run and eps, and exactly one with saved images")
    where, folder = pick_device(device), ImageFolder(data, max_images=max_images, seed=seed)
    victims_of = cache(lambda: load_victims(victims, where, precision))  # once the runs are open
    attacks = as_attacks(runs, where, target, surrogate, iterations, seed, victims_of)
    if saved is not None:
        only_target(attacks[0].name, [attack.target for attack in attacks])
    if adapt and (saved or not defences or not any(isinstance(a, Iterative) for a in attacks)):
        raise InputError("only mim and dim can adapt, to defences, and not from saved images")
    scorer = Scorer(
        folder, victims_of(), attacks[0].classes, where, labels=labels, defences=defences,
        quality=quality, skip_unreadable=skip_unreadable, check_accuracy=check_accuracy, seed=seed,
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
