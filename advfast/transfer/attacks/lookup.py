"""Attacks from what users call them: a run's folder, or a method that needs no training."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from advfast.data.classes import IMAGENET_CLASSES
from advfast.errors import InputError
from advfast.models.ensemble import Classifiers, Surrogate, load_surrogate
from advfast.models.preprocessing import DEFAULT_SIZE
from advfast.training.hardware import pick_dtype
from advfast.training.run import SETTINGS
from advfast.transfer.attacks import controls, iterative
from advfast.transfer.attacks.adversary import Adversary
from advfast.transfer.attacks.trained import Attack
from advfast.transfer.surrogates import NO_SURROGATE, describe, is_surrogate, preprocessing_of
from advfast.transfer.targets import UNSET, TargetsLike, Unset, target_indices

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
    device: torch.device,
    target: TargetsLike | Unset = UNSET,
    surrogate: Classifiers | None = None,
    iterations: int | None = None,
    seed: int = 0,
    victims: Callable[[], Sequence[Surrogate]] = tuple,
) -> list[Adversary]:
    """An attack for each run and each of its targets, among which `target` chooses.

    Named methods take any `target` and `surrogate` that is not given from the first run. A
    control with neither takes its size and classes from the first of `victims`.
    """
    opened = [_opened(run, device) for run in runs]
    names = {run for run in opened if isinstance(run, str)}
    if not names and surrogate is not None:
        raise InputError(f"a run has its own surrogate, unlike {', '.join(UNTRAINED)}")
    if iterations is not None and names.isdisjoint(iterative.METHODS):
        raise InputError(f"iterations are for {' and '.join(iterative.METHODS)}")
    first = next((run for run in opened if isinstance(run, Adversary)), None)
    gradients = names & set(iterative.METHODS)
    if gradients and target is UNSET and first is None:
        raise InputError(f"{min(gradients)} needs a target: a class, or none to be untargeted")
    chosen = None if isinstance(target, Unset) else target

    def aims(classes: int) -> list[int | None]:
        if target is UNSET and first:
            return [attack.target for attack in _aimed(first, None)]
        return target_indices(chosen, classes)

    model: Surrogate | None = None
    attacks: list[Adversary] = []
    for run in opened:
        if isinstance(run, Adversary):
            # Beside a named method, the target is that one's, unless the run offers a choice.
            attacks += _aimed(run, None if names and not _open_choice(run) else chosen)
        elif run in controls.METHODS and first and surrogate is None:
            attacks += [
                controls.Control(run, aim, first.size, first.classes, first.surrogate, seed, device)
                for aim in aims(first.classes)
            ]
        elif surrogate is None and not gradients:
            like = next(iter(victims()), None)
            size, classes = (like.size, like.classes) if like else (DEFAULT_SIZE, IMAGENET_CLASSES)
            attacks += [
                controls.Control(run, aim, size, classes, NO_SURROGATE, seed, device)
                for aim in aims(classes)
            ]
        else:
            model = model or _surrogate(surrogate, first, device)
            count = iterative.ITERATIONS["paper"] if iterations is None else iterations
            attacks += [
                untrained(run, aim, model, count, seed, device) for aim in aims(model.classes)
            ]
    return attacks


def _open_choice(run: Adversary) -> bool:
    return isinstance(run, Attack) and len(run.aims) > 1


def _aimed(run: Adversary, target: TargetsLike) -> list[Adversary]:
    if isinstance(run, Attack):
        chosen = run.aims if target is None else target_indices(target, run.classes)
        return [run.aimed(index) for index in chosen]
    if target is not None and target_indices(target, run.classes) != [run.target]:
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
        model = load_surrogate(first.surrogate["name"], device, dtype)
    except InputError as error:
        raise InputError(f"give a surrogate: that of {first.name} does not load: {error}") from None
    if not is_surrogate(model, first.surrogate, first.size, device):
        raise InputError(f"{first.name} was trained against another {model.name}: give a surrogate")
    if preprocessing_of(first.surrogate, first.size) not in (None, model.preprocessing):
        raise InputError(f"{first.name} was trained with another preprocessing: give a surrogate")
    return model
