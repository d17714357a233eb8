"""Score attacks on victims, on exactly the pixels that `generate` would save."""

import copy
from functools import cache
from itertools import product
from typing import Any

import torch

from advfast.data.sources import open_images
from advfast.errors import InputError
from advfast.ops.quantise import budget_levels
from advfast.settings.base import keywords
from advfast.settings.transfer import EvaluateSettings
from advfast.storage import check_writable
from advfast.training.hardware import pick_device
from advfast.transfer.attacks.iterative import Iterative
from advfast.transfer.attacks.lookup import AttackLike, as_attacks
from advfast.transfer.attacks.saved import SavedImages, named
from advfast.transfer.evaluation.results import Evaluation
from advfast.transfer.evaluation.scorer import Scorer, load_victims
from advfast.transfer.evaluation.store import FOLDER, store
from advfast.transfer.targets import only_target


@torch.inference_mode(False)
@keywords(EvaluateSettings)
def evaluate(*runs: AttackLike, **options: Any) -> list[Evaluation]:
    """A result for each run, target and `eps`, with no defence and then each of `defences`.

    By default all of a run's targets are scored. A run may also be "mim", "dim", "logit", "cfm",
    "s4st", "pgd", "apgd", "square", "noise", "clean", a function of (images, labels, eps) or an
    object of torchattacks, whose `target` and `surrogate` are by default the first trained run's. A
    dict gives names to your own. ASR leaves out images whose label is the target. Only `out` stores
    the results.
    """
    settings = EvaluateSettings.of(options)
    where, others = pick_device(settings.device), named(settings.saved)
    of_run = settings.saved is not None and others is None
    for budget in settings.eps:
        budget_levels(budget)
    if of_run and len(runs) * len(settings.eps) != 1:
        raise InputError("give saved images a name, as NAME=PATH, or exactly one run and eps")
    if not (runs or others):
        raise InputError("give at least one run")
    source = open_images(
        settings.data, fit=settings.fit, max_images=settings.max_images, seed=settings.seed
    )
    # They load once the runs are open, so that a wrong path shows at once.
    victims = cache(
        lambda: load_victims(settings.victims, where, settings.precision, source.suggested_shape())
    )
    attacks = as_attacks(runs, settings, source, victims, others)
    if of_run:
        only_target(attacks[0].name, [attack.target for attack in attacks])
        attacks = [copy.copy(attacks[0])]
        attacks[0].saved = settings.saved
    for attack in attacks:
        if attack.saved is not None:
            attack.saved = SavedImages(attack.saved, source, settings.skip_unreadable)
    adaptable = any(isinstance(a, Iterative) and a.saved is None for a in attacks)
    if settings.adapt and not (settings.defences and adaptable):
        raise InputError("only iterative attacks can adapt, to defences, and not once saved")
    scorer = Scorer(
        source, victims(), attacks[0].classes, where, settings, settings.seed, settings.progress
    )
    for attack in attacks:
        scorer.check(attack.name, attack.classes, attack.aim)
    if settings.out:
        check_writable(settings.out / FOLDER)
    results = []
    for attack, budget in product(attacks, settings.eps):
        for result in scorer.score(attack, budget, adapt=settings.adapt):
            results.append(result)
            if settings.out:
                store(settings.out, result)
    return results
