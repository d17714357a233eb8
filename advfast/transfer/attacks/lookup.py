"""Attacks from what users call them: a run's folder, or a method that needs no training."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from advfast.data.classes import IMAGENET_CLASSES
from advfast.data.sources import ImageSource
from advfast.errors import InputError
from advfast.models.classifier import WITH_BACKGROUND
from advfast.models.ensemble import Surrogate, load_surrogate
from advfast.models.preprocessing import DEFAULT_SIZE
from advfast.settings.transfer import AttackSettings
from advfast.shapes import Shape
from advfast.training.hardware import pick_device, pick_dtype
from advfast.training.run import SETTINGS
from advfast.transfer.attacks import controls, iterative
from advfast.transfer.attacks.adversary import Adversary
from advfast.transfer.attacks.own import Known, OwnAttack, attack_name, check_signature
from advfast.transfer.attacks.searches import SEARCHES
from advfast.transfer.attacks.trained import Attack
from advfast.transfer.surrogates import (
    NO_SURROGATE,
    describe,
    is_surrogate,
    preprocessing_of,
    probed,
)
from advfast.transfer.targets import ImageTargets, TargetsLike, target_indices
from advfast.user_code import distinct, names_object, only_code, resolved

UNTRAINED = (*iterative.METHODS, *controls.METHODS)

AttackLike = str | Path | Adversary | Callable[..., Any] | Mapping[str, Any]
"""A mapping gives names to attacks of the user's own."""


class _Own(NamedTuple):
    """A row that is not advfast's: an attack to call, or images that one has made."""

    name: str
    attack: Any = None
    saved: Any = None


def untrained(
    method: str,
    target: int | str | None,
    model: Surrogate,
    iterations: int | None,
    seed: int,
    device: torch.device,
) -> Adversary:
    if method in controls.METHODS:
        record = describe(model)
        return controls.Control(method, target, model.shape, model.classes, record, seed, device)
    return iterative.Iterative(
        method, target=target, surrogate=model, iterations=iterations, seed=seed, device=device
    )


def as_attacks(
    runs: Sequence[AttackLike],
    settings: AttackSettings,
    source: ImageSource,
    victims: Callable[[], Sequence[Surrogate]] = tuple,
    saved: Mapping[str, Any] | None = None,
) -> list[Adversary]:
    """An attack for each run and each of its targets, among which `settings.target` chooses.

    Named methods, the user's own attacks and `saved` images take any target and surrogate that
    is not given from the first run. With neither, their shape and classes are the first victim's.
    """
    device, surrogate, seed = pick_device(settings.device), settings.surrogate, settings.seed
    opened = [each for run in runs for each in _opened(run, device, settings.generator)]
    opened += [_Own(name, saved=images) for name, images in (saved or {}).items()]
    others = [run for run in opened if not isinstance(run, Adversary)]
    first = next((run for run in opened if isinstance(run, Adversary)), None)
    gradients = {run for run in others if isinstance(run, str)} & set(iterative.METHODS)
    given = "target" in settings.model_fields_set  # None is a target too: untargeted
    each_image = settings.targets is not None
    if not others and surrogate is not None:
        raise InputError(f"a run has its own surrogate, unlike {', '.join(UNTRAINED)}")
    if settings.iterations is not None and not gradients:
        raise InputError(f"iterations are for {', '.join(iterative.METHODS)}")
    if (aimless := gradients - SEARCHES.keys()) and not (given or each_image) and first is None:
        raise InputError(f"{min(aimless)} needs a target: a class, or none to be untargeted")
    if each_image and settings.target is not None:
        raise InputError("give either a target, or targets with one for each image")

    # What the others stand on: a surrogate, or else the shape and classes of another model.
    model, record = None, NO_SURROGATE
    like: Adversary | Surrogate | None = first
    if gradients or surrogate is not None:
        if surrogate is None:
            like = model = default_surrogate(first, victims, device)
        else:
            like = model = load_surrogate(
                surrogate, device, pick_dtype(device), source.suggested_shape()
            )
        record = describe(model)
    elif first:
        record = first.surrogate
    else:
        like = next(iter(victims()), None)
    shape = like.shape if like else source.suggested_shape() or Shape.of(DEFAULT_SIZE)
    classes = like.classes if like else IMAGENET_CLASSES
    inherits = first is not None and not (given and others)
    targets = _targets(first) if first and inherits else target_indices(settings.target, classes)

    @cache
    def known() -> Known:
        models = [*victims(), *([model] if model else [])]
        runs = [(run.surrogate, run.shape) for run in opened if isinstance(run, Attack)]
        return [(describe(m) | probed(m, device), m.shape) for m in models] + runs

    def made(run: str | _Own, target: int | None) -> Adversary:
        if isinstance(run, str) and model:
            return untrained(run, target, model, settings.iterations, seed, device)
        common = target, shape, classes, record, seed, device
        if isinstance(run, str):
            return controls.Control(run, *common)
        if run.attack is not None:
            return OwnAttack(run.attack, known(), run.name, *common)
        attack = controls.Control(run.name, *common)
        attack.saved = run.saved
        return attack

    names = iter(distinct([run.name for run in others if isinstance(run, _Own)]))
    attacks: list[Adversary] = []
    for run in opened:
        if not isinstance(run, Adversary):
            run = run._replace(name=next(names)) if isinstance(run, _Own) else run
            attacks += [made(run, target) for target in ([None] if each_image else targets)]
        elif each_image:
            attacks.append(run)
        else:  # beside a named method, the target is that one's, unless the run offers a choice
            chooses = not others or len(_targets(run)) > 1
            attacks += _aimed(run, settings.target if chooses else None)
    if each_image:
        aims = image_targets(source, classes, settings.targets, getattr(settings, "labels", None))
        attacks = [attack.for_each_image(aims) for attack in attacks]
    for attack in attacks:
        attack.check()
    return attacks


def image_targets(source: ImageSource, classes: int, given: Any, labels: Any) -> ImageTargets:
    column = given if isinstance(given, str) else None
    return ImageTargets(source.targets(classes, given, labels), column)


def _targets(run: Adversary) -> list[int | None]:
    return run.targets if isinstance(run, Attack) else [run.target]


def _aimed(run: Adversary, target: TargetsLike) -> list[Adversary]:
    chosen = _targets(run) if target is None else target_indices(target, run.classes)
    if isinstance(run, Attack):
        return [run.aimed(index) for index in chosen]
    if chosen != [run.target]:
        raise InputError(f"{run.name} has its own target, {run.target}")
    return [run]


def _opened(run: Any, device: torch.device, generator: Any) -> list[Adversary | str | _Own]:
    if names_object(run):
        run = {str(run).rpartition(":")[2]: run}
    if isinstance(run, Mapping):
        return [own_attack(str(name), attack) for name, attack in run.items()]
    if isinstance(run, Adversary):
        return [run]
    if not isinstance(run, str | Path):
        return [own_attack(attack_name(run), run)]
    if str(run).lower() in UNTRAINED and not (Path(run) / SETTINGS).exists():
        return [str(run).lower()]
    return [Attack(run, device, generator=generator)]


def own_attack(name: str, given: Any) -> _Own:
    attack = resolved(given)
    if not callable(attack) or isinstance(attack, type | Adversary):
        raise InputError(
            "an attack is a run, its folder, a name, a function of (images, labels, eps) or an"
            f" object of torchattacks, not a {type(attack).__name__}"
        )
    check_signature(name, attack)
    return _Own(name, attack)


def default_surrogate(
    first: Adversary | None, victims: Callable[[], Sequence[Surrogate]], device: torch.device
) -> Surrogate:
    """The first run's. With no run it is ResNet-50, or a first victim that is not ImageNet's."""
    if first is None:
        own = [m for m in victims()[:1] if m.classes not in (IMAGENET_CLASSES, WITH_BACKGROUND)]
        return own[0] if own else load_surrogate("resnet50", device, pick_dtype(device))
    if isinstance(first, iterative.Iterative):
        return first.model
    try:
        with only_code():
            model = load_surrogate(first.surrogate["name"], device, pick_dtype(device), first.shape)
    except InputError as error:
        # A user's own model has no name to load it by, but is often among the victims.
        own = [m for m in victims() if m.fingerprint == first.surrogate["fingerprint"]]
        if not own:
            problem = f"give a surrogate: that of {first.name} does not load: {error}"
            raise InputError(problem) from None
        model = own[0]
    if not is_surrogate(model, first.surrogate, first.size, device):
        raise InputError(f"{first.name} was trained against another {model.name}: give a surrogate")
    if preprocessing_of(first.surrogate, first.size) not in (None, model.preprocessing):
        raise InputError(f"{first.name} was trained with another preprocessing: give a surrogate")
    return model
