"""Score attacks on victims, on exactly the pixels that `generate` would save."""

from functools import cache
from itertools import product
from typing import Any

import torch

from advfast.data.folder import ImageFolder
from advfast.errors import InputError
from advfast.ops.quantise import budget_levels
from advfast.settings.base import keywords
from advfast.settings.transfer import EvaluateSettings
from advfast.storage import check_writable
from advfast.training.hardware import pick_device
from advfast.transfer.attacks.iterative import Iterative
from advfast.transfer.attacks.lookup import AttackLike, as_attacks
from advfast.transfer.evaluation.results import Evaluation
from advfast.transfer.evaluation.scorer import Scorer, load_victims
from advfast.transfer.evaluation.store import FOLDER, store
from advfast.transfer.targets import only_target


@torch.inference_mode(False)
@keywords(EvaluateSettings)
def evaluate(*runs: AttackLike, **options: Any) -> list[Evaluation]:
    """A result for each run, target and `eps`, with no defence and then each of `defences`.

    By default all of a run's targets are scored. A run may also be "mim", "dim", "noise" or
    "clean", whose `target` and `surrogate` are by default the first trained run's. ASR leaves out
    images whose label is the target. The results are stored only with `out`.
    """
    settings = EvaluateSettings.of(options)
    saved, where = settings.saved, pick_device(settings.device)
    for budget in settings.eps:
        budget_levels(budget)
    if not runs or (saved and len(runs) * len(settings.eps) > 1):
        raise InputError("give at least one run and eps, and exactly one with saved images")
    folder = ImageFolder(settings.data, max_images=settings.max_images, seed=settings.seed)
    # They load once the runs are open, so that a wrong path shows at once.
    victims = cache(lambda: load_victims(settings.victims, where, settings.precision))
    attacks = as_attacks(runs, settings, victims)
    if saved:
        only_target(attacks[0].name, [attack.target for attack in attacks])
    can_adapt = settings.defences and not saved and any(isinstance(a, Iterative) for a in attacks)
    if settings.adapt and not can_adapt:
        raise InputError("only mim and dim can adapt, to defences, and not from saved images")
    scorer = Scorer(
        folder, victims(), attacks[0].classes, where, settings, settings.seed, settings.progress
    )
    for attack in attacks:
        scorer.check(attack.name, attack.classes, attack.target)
    if settings.out:
        check_writable(settings.out / FOLDER)
    results = []
    for attack, budget in product(attacks, settings.eps):
        for result in scorer.score(attack, budget, adapt=settings.adapt, saved=saved):
            results.append(result)
            if settings.out:
                store(settings.out, result)
    return results
