"""Victims and their images, held ready to score one attack after another."""

import base64
import io
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from advfast.data.cached_read import CachedRead
from advfast.data.classes import class_name
from advfast.data.folder import ImageFolder
from advfast.data.images import read_image
from advfast.data.labels import check_not_shifted
from advfast.data.loader import check_batch_size, in_order, indexed_batches, load_batches
from advfast.errors import InputError
from advfast.models.classifier import FrozenClassifier
from advfast.models.ensemble import Classifiers, listed
from advfast.ops.quantise import budget_levels
from advfast.storage import digest
from advfast.training import ranks
from advfast.training.hardware import pick_dtype
from advfast.training.identity import folder_fingerprint
from advfast.training.progress import progress as show
from advfast.transfer.adversary import Adversary
from advfast.transfer.defences import Defence, load_defences
from advfast.transfer.generate import default_batch_size
from advfast.transfer.iterative import Iterative
from advfast.transfer.quality import MEASURES, Quality
from advfast.transfer.results import Evaluation, Example, Rate, VictimResult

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


class Scorer:
    def __init__(
        self,
        folder: ImageFolder,
        victims: Classifiers,
        device: torch.device,
        *,
        labels: str | Path | None = None,
        defences: str | Sequence[str] = (),
        quality: bool = False,
        skip_unreadable: bool = False,
        precision: str = "fp32",
        batch_size: int | None = None,
        progress: bool = True,
    ) -> None:
        self.folder, self.device, self.progress = folder, device, progress
        self.batch_size = batch_size
        check_batch_size(batch_size or 1)
        self.skip_unreadable = skip_unreadable
        self.defences, dtype = load_defences(defences, device), pick_dtype(device, precision)
        self.precision = "fp32" if dtype is torch.float32 else "bf16"
        self.models = [FrozenClassifier(victim, device, dtype) for victim in listed(victims)]
        if not self.models:
            raise InputError("give at least one victim")
        self.names = _distinct([model.name for model in self.models])
        self.truth = folder.labels(self.models[0].classes, labels)
        self.content = digest([folder_fingerprint(folder), self.truth])
        self.quality = Quality(device) if quality else None
        self._read = CachedRead(folder.read, len(folder))
        self._clean: dict[int, _Pass] = {}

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
        base = self._clean_pass(size)
        labels = torch.tensor(self.truth)[base.rows] if self.truth else None
        images = digest([self.content, base.rows])
        if adapt and isinstance(attack, Iterative):
            plans = [(attack.adapted(defence), [defence]) for defence in self.defences]
        else:
            plans = [(attack, self.defences)]  # type: ignore[list-item]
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
                victims = self._victims(attack, labels, clean, predictions)
                plain = defence.name == "none"
                example = self._example(found, victims, clean, predictions) if plain else None
                results.append(
                    Evaluation(
                        attack.name, attack.method, attack.recipe, attack.surrogate["name"],
                        attack.target, _target_name(attack), levels / 255, victims, attack.seed,
                        attack.training_set, attack.length, str(self.folder.root), images,
                        self.precision, defence.name, variant is not attack and not plain,
                        found.quality, None if saved else found.seconds / len(base.rows), example,
                    )
                )  # fmt: skip
        return results

    def _clean_pass(self, size: int) -> _Pass:
        if size not in self._clean:
            found = self._run("clean images", size, None, self.defences)
            for name, predictions in zip(self.names, found.predictions[0], strict=True):
                if self.truth:
                    check_not_shifted(predictions, [self.truth[row] for row in found.rows], name)
            self._clean[size] = found
        return self._clean[size]

    def _made(self, attack: Adversary, eps: float) -> Source:
        def make(batch: Sequence[int], clean: Tensor) -> Tensor:
            labels = torch.tensor([self.truth[index] for index in batch]) if self.truth else None
            return attack.pixels(clean / 255, eps, labels)

        return make

    def _saved(self, root: Path, size: int, levels: int) -> Source:
        names = self.folder.png_names()

        def read(batch: Sequence[int], clean: Tensor) -> Tensor:
            (pixels,) = load_batches(lambda i, _: read_image(root / names[i], size), [batch], size)
            if (change := (pixels.to(clean.device).int() - clean).abs().max()) > levels:
                raise InputError(f"images in {root} change by {change}/255, beyond eps")
            return pixels

        return read

    def _run(self, title: str, size: int, source: Source | None, defences: list[Defence]) -> _Pass:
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
        self, title: str, size: int, source: Source | None, defences: list[Defence]
    ) -> dict[str, Any]:
        """This rank's images, as plain lists with an item for each."""
        rows: list[int] = []
        first: list[str] = []
        predictions, measures, seconds = [], [], 0.0
        count = self.batch_size or default_batch_size(self.device, size)
        batches = in_order(len(self.folder), count)
        batches = batches[ranks.part(len(batches))]
        loaded = indexed_batches(self._read, batches, size, skip=self.skip_unreadable)
        with show(f"scoring {title}", self.progress) as update:
            for batch, clean in loaded:
                clean, start = clean.to(self.device), time.perf_counter()
                pixels = source(batch, clean).to(self.device) if source else clean
                seconds += time.perf_counter() - start  # `quantise` has waited for the device
                images = pixels / 255
                predictions += self._predict(images, defences)
                if self.quality and source:
                    measures += self.quality(images, clean / 255).tolist()
                first = first or [_png(clean[0]), _png(pixels[0])]
                rows += batch
                update((rows[-1] + 1) / batches[-1].stop, f"{len(self.folder)} images")
        found = {"rows": rows, "predictions": predictions, "measures": measures}
        return found | {"seconds": seconds, "first": first}

    def _predict(self, images: Tensor, defences: list[Defence]) -> list[list[list[int]]]:
        """(images, defences, victims), fetched from the device at once."""
        found = []
        for defended in (defence(images) for defence in defences):
            logits = torch.stack([model(defended).float() for model in self.models])
            found.append(logits.argmax(2).masked_fill(logits.isnan().any(2), -1))
        classes = torch.stack(found).cpu()
        for name, own in zip(self.names, classes.unbind(1), strict=True):
            if (own < 0).any():  # argmax would have called that a class
                raise FloatingPointError(f"{name} gave NaN logits")
        return classes.movedim(2, 0).tolist()

    def _victims(
        self, attack: Adversary, labels: Tensor | None, clean: Tensor, attacked: Tensor
    ) -> list[VictimResult]:
        counted = torch.ones(attacked.shape[1], dtype=torch.bool)
        if labels is not None and attack.target is not None:
            counted = labels != attack.target
        if not counted.any():
            raise InputError(f"every readable image is of the target class, {attack.target}")
        results, own = [], attack.surrogate["fingerprint"].split(",")
        for name, model, before, after in zip(
            self.names, self.models, clean, attacked, strict=True
        ):
            hits = after != labels if attack.target is None else after == attack.target
            was, now = (None if labels is None else _rate(row == labels) for row in (before, after))
            outcomes = "".join("01-"[code] for code in hits.int().where(counted, 2).tolist())
            white_box = model.fingerprint in own
            results.append(VictimResult(name, white_box, was, _rate(hits[counted]), now, outcomes))
        return results

    def _example(
        self, found: _Pass, victims: list[VictimResult], clean: Tensor, attacked: Tensor
    ) -> Example:
        judge = next((index for index, victim in enumerate(victims) if not victim.white_box), 0)
        classes = self.models[judge].classes
        before, after = (class_name(int(row[judge, 0]), classes) for row in (clean, attacked))
        return Example(found.first[0], found.first[1], victims[judge].name, before, after)


def _distinct(names: list[str]) -> list[str]:
    """Two modules of one class would otherwise share a column."""
    repeats = [names[:index].count(name) for index, name in enumerate(names)]
    return [f"{name} ({n + 1})" if n else name for name, n in zip(names, repeats, strict=True)]


def _target_name(attack: Adversary) -> str:
    return "untargeted" if attack.target is None else class_name(attack.target, attack.classes)


def _rate(hits: Tensor) -> Rate:
    return Rate(int(hits.sum()), len(hits))


def _png(pixels: Tensor) -> str:
    Image.fromarray(pixels.permute(1, 2, 0).cpu().numpy()).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()
