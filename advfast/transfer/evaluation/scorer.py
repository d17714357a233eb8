"""Victims and their images, held ready to score one attack after another."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import compress

import torch
from torch import Tensor

from advfast.data.labels import check_not_shifted
from advfast.data.sources import ImageSource
from advfast.errors import InputError
from advfast.models.classifier import FrozenClassifier
from advfast.models.ensemble import Classifiers, Surrogate, listed
from advfast.ops.quantise import as_floats, budget_levels
from advfast.ops.seeds import seeded
from advfast.settings.transfer import ScoringSettings
from advfast.shapes import Shape
from advfast.storage import digest
from advfast.training import ranks
from advfast.training.hardware import pick_dtype
from advfast.transfer.attacks import controls
from advfast.transfer.attacks.adversary import Adversary
from advfast.transfer.attacks.iterative import Iterative
from advfast.transfer.attacks.lookup import default_surrogate
from advfast.transfer.attacks.trained import Attack
from advfast.transfer.defences import load_defences
from advfast.transfer.evaluation import sanity, weakness
from advfast.transfer.evaluation.overlap import trained_on
from advfast.transfer.evaluation.passes import Make, Pass, Predictor
from advfast.transfer.evaluation.quality import Quality
from advfast.transfer.evaluation.results import Evaluation, Example, Rate, VictimResult
from advfast.transfer.surrogates import is_surrogate, preprocessing_of
from advfast.transfer.targets import ImageTargets, target_name
from advfast.user_code import distinct

_MANY_CLASSES = 100


def load_victims(
    victims: Classifiers, device: torch.device, precision: str, like: Shape | None = None
) -> list[FrozenClassifier]:
    dtype = pick_dtype(device, precision)
    if not (models := [FrozenClassifier(v, device, dtype, like=like) for v in listed(victims)]):
        raise InputError("give at least one victim")
    return models


class Scorer:
    """`classes` are those of the attacks, in which labels and predictions are counted."""

    def __init__(
        self,
        source: ImageSource,
        victims: Sequence[FrozenClassifier],
        classes: int,
        device: torch.device,
        settings: ScoringSettings,
        seed: int = 0,
        progress: bool = True,
    ) -> None:
        self.source, self.device, self.seed = source.cached(), device, seed
        self.check_accuracy = settings.check_accuracy
        self.defences = load_defences(settings.defences, device)
        self.precision = "fp32" if victims[0].dtype is torch.float32 else "bf16"
        self.models = [model.with_classes(classes) for model in victims]
        self.names = distinct([model.name for model in self.models])
        self.truth = source.labels(self.models[0].classes, settings.labels)
        fit = [source.fit] * (source.fit != "crop")
        self.content = digest([source.fingerprint(), self.truth, *fit])
        ranks.check_same("images", self.content)  # a stream may give each rank its own share
        self._predictor = Predictor(
            self.source, dict(zip(self.names, self.models, strict=True)),
            Quality(device) if settings.quality else None, device, settings.batch_size,
            settings.skip_unreadable, seed, progress,
        )  # fmt: skip
        self._clean: dict[Shape, Pass] = {}
        self._noise: dict[tuple[Shape, float], Pass] = {}
        self._trained_on: dict[str, set[int]] = {}

    def check(self, name: str, classes: int, target: int | ImageTargets | None) -> None:
        """Refuse an attack that cannot be scored here."""
        for model in self.models:
            if model.classes != classes:
                raise InputError(f"{model.name} has {model.classes} classes, but {name} {classes}")
        if target is None and not self.truth:
            raise InputError(f"{name} is untargeted, so the images need labels")
        if self.truth and target is not None and self._targets(target).tolist() == self.truth:
            raise InputError(f"every image is already of the target class, {target}")

    def score(self, attack: Adversary, eps: float, *, adapt: bool = False) -> list[Evaluation]:
        """A result for each defence. With `adapt`, an iterative attack is run for each."""
        self.check(attack.name, attack.classes, aim := attack.aim)
        shape, levels = self.source.shape_for(attack.shape), budget_levels(eps)
        base, saved = self.clean_pass(shape), attack.saved is not None
        if adapt and isinstance(attack, Iterative):
            plans = [(attack.adapted(defence), [defence]) for defence in self.defences]
        else:
            plans = [(attack, self.defences)]  # type: ignore[list-item]
        seen = len(self._training_images(attack).intersection(base.rows))
        results = []
        for variant, defences in plans:
            found, make = base, weakness.Sample(self._maker(variant, shape, eps), len(self.source))
            if not attack.changes_nothing:
                found = self._predictor.run(f"{attack.name} at {levels}/255", shape, make, defences)
            if found.rows != base.rows:
                raise InputError(f"the images in {self.source.name} changed during the evaluation")
            # Only now: a user's own attack shows its surrogate as it runs.
            own = [is_surrogate(m, attack.surrogate, attack.size, self.device) for m in self.models]
            fails = cache(partial(self._fails_on_surrogate, attack, own, make, eps))
            for defence, predictions in zip(defences, found.predictions, strict=True):
                clean = base.predictions[place := self.defences.index(defence)]
                victims = self._victims(aim, own, base.rows, clean, predictions)
                plain = defence.name == "none"
                # An attack that adapted to a defence was not made for the bare surrogate.
                test = fails if variant is attack or plain else lambda: False
                victims = list(self._marked(victims, attack, eps, place, predictions, test))
                results.append(
                    Evaluation(
                        run=attack.name, method=attack.method, recipe=attack.recipe,
                        surrogate=attack.surrogate["name"],
                        target=aim.key if isinstance(aim, ImageTargets) else aim,
                        target_name=target_name(aim, attack.classes), eps=levels / 255,
                        victims=victims, seed=attack.seed, training_set=attack.training_set,
                        length=attack.length, data=self.source.name, fit=self.source.fit,
                        images=digest([self.content, base.rows]), precision=self.precision,
                        defence=defence.name, adapted=variant is not attack and not plain,
                        quality=found.quality,
                        seconds_per_image=None if saved else found.seconds,
                        example=self._example(found, own, clean, predictions) if plain else None,
                        surrogate_preprocessing=preprocessing_of(attack.surrogate, attack.size),
                        training_images=seen,
                    )
                )  # fmt: skip
        return results

    def clean_pass(self, shape: Shape) -> Pass:
        """The victims' predictions on the clean images, once those have been found sound."""
        if shape not in self._clean:
            found = self._predictor.run("clean images", shape, None, self.defences)
            if self.truth:
                with seeded(self.seed, self.device):
                    self._check_fit(found, shape, [self.truth[row] for row in found.rows])
            self._clean[shape] = found
        return self._clean[shape]

    def _check_fit(self, found: Pass, shape: Shape, labels: list[int]) -> None:
        source = self.source.select(found.rows)
        for name, model, predicted in zip(
            self.names, self.models, found.predictions[0], strict=True
        ):
            check_not_shifted(predicted, labels, name)
            if self.check_accuracy:
                sanity.check_fit(
                    name, model, source, shape.channels, self.device, predicted, labels
                )

    def _marked(
        self,
        victims: list[VictimResult],
        attack: Adversary,
        eps: float,
        defence: int,
        attacked: Tensor,
        fails_on_surrogate: Callable[[], bool],
    ) -> Iterator[VictimResult]:
        """With the reason, where a failure shows a weak attack and not a robust victim."""
        shape, aim = self.source.shape_for(attack.shape), attack.aim
        base = self.clean_pass(shape)
        classes = self._classes(aim)[base.rows]

        def hits(predictions: Tensor) -> Tensor:
            return predictions != classes if aim is None else predictions == classes

        for place, (victim, own) in enumerate(zip(victims, hits(attacked), strict=True)):
            clean, reason = hits(base.predictions[defence, place]), None
            if attack.method not in controls.METHODS and weakness.mostly_fails(own, clean):
                noise = clean  # which is what noise comes to, for one class among many
                if aim is None or attack.classes < _MANY_CLASSES:
                    noise = hits(self._noise_pass(attack, shape, eps).predictions[defence, place])
                if not weakness.beats(own, noise):
                    reason = weakness.NOISE
                elif fails_on_surrogate():
                    reason = weakness.SURROGATE
            yield replace(victim, too_weak=reason)

    def _noise_pass(self, attack: Adversary, shape: Shape, eps: float) -> Pass:
        if (shape, eps) not in self._noise:
            noise = controls.Control(
                "noise", None, shape, attack.classes, {}, self.seed, self.device
            )
            make = self._maker(noise, shape, eps)
            predictor = replace(self._predictor, quality=None)
            self._noise[shape, eps] = predictor.run("noise", shape, make, self.defences)
        return self._noise[shape, eps]

    def _fails_on_surrogate(
        self, attack: Adversary, white_box: list[bool], sample: weakness.Sample, eps: float
    ) -> bool:
        """False where the surrogate cannot be had."""
        model: Surrogate | None = next(compress(self.models, white_box), None)
        if isinstance(attack, Iterative) or (model is None and isinstance(attack, Attack)):
            with suppress(InputError):
                model = default_surrogate(attack, tuple, self.device)
        classes = self._classes(attack.aim)
        return bool(model and sample.fails_on(model, classes, attack.targeted, eps, self.seed))

    def _classes(self, aim: int | ImageTargets | None) -> Tensor:
        """Each image's target, or else its label."""
        return torch.tensor(self.truth) if aim is None else self._targets(aim)

    def _training_images(self, attack: Adversary) -> set[int]:
        if not attack.training_data:
            return set()
        if (key := digest([attack.training_data, attack.seed])) not in self._trained_on:
            self._trained_on[key] = trained_on(self.source, attack.training_data, attack.seed)
        return self._trained_on[key]

    def _maker(self, attack: Adversary, shape: Shape, eps: float) -> Make:
        if attack.saved is not None:
            return attack.saved.reader(shape, eps)
        classes = attack.classes_of(self.truth)

        def make(batch: Sequence[int], clean: Tensor) -> Tensor:
            own = torch.tensor([classes[index] for index in batch]) if classes else None
            return as_floats(attack.pixels(clean, eps, own).to(self.device))

        return make

    def _targets(self, aim: int | ImageTargets) -> Tensor:
        return torch.tensor(
            aim.classes if isinstance(aim, ImageTargets) else [aim] * len(self.source)
        )

    def _victims(
        self,
        aim: int | ImageTargets | None,
        white_box: list[bool],
        rows: list[int],
        clean: Tensor,
        attacked: Tensor,
    ) -> list[VictimResult]:
        labels = torch.tensor(self.truth)[rows] if self.truth else None
        targets = None if aim is None else self._targets(aim)[rows]
        counted = torch.ones(len(rows), dtype=torch.bool)
        if labels is not None and targets is not None:
            counted = labels != targets
        if not counted.any():
            raise InputError(f"every readable image is of the target class, {aim}")
        results = []
        for name, model, own, before, after in zip(
            self.names, self.models, white_box, clean, attacked, strict=True
        ):
            hits = after != labels if targets is None else after == targets
            was, now = (None if labels is None else _rate(row == labels) for row in (before, after))
            outcomes = "".join("01-"[code] for code in hits.int().where(counted, 2).tolist())
            asr = _rate(hits[counted])
            results.append(VictimResult(name, own, was, asr, now, outcomes, model.preprocessing))
        return results

    def _example(
        self, found: Pass, white_box: list[bool], clean: Tensor, attacked: Tensor
    ) -> Example:
        judge = next((index for index, own in enumerate(white_box) if not own), 0)
        classes = self.models[judge].classes
        before, after = (target_name(int(row[judge, 0]), classes) for row in (clean, attacked))
        return Example(found.first[0], found.first[1], self.names[judge], before, after)


def _rate(hits: Tensor) -> Rate:
    return Rate(int(hits.sum()), len(hits))
