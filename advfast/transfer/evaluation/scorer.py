"""Victims and their images, held ready to score one attack after another."""

import base64
import io
import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from advfast.data.cached_read import CachedRead
from advfast.data.folder import ImageFolder
from advfast.data.images import read_image
from advfast.data.labels import check_not_shifted
from advfast.data.loader import in_order, indexed_batches, load_batches
from advfast.errors import InputError
from advfast.models.classifier import WITH_BACKGROUND, FrozenClassifier
from advfast.models.ensemble import Classifiers, listed
from advfast.models.outputs import check_finite
from advfast.ops.pieces import Pieces
from advfast.ops.precision import ieee_fp32
from advfast.ops.quantise import budget_levels
from advfast.ops.seeds import seed_all, seeded
from advfast.settings.transfer import ScoringSettings
from advfast.shapes import Size
from advfast.storage import digest
from advfast.training import ranks
from advfast.training.hardware import pick_dtype
from advfast.training.identity import folder_fingerprint
from advfast.training.progress import progress_bar
from advfast.transfer.attacks.adversary import Adversary
from advfast.transfer.attacks.iterative import Iterative
from advfast.transfer.defences import Defence, load_defences
from advfast.transfer.evaluation import sanity
from advfast.transfer.evaluation.overlap import trained_on
from advfast.transfer.evaluation.quality import MEASURES, Quality
from advfast.transfer.evaluation.results import Evaluation, Example, Rate, VictimResult
from advfast.transfer.generate import default_batch_size
from advfast.transfer.surrogates import is_surrogate, preprocessing_of
from advfast.transfer.targets import target_name

# From a batch's indices and its clean pixels to the pixels to score.
Source = Callable[[Sequence[int], Tensor], Tensor]


@dataclass
class _Pass:
    """What one pass over the images found. `predictions` is (defences, victims, images)."""

    rows: list[int]  # the images that could be read
    predictions: Tensor
    quality: dict[str, float] | None = None
    seconds: float = 0.0
    first: list[str] = field(default_factory=list)  # the first image, clean and as scored


def load_victims(
    victims: Classifiers, device: torch.device, precision: str
) -> list[FrozenClassifier]:
    dtype = pick_dtype(device, precision)
    if not (models := [FrozenClassifier(victim, device, dtype) for victim in listed(victims)]):
        raise InputError("give at least one victim")
    return models


class Scorer:
    """`classes` are those of the attacks, in which labels and predictions are counted."""

    def __init__(
        self,
        folder: ImageFolder,
        victims: Sequence[FrozenClassifier],
        classes: int,
        device: torch.device,
        settings: ScoringSettings,
        seed: int = 0,
        progress: bool = True,
    ) -> None:
        self.folder, self.device, self.progress, self.seed = folder, device, progress, seed
        self.batch_size, self.skip_unreadable = settings.batch_size, settings.skip_unreadable
        self.check_accuracy = settings.check_accuracy
        self.defences = load_defences(settings.defences, device)
        self.precision = "fp32" if victims[0].dtype is torch.float32 else "bf16"
        self.models = [model.with_classes(classes) for model in victims]
        self.names = _distinct([model.name for model in self.models])
        self.truth = _labels(folder, self.models[0].classes, settings.labels)
        self.content = digest([folder_fingerprint(folder), self.truth])
        self.quality = Quality(device) if settings.quality else None
        self._read = CachedRead(folder.read, len(folder))
        self._clean: dict[Size, _Pass] = {}
        self._trained_on: dict[str, set[int]] = {}

    def check(self, name: str, classes: int, target: int | None) -> None:
        """Refuse an attack that cannot be scored here."""
        for model in self.models:
            if model.classes != classes:
                raise InputError(f"{model.name} has {model.classes} classes, but {name} {classes}")
        if target is None and not self.truth:
            raise InputError(f"{name} is untargeted, so the images need labels")
        if self.truth and set(self.truth) == {target}:
            raise InputError(f"every image is already of the target class, {target}")

    def score(
        self, attack: Adversary, eps: float, *, adapt: bool = False, saved: Path | None = None
    ) -> list[Evaluation]:
        """A result for each defence. With `adapt`, an iterative attack is run for each."""
        self.check(attack.name, attack.classes, attack.target)
        size, levels = attack.size, budget_levels(eps)
        base = self.clean_pass(size)
        labels = torch.tensor(self.truth)[base.rows] if self.truth else None
        images = digest([self.content, base.rows])
        if adapt and isinstance(attack, Iterative):
            plans = [(attack.adapted(defence), [defence]) for defence in self.defences]
        else:
            plans = [(attack, self.defences)]  # type: ignore[list-item]
        seen = len(self._training_images(attack).intersection(base.rows))
        white_box = [is_surrogate(m, attack.surrogate, size, self.device) for m in self.models]
        results = []
        for variant, defences in plans:
            if attack.method == "clean" and saved is None:
                found = base
            else:
                source = self._saved(saved, size, levels) if saved else self._made(variant, eps)
                found = self._run(f"{attack.name} at {levels}/255", size, source, defences)
            if found.rows != base.rows:
                raise InputError(f"the images in {self.folder.root} changed during the evaluation")
            for defence, predictions in zip(defences, found.predictions, strict=True):
                clean = base.predictions[self.defences.index(defence)]
                victims = self._victims(attack, white_box, labels, clean, predictions)
                plain = defence.name == "none"
                example = self._example(found, victims, clean, predictions) if plain else None
                results.append(
                    Evaluation(
                        attack.name, attack.method, attack.recipe, attack.surrogate["name"],
                        attack.target, target_name(attack.target, attack.classes), levels / 255,
                        victims, attack.seed, attack.training_set, attack.length,
                        str(self.folder.root), images, self.precision, defence.name,
                        variant is not attack and not plain, found.quality,
                        None if saved else found.seconds / len(base.rows), example,
                        preprocessing_of(attack.surrogate, size), seen,
                    )
                )  # fmt: skip
        return results

    def clean_pass(self, size: Size) -> _Pass:
        """The victims' predictions on the clean images, once those have been found sound."""
        if size not in self._clean:
            found = self._run("clean images", size, None, self.defences)
            if self.truth:
                with seeded(self.seed, self.device):
                    self._check_fit(found, size, [self.truth[row] for row in found.rows])
            self._clean[size] = found
        return self._clean[size]

    @ieee_fp32()
    def _check_fit(self, found: _Pass, size: Size, labels: list[int]) -> None:
        def load(side: Size, places: Sequence[int]) -> Tensor:
            read = self._read if side == size else self.folder.read
            (pixels,) = load_batches(read, [[found.rows[place] for place in places]], side)
            return pixels.to(self.device) / 255

        with Image.open(self.folder.read.path(found.rows[0])) as first:
            sizes = {first.width} if first.width == first.height else set()
        truth = torch.tensor(labels)
        for name, model, predicted in zip(
            self.names, self.models, found.predictions[0], strict=True
        ):
            check_not_shifted(predicted, labels, name)
            if self.check_accuracy:
                sanity.check_class_order(name, predicted.tolist(), labels)
                sanity.check_preprocessing(name, model, predicted == truth, truth, load, sizes)
                sanity.check_above_chance(name, predicted.tolist(), labels, model.classes)

    def _training_images(self, attack: Adversary) -> set[int]:
        if not attack.training_data:
            return set()
        if (key := digest([attack.training_data, attack.seed])) not in self._trained_on:
            self._trained_on[key] = trained_on(self.folder, attack.training_data, attack.seed)
        return self._trained_on[key]

    def _made(self, attack: Adversary, eps: float) -> Source:
        def make(batch: Sequence[int], clean: Tensor) -> Tensor:
            labels = torch.tensor([self.truth[index] for index in batch]) if self.truth else None
            return attack.pixels(clean / 255, eps, labels)

        return make

    def _saved(self, root: Path, size: Size, levels: int) -> Source:
        names = self.folder.png_names()

        def read(batch: Sequence[int], clean: Tensor) -> Tensor:
            (pixels,) = load_batches(lambda i, _: read_image(root / names[i], size), [batch], size)
            if (change := (pixels.to(clean.device).int() - clean).abs().max()) > levels:
                raise InputError(f"images in {root} change by {change}/255, beyond eps")
            return pixels

        return read

    def _run(self, title: str, size: Size, source: Source | None, defences: list[Defence]) -> _Pass:
        """Each rank takes a stretch of whole batches, so the number of ranks changes no result."""
        weights = [model.fingerprint for model in self.models]
        task = [title, size, len(self.folder), self.batch_size, weights, len(defences)]
        ranks.check_same("attacks, victims or images", task)
        with ranks.together():
            own = self._score_part(title, size, source, defences)
        parts = [part for part in ranks.gather(own) if part["rows"]]
        if not parts:
            raise InputError(f"none of the images in {self.folder.root} can be read")
        rows, predictions, measures = (
            [item for part in parts for item in part[key]]
            for key in ("rows", "predictions", "measures")
        )
        means = torch.tensor(measures).double().mean(0).tolist() if measures else None
        quality = dict(zip(MEASURES, means, strict=True)) if means else None
        seconds = sum(part["seconds"] for part in parts)
        by_image = torch.tensor(predictions)
        return _Pass(rows, by_image.movedim(0, 2), quality, seconds, parts[0]["first"])

    @torch.no_grad()
    def _score_part(
        self, title: str, size: Size, source: Source | None, defences: list[Defence]
    ) -> dict[str, Any]:
        """This rank's images, as plain lists with an item for each."""
        own: dict[str, Any] = {"rows": [], "predictions": [], "measures": [], "first": []}
        own["seconds"] = 0.0
        count = self.batch_size or default_batch_size(self.device, size)
        batches = in_order(len(self.folder), count)
        batches = batches[ranks.part(len(batches))]
        loaded = indexed_batches(self._read, batches, size, skip=self.skip_unreadable)

        def score(batch: Sequence[int], stored: Tensor, piece: slice) -> dict[str, Any]:
            rows, clean, start = batch[piece], stored[piece].to(self.device), time.perf_counter()
            pixels = source(rows, clean).to(self.device) if source else clean
            seconds = time.perf_counter() - start  # `quantise` has waited for the device
            images = pixels / 255
            # What a snapshot gets wrong may show only once it has seen other images.
            compare = not own["rows"] or rows[-1] == batches[-1][-1]
            predictions = self._predict(images, defences, rows[0], compare)
            measures = self.quality(images, clean / 255).tolist() if self.quality and source else []
            first = [] if own["rows"] else [_png(clean[0]), _png(pixels[0])]
            found = {"rows": rows, "predictions": predictions, "measures": measures}
            return found | {"seconds": seconds, "first": first}

        pieces = Pieces()
        with (
            progress_bar(f"scoring {title}", self.progress) as update,
            seeded(self.seed, self.device),
        ):
            for batch, clean in loaded:
                for found in pieces(partial(score, batch, clean), len(batch)):
                    for key, items in found.items():
                        own[key] += items
                update((batch[-1] + 1) / batches[-1].stop, f"{len(self.folder)} images")
        return own

    @ieee_fp32()
    def _predict(
        self, images: Tensor, defences: list[Defence], start: int, compare: bool
    ) -> list[list[list[int]]]:
        """(images, defences, victims), fetched from the device at once."""
        # A random victim's draws follow from the batch, and are not those that an attack has seen.
        seed, found = zlib.crc32(f"{self.seed} {start}".encode()), []
        for defence in defences:
            defended = defence(images)
            for model in self.models:
                seed_all(seed, self.device)
                found.append(logits := model(defended).float())
                if compare and defence is defences[0]:
                    sanity.check_against_plain(model, defended, logits)
        every = torch.stack(found).unflatten(0, (len(defences), -1))
        classes = every.argmax(3).where(every.amax(3).isfinite(), -1).cpu()
        if (classes < 0).any():  # argmax would have called that a class
            for name, own in zip(self.names, every.unbind(1), strict=True):
                check_finite(name, own.flatten(0, 1))
        return classes.movedim(2, 0).tolist()

    def _victims(
        self,
        attack: Adversary,
        white_box: list[bool],
        labels: Tensor | None,
        clean: Tensor,
        attacked: Tensor,
    ) -> list[VictimResult]:
        counted = torch.ones(attacked.shape[1], dtype=torch.bool)
        if labels is not None and attack.target is not None:
            counted = labels != attack.target
        if not counted.any():
            raise InputError(f"every readable image is of the target class, {attack.target}")
        results = []
        for name, model, own, before, after in zip(
            self.names, self.models, white_box, clean, attacked, strict=True
        ):
            hits = after != labels if attack.target is None else after == attack.target
            was, now = (None if labels is None else _rate(row == labels) for row in (before, after))
            outcomes = "".join("01-"[code] for code in hits.int().where(counted, 2).tolist())
            asr = _rate(hits[counted])
            results.append(VictimResult(name, own, was, asr, now, outcomes, model.preprocessing))
        return results

    def _example(
        self, found: _Pass, victims: list[VictimResult], clean: Tensor, attacked: Tensor
    ) -> Example:
        judge = next((index for index, victim in enumerate(victims) if not victim.white_box), 0)
        classes = self.models[judge].classes
        before, after = (target_name(int(row[judge, 0]), classes) for row in (clean, attacked))
        return Example(found.first[0], found.first[1], victims[judge].name, before, after)


def _distinct(names: list[str]) -> list[str]:
    """Number repeated names, so that two modules of one class get a column each."""
    repeats = [names[:index].count(name) for index, name in enumerate(names)]
    return [f"{name} ({n + 1})" if n else name for name, n in zip(names, repeats, strict=True)]


def _labels(folder: ImageFolder, classes: int, table: str | Path | None) -> list[int] | None:
    try:
        return folder.labels(classes, table)
    except InputError:
        if classes != WITH_BACKGROUND:
            raise
    named = folder.labels(classes - 1, table)  # ImageNet's wnids and names
    return named and [label + 1 for label in named]


def _rate(hits: Tensor) -> Rate:
    return Rate(int(hits.sum()), len(hits))


def _png(pixels: Tensor) -> str:
    Image.fromarray(pixels.permute(1, 2, 0).cpu().numpy()).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()
