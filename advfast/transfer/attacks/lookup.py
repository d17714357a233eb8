"""Attacks from what users call them: a run's folder, or a method that needs no training."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from advfast.data.classes import IMAGENET_CLASSES
from advfast.errors import InputError
from advfast.models.ensemble import Classifiers, Surrogate, load_surrogate
from advfast.models.preprocessing import DEFAULT_SIZE
from advfast.settings.transfer import AttackSettings
from advfast.training.hardware import pick_device, pick_dtype
from advfast.training.run import SETTINGS
from advfast.transfer.attacks import controls, iterative
from advfast.transfer.attacks.adversary import Adversary
from advfast.transfer.attacks.trained import Attack
from advfast.transfer.surrogates import NO_SURROGATE, describe, is_surrogate, preprocessing_of
from advfast.transfer.targets import TargetsLike, target_indices
from advfast.user_code import only_code

UNTRAINED = (*iterative.METHODS, *controls.METHODS)

AttackLike = str | Path | Adversary


def untrained(
    method: str,
    target: int | str | None,
    model: Surrogate,
    iterations: int,
    seed: int,
    device: torch.device,
) -> Adversary:
    if method in controls.METHODS:
        record = describe(model)
        return controls.Control(method, target, model.size, model.classes, record, seed, device)
    return iterative.Iterative(
        method, target=target, surrogate=model, iterations=iterations, seed=seed, device=device
    )


def as_attacks(
    runs: Sequence[AttackLike],
    settings: AttackSettings,
    victims: Callable[[], Sequence[Surrogate]] = tuple,
) -> list[Adversary]:
    """An attack for each run and each of its targets, among which `settings.target` chooses.

    Named methods take any target and surrogate that is not given from the first run. A control
    with neither takes its size and classes from the first of `victims`.
    """
    device, surrogate, seed = pick_device(settings.device), settings.surrogate, settings.seed
    opened = [_opened(run, device) for run in runs]
    names = {run for run in opened if isinstance(run, str)}
    first = next((run for run in opened if isinstance(run, Adversary)), None)
    gradients = names & set(iterative.METHODS)
    given = "target" in settings.model_fields_set  # None is a target too: untargeted
    if not names and surrogate is not None:
        raise InputError(f"a run has its own surrogate, unlike {', '.join(UNTRAINED)}")
    if settings.iterations is not None and not gradients:
        raise InputError(f"iterations are for {' and '.join(iterative.METHODS)}")
    if gradients and not given and first is None:
        raise InputError(f"{min(gradients)} needs a target: a class, or none to be untargeted")

    # What the named methods stand on: a surrogate, or else the size and classes of another model.
    model, record = None, NO_SURROGATE
    like: Adversary | Surrogate | None = first
    if gradients or surrogate is not None:
        like = model = _surrogate(surrogate, first, device)
    elif first:
        record = first.surrogate
    else:
        like = next(iter(victims()), None)
    size, classes = (like.size, like.classes) if like else (DEFAULT_SIZE, IMAGENET_CLASSES)
    inherits = first is not None and not (given and names)
    targets = _targets(first) if first and inherits else target_indices(settings.target, classes)
    count = settings.iterations or iterative.ITERATIONS["paper"]

    attacks: list[Adversary] = []
    for run in opened:
        if isinstance(run, Adversary):
            # Beside a named method, the target is that one's, unless the run offers a choice.
            chooses = not names or len(_targets(run)) > 1
            attacks += _aimed(run, settings.target if chooses else None)
        elif model:
            attacks += [untrained(run, target, model, count, seed, device) for target in targets]
        else:
            attacks += [
                controls.Control(run, target, size, classes, record, seed, device)
                for target in targets
            ]
    return attacks


def _targets(run: Adversary) -> list[int | None]:
    return run.targets if isinstance(run, Attack) else [run.target]


def _aimed(run: Adversary, target: TargetsLike) -> list[Adversary]:
    chosen = _targets(run) if target is None else target_indices(target, run.classes)
    if isinstance(run, Attack):
        return [run.aimed(index) for index in chosen]
    if chosen != [run.target]:
        raise InputError(f"{run.name} has its own target, {run.target}")
    return [run]


def _opened(run: AttackLike, device: torch.device) -> Adversary | str:
    if isinstance(run, Adversary):
        return run
    if not isinstance(run, str | Path):
        raise InputError(f"an attack is a run, its folder or a name, not a {type(run).__name__}")
    if str(run).lower() in UNTRAINED and not (Path(run) / SETTINGS).exists():
        return str(run).lower()
    return Attack(run, device)


def _surrogate(
    given: Classifiers | None, first: Adversary | None, device: torch.device
) -> Surrogate:
    dtype = pick_dtype(device)
    if given is not None or first is None:
        return load_surrogate("resnet50" if given is None else given, device, dtype)
    if isinstance(first, iterative.Iterative):
        return first.model
    try:
        with only_code():
            model = load_surrogate(first.surrogate["name"], device, dtype)
    except InputError as error:
        raise InputError(f"give a surrogate: that of {first.name} does not load: {error}") from None
    if not is_surrogate(model, first.surrogate, first.size, device):
        raise InputError(f"{first.name} was trained against another {model.name}: give a surrogate")
    if preprocessing_of(first.surrogate, first.size) not in (None, model.preprocessing):
        raise InputError(f"{first.name} was trained with another preprocessing: give a surrogate")
    return model
