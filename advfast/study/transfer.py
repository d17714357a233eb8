"""A transfer study. Each run and result is named by a digest of all that decides it."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cache, lru_cache
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

import torch

from advfast.data.sources import open_images
from advfast.errors import InputError
from advfast.models.classifier import FrozenClassifier
from advfast.models.ensemble import Surrogate, load_surrogate, members_of
from advfast.models.preprocessing import split_names, split_options
from advfast.ops.quantise import budget_levels
from advfast.settings.transfer import TrainSettings
from advfast.storage import digest, write_whole
from advfast.study.config import MethodEntry, TransferStudy, located, slug
from advfast.study.own import Own
from advfast.training.hardware import pick_dtype
from advfast.training.progress import announce
from advfast.training.run import WEIGHTS, settings_so_far
from advfast.transfer import Attack
from advfast.transfer.attacks import iterative
from advfast.transfer.attacks.adversary import Adversary
from advfast.transfer.attacks.lookup import UNTRAINED, image_targets, own_attack, untrained
from advfast.transfer.attacks.own import OwnAttack
from advfast.transfer.defences import OwnDefence
from advfast.transfer.evaluation.scorer import Scorer, load_victims
from advfast.transfer.evaluation.store import FOLDER, write_evaluations
from advfast.transfer.methods.fitting import is_of_0_3
from advfast.transfer.methods.inputs import extra_inputs
from advfast.transfer.methods.recipes import RECIPES_0_3, Choice, choose_recipe
from advfast.transfer.surrogates import describe, is_surrogate, probed
from advfast.transfer.targets import ImageTargets, target_index, target_indices
from advfast.transfer.train import train_chosen
from advfast.user_code import names_object

MAX_CELLS = 100_000
_ADOPTED = ".fingerprints"
_EACH = "each:"  # before a column that has a target for each image
_CODE = ("loss", "generator")


@dataclass(frozen=True)
class _Cell:
    """One attack. `options` are those of `train`, or else the iterations or the user's attack.

    `former` is its name in advfast 0.3, which hashed neither buffers nor preprocessing.
    """

    name: str
    former: str
    method: str
    surrogate: str
    dtype: torch.dtype
    target: int | ImageTargets | None
    seed: int
    options: dict[str, Any]

    @property
    def is_trained(self) -> bool:
        return "data" in self.options


class _Study:
    as_0_3 = False  # with that release's recipes, among which `paper` was the default

    def __init__(
        self, config: TransferStudy, own: Own, root: Path, device: torch.device, progress: bool
    ) -> None:
        self.config, self.root, self.device, self.progress = config, root, device, progress
        self.own, self.folder = own, cache(lambda path: open_images(root / path))
        self.content = cache(lambda path: self.folder(path).fingerprint())
        self.surrogate = lru_cache(maxsize=2)(self._load)
        for eps in config.eps:
            budget_levels(eps)
        images = open_images(self.folder(config.data), fit=config.fit, max_images=config.max_images)
        self.like, self.labels = images.suggested_shape(), config.labels and root / config.labels
        victims = [located(victim, root) for victim in config.victims]
        models = load_victims(victims, device, config.precision, self.like)
        paths = {
            "labels": self.labels,
            "defences": [located(defence, root) for defence in config.defences],
        }
        first = config.methods[0]
        dtype = self._dtype(first.method, first.over(config.train).get("precision", "auto"))
        classes = self.surrogate(config.surrogates[0], dtype).classes
        self.scorer = Scorer(
            images, models, classes, device, config.model_copy(update=paths), 0, progress
        )
        defences = [
            (
                defence.name,
                digest(own.content if isinstance(defence, OwnDefence) else defence.weights),
            )
            for defence in self.scorer.defences
        ]
        self.scoring, self.former_scoring = (
            digest([
                self.scorer.content, self.scorer.precision, config.quality, config.adapt,
                [(model.name, identity(model)) for model in models],
                defences,
            ])
            for identity in (_identity, _former_identity)
        )  # fmt: skip

    def _load(self, spec: str, dtype: torch.dtype) -> Surrogate:
        return load_surrogate(located(spec, self.root), self.device, dtype, self.like)

    def _dtype(self, method: str, precision: str) -> torch.dtype:
        """Only a training scales its loss, so only that may use fp16, and only where asked."""
        if precision == "fp16" and method not in UNTRAINED:
            return torch.float16
        return pick_dtype(self.device, "auto" if precision == "fp16" else precision)

    def take_up(self, out: Path) -> None:
        """A study that advfast 0.3 began goes on with its recipes, so that its rows compare."""
        runs, self.as_0_3, begun = out / "runs", True, False
        stored = (settings_so_far(runs / cell.former) for cell in self.cells())
        with suppress(InputError):  # the config may not have been valid then
            begun = runs.exists() and any(map(is_of_0_3, stored))
        self.as_0_3 = begun

    def _choice(self, method: str, options: dict[str, Any]) -> Choice:
        if self.as_0_3:
            return choose_recipe(method, {"recipe": "paper"} | options, RECIPES_0_3)
        return choose_recipe(method, options)

    def cells(self) -> Iterator[_Cell]:
        """Checks each, so that a mistake shows before any training."""
        config = self.config
        for spec, entry in product(config.surrogates, config.methods):
            method, options = entry.method, entry.over(config.train)
            dtype = self._dtype(method, options.get("precision", "auto"))
            model = self.surrogate(spec, dtype)
            own = self.own.attack(method, self.root)
            method = own[0] if own else located(method, self.root)
            for given, seed in product(config.targets, config.seeds):
                target = self._target(given, model.classes)
                self.scorer.check(spec, model.classes, target)
                cell = _Cell("", "", method, spec, dtype, target, seed, {})
                if own or method in UNTRAINED:
                    variants = self._untrained(entry, options, cell, own and own[1])
                else:
                    variants = self._trained(entry, options, cell, model.classes)
                for settings, decisive in variants:
                    short = entry.method.rpartition(":")[2]
                    stem = slug(short, model.name, target, f"seed{seed}")
                    rest = [str(model.dtype), getattr(target, "key", target), seed, decisive]
                    name, former = (
                        f"{stem}-{digest([entry.method, identity, *rest])[:10]}"
                        for identity in (_identity(model), _former_identity(model))
                    )
                    yield replace(cell, name=name, former=former, options=settings)

    def _target(self, given: int | str, classes: int) -> int | ImageTargets | None:
        if not (text := str(given)).startswith(_EACH):
            return target_index(given, classes)
        return image_targets(self.scorer.source, classes, text.removeprefix(_EACH), self.labels)

    def _untrained(
        self, entry: MethodEntry, options: dict[str, Any], cell: _Cell, own: Any
    ) -> Iterator[tuple[dict[str, Any], Any]]:
        steps = (
            {"recipe", "iterations", "precision"} if entry.method in iterative.METHODS else set()
        )
        if unused := entry.model_fields_set - {"method"} - steps:
            raise InputError(f"{entry.method} has no setting {min(unused)!r}")
        if own is not None:
            attack = self._attack(replace(cell, options={"attack": own}), Path())
            yield (
                {"attack": own},
                self.own.identity(own, attack, self.scorer.source, self.config.eps[0]),
            )
            return
        count, recipe = None, options.get("recipe", "paper")
        if steps:
            count = entry.iterations or iterative.default_iterations(entry.method, recipe)
        yield {"iterations": count}, count

    def _trained(
        self, entry: MethodEntry, options: dict[str, Any], cell: _Cell, classes: int
    ) -> Iterator[tuple[dict[str, Any], Any]]:
        config, method = self.config, cell.method
        code = {
            k: located(v, self.root) for k, v in options.items() if k in _CODE and names_object(v)
        }
        fit = options.get("fit", config.fit)
        options = options | code | ({"fit": fit} if fit else {})
        choice = self._choice(method, options)
        paths = entry.training_sets or config.training_sets
        if not paths or entry.iterations is not None:
            raise InputError(f"{method} needs training_sets, and takes no iterations")
        shared = config.target_data if choice.kind.needs_examples else None
        examples = options.get("target_data", shared)
        photos = self.folder(str(examples)) if examples else None
        if photos and len(config.targets) > 1 and not photos.labels(classes):
            raise InputError(f"with several targets, {examples} needs a folder for each class")
        targets = target_indices(_classes(cell.target), classes)
        for path in paths:
            data = self.folder(path)
            extra = extra_inputs(choice, data, data, photos, targets, classes)
            decisive = [
                choice.recipe.record(), choice.title, asdict(choice.length), self.content(path),
                extra.labels, examples and self.content(str(examples)),
                {k: options.get(k) for k in ("max_images", "snapshots", "accumulate")},
                *[fit] * bool(fit), *[self.own.content] * bool(choice.code),
            ]  # fmt: skip
            yield options | {"data": data, "target_data": photos}, decisive

    def run(self, cell: _Cell, out: Path) -> Iterator[Path]:
        model, name = self.surrogate(cell.surrogate, cell.dtype), cell.name
        stages = [name]
        if cell.is_trained:
            stored = settings_so_far(out / "runs" / cell.former)
            same = stored and is_surrogate(model, stored["surrogate"], model.size, self.device)
            if same and _adopts(out, members_of(model)):
                name = cell.former
            run, stages = out / "runs" / name, [name]
            if not (run / WEIGHTS).exists():
                # So that an unfit victim wastes no training.
                self.scorer.clean_pass(self.scorer.source.shape_for(model.shape))
                call = {
                    "target": _classes(cell.target), "out": run, "seed": cell.seed,
                    "device": self.device, "surrogate": model, "progress": self.progress,
                }  # fmt: skip
                settings = TrainSettings.of(cell.options | call)
                train_chosen(self._choice(cell.method, cell.options), settings)
            yield run
            epochs = sorted(int(path.name.partition("-")[2]) for path in run.glob("epoch-*"))
            last = self._attack(cell, run).length if epochs else None
            stages[:0] = [f"{name}/epoch-{n}" for n in epochs if (n, "epochs") != last]
        for stage in stages:
            attack = None
            # Training again gives other weights under the same name.
            weights = out / "runs" / stage / WEIGHTS
            trained = weights.exists() and digest(weights)
            for levels in dict.fromkeys(map(budget_levels, self.config.eps)):
                path = _result(out, stage, trained, levels, self.scoring)
                former = _result(
                    out, stage if trained else cell.former, trained, levels, self.former_scoring
                )
                if former.exists() and _adopts(out, [*members_of(model), *self.scorer.models]):
                    path = former
                if not path.exists():
                    attack = attack or self._attack(cell, out / "runs" / stage)
                    results = self.scorer.score(attack, levels / 255, adapt=self.config.adapt)
                    write_evaluations(path, results)
                yield path

    def _attack(self, cell: _Cell, run: Path) -> Adversary:
        each = cell.target if isinstance(cell.target, ImageTargets) else None
        target = None if isinstance(cell.target, ImageTargets) else cell.target
        model, options = self.surrogate(cell.surrogate, cell.dtype), cell.options
        attack: Adversary
        if cell.is_trained:
            attack = Attack(run, self.device, generator=options.get("generator"))
        elif "attack" in options:
            name, given, _ = own_attack(cell.method, options["attack"])
            models = [model, *self.scorer.models]
            known = [(describe(m) | probed(m, self.device), m.shape) for m in models]
            like = model.shape, model.classes, describe(model)
            attack = OwnAttack(given, known, name, target, *like, cell.seed, self.device)
        else:
            count = options["iterations"]
            attack = untrained(cell.method, target, model, count, cell.seed, self.device)
        attack = attack.for_each_image(each) if each else attack
        attack.check()
        return attack


def _classes(target: int | ImageTargets | None) -> int | list[int] | None:
    """What a generator must be trained for."""
    return sorted(set(target.classes)) if isinstance(target, ImageTargets) else target


def _identity(model: Surrogate) -> object:
    return [(member.fingerprint, asdict(member.preprocessing)) for member in members_of(model)]


def _former_identity(model: Surrogate) -> object:
    stated = any(split_options(name)[1] for name in split_names(model.name))
    return _identity(model) if stated else model.parameters_fingerprint


def _adopts(out: Path, models: Iterable[FrozenClassifier]) -> bool:
    """Whether work under a former name is that of these models.

    It says nothing of their buffers, so it is taken to be of those that it first meets.
    """
    for model in models:
        note = out / _ADOPTED / digest([model.name, model.parameters_fingerprint])
        if not note.exists():
            write_whole(note, model.fingerprint.encode())
        if note.read_text() != model.fingerprint:
            return False
    return True


def _result(out: Path, stage: str, trained: object, levels: int, scoring: str) -> Path:
    key = digest([stage, trained, levels, scoring])
    return out / FOLDER / f"{slug(stage)}-{levels}-{key[:10]}.json"


def run_transfer(
    config: TransferStudy, own: Own, root: Path, out: Path, device: torch.device, progress: bool
) -> list[Path]:
    unlisted = [name for name in own.attacks if all(m.method != name for m in config.methods)]
    methods = config.methods + [MethodEntry(method=name) for name in unlisted]
    config = config.model_copy(update={"methods": methods})
    axes = (config.methods, config.surrogates, config.targets, config.seeds, config.training_sets)
    if (count := prod(len(axis or [0]) for axis in axes)) > MAX_CELLS:
        raise InputError(f"a study may hold {MAX_CELLS:,} attacks, not {count:,}")
    study = _Study(config, own, root, device, progress)
    study.take_up(out)
    parts: list[Path] = []
    cells = list(study.cells())
    for number, cell in enumerate(cells, 1):
        announce(f"[{number}/{len(cells)}] {cell.name}", progress)
        parts += study.run(cell, out)
    return parts
