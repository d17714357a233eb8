"""`advfast.audit`."""

import platform
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from advfast.data.labels import check_not_shifted
from advfast.data.sources import open_images
from advfast.errors import InputError
from advfast.evasion.batch import Ball
from advfast.evasion.objective import Objective
from advfast.models.classifier import ClassifierLike, FrozenClassifier
from advfast.models.ensemble import listed
from advfast.ops.precision import ieee_fp32
from advfast.ops.seeds import seeded
from advfast.results import write_result
from advfast.robustness import summary
from advfast.robustness.cascade import Cascade, Images
from advfast.robustness.images import ImageFile
from advfast.robustness.judge import Judge, rival_count
from advfast.robustness.ledger import Ledger
from advfast.robustness.probe import Traits, probe
from advfast.robustness.results import RESULT, Audit, Finding
from advfast.robustness.schedule import VERSION, Schedule
from advfast.robustness.unmask import Unmasked
from advfast.settings.audit import AuditSettings
from advfast.settings.base import keywords
from advfast.settings.transfer import AttackSettings
from advfast.storage import digest
from advfast.training import ranks
from advfast.training.hardware import pick_device, pick_dtype
from advfast.training.run import new_run
from advfast.transfer.attacks.adversary import Adversary
from advfast.transfer.attacks.lookup import as_attacks
from advfast.transfer.evaluation import sanity
from advfast.transfer.evaluation.results import Rate
from advfast.transfer.surrogates import probed

_SAMPLE = 16
_SCORING = 4  # times the draws of a step
_LARGE = 224**2  # pixels


@torch.inference_mode(False)
@torch.no_grad()
@ieee_fp32()
@keywords(AuditSettings)
def audit(model: ClassifierLike, **options: Any) -> Audit:
    """The share of the labelled images in `data` on which every attack fails within `eps`.

    Noise and a few signed steps come first, and then APGD-CE, targeted APGD, FAB and Square, each
    on the survivors. The plain module confirms every broken image in fp32.
    """
    settings = AuditSettings.of(options)
    with ExitStack() as stack:
        with ranks.together():
            job = _Job(model, settings)
        ranks.check_same("models, images or settings", job.identity)
        job.start(stack)
        job.attack()
        return job.finish()


class _Job:
    def __init__(self, given: ClassifierLike, settings: AuditSettings) -> None:
        self.settings, device = settings, pick_device(settings.device)
        source = open_images(
            settings.data, fit=settings.fit, max_images=settings.max_images, seed=settings.seed
        )
        self.model = model = FrozenClassifier(given, device, like=source.suggested_shape())
        if (labels := source.labels(model.classes, settings.labels)) is None:
            raise InputError(f"an audit needs labels, and {source.name} has none")
        if source.shape_for(model.shape) != model.shape:
            raise InputError(f"{model.name} takes {model.shape} images: fit them by crop or resize")
        size = settings.batch_size or _batch_size(device, model.shape[1] * model.shape[2])
        self.images = Images(source, torch.tensor(labels), model.shape, device, size)
        self.given = list(self._given_attacks())
        self.surrogates = [self._surrogate(x) for x in listed(settings.surrogates or ())]
        self.ledger = Ledger(len(source), rival_count(model), settings.checkpoint_every)
        self.identity = self._identity()

    def _given_attacks(self) -> Iterator[Adversary]:
        settings, given = self.settings, self.settings.attacks or ()
        if not isinstance(given, list | tuple):
            given = [x.strip() for x in given.split(",")] if isinstance(given, str) else [given]
        for run in ("noise", *given):
            own = AttackSettings(seed=settings.seed, device=self.images.device)
            for attack in as_attacks([run], own, self.images.source, lambda: [self.model]):
                if attack.classes != self.model.classes:
                    raise InputError(
                        f"{self.model.name} has {self.model.classes} classes, but {attack.name}"
                        f" {attack.classes}"
                    )
                yield attack

    def _surrogate(self, given: ClassifierLike) -> FrozenClassifier:
        model, device = self.model, self.images.device
        dtype = pick_dtype(device, self.settings.precision)
        other = FrozenClassifier(given, device, dtype, like=model.shape).with_classes(model.classes)
        if other.classes != model.classes:
            raise InputError(
                f"{model.name} has {model.classes} classes, but {other.name} {other.classes}"
            )
        return other

    def _identity(self) -> dict[str, Any]:
        """What must be the same for a run to resume."""
        settings, model, source = self.settings, self.model, self.images.source
        names = "norm", "schedule", "draws", "precision", "seed", "keep_images", "skip_unreadable"
        return {name: getattr(settings, name) for name in names} | {
            "eps": sorted(settings.eps),
            "version": VERSION,
            "model": {"fingerprint": model.fingerprint, **asdict(model.preprocessing)},
            "data": {"fingerprint": source.fingerprint(), "fit": source.fit},
            "labels": {"fingerprint": digest(self.images.labels.tolist())},
            "attacks": [[attack.name, attack.target] for attack in self.given],
            "surrogates": {"fingerprint": [other.fingerprint for other in self.surrogates]},
        }

    def start(self, stack: ExitStack) -> None:
        """Examine the model and score the clean images, unless a checkpoint has them."""
        settings, ledger, writer, file = self.settings, self.ledger, None, None
        with ranks.together():
            if ranks.is_first() and settings.out:
                # The same weights may run in other code.
                outputs = {"the model": probed(self.model, self.images.device)}
                writer = stack.enter_context(
                    new_run(settings.out, "audit", self.identity | outputs)
                )
            if ranks.is_first() and settings.keep_images:
                file = ImageFile(settings.out, (len(self.images.labels), *self.model.shape))
            traits, self.narrow = self._probe()
        self.traits = Traits(**ranks.gather(asdict(traits))[0])
        draws = _SCORING * settings.draws if self.traits.random else 1
        judge = Judge(self.model, draws)
        self.cascade = Cascade(self.images, judge, ledger, settings.seed, settings.progress)
        if not ledger.resume(writer):
            self.cascade.clean_pass(settings.skip_unreadable)
            with ranks.together(), seeded(settings.seed, self.images.device):
                self._check_fit()
        # Only now is there work to keep: a refused run must not hold its folder.
        ledger.writer = writer
        ledger.save()
        with ranks.together():
            if file and not file.exists and (ledger.stage >= 0).any():
                raise InputError(f"{file.path} is missing or cut short: choose another folder")
            if file:
                stack.enter_context(file.open())
        ledger.images = file

    def _probe(self) -> tuple[Traits, FrozenClassifier]:
        settings, model, count = self.settings, self.model, len(self.images.labels)
        automatic = settings.precision == "auto"
        precision = "fp32" if automatic and settings.schedule == "full" else settings.precision
        dtype = pick_dtype(self.images.device, precision)
        narrow = model if dtype is torch.float32 else model.in_dtype(dtype)
        index = torch.linspace(0, count - 1, min(count, _SAMPLE)).round().long()
        sample = replace(self.images, batch_size=_SAMPLE)
        for rows in sample.batches(index, skip=settings.skip_unreadable):
            with seeded(settings.seed, self.images.device):
                doubted = narrow if automatic and narrow is not model else None
                traits = probe(model, doubted, rows, bool(self.surrogates))
            traits.narrow |= not automatic and narrow is not model
            return traits, narrow
        raise InputError(f"none of the sampled images in {self.images.source.name} can be read")

    def _check_fit(self) -> None:
        ledger, images = self.ledger, self.images
        rows = ledger.readable.nonzero()[:, 0]
        model, predicted, labels = self.model, ledger.predicted[rows], images.labels[rows].tolist()
        check_not_shifted(predicted, labels, model.name)
        if self.settings.check_accuracy:
            source = images.source.select(rows.tolist())
            sanity.check_fit(
                model.name, model, source, model.channels, images.device, predicted, labels
            )

    def attack(self) -> None:
        settings, traits = self.settings, self.traits
        unmasked = Unmasked(self.model) if traits.unmasks else None
        exact = Objective(self.model, settings.draws if traits.random else 1, unmasked)
        rough = replace(exact, model=self.narrow) if traits.narrow else exact
        schedule = Schedule(
            exact, rough, self.given, self.surrogates, rival_count(self.model),
            settings.schedule == "full", traits.has_gradient,
        )  # fmt: skip
        for ball in (Ball(settings.norm, eps) for eps in sorted(settings.eps)):
            self.cascade.attack(ball, list(schedule.stages(ball)), traits.masked)

    def finish(self) -> Audit:
        ledger, out = self.ledger, self.settings.out
        with ranks.together():
            if ledger.images and not ledger.progress.complete:
                unchanged = (ledger.readable & (ledger.stage < 0)).nonzero()[:, 0]
                for rows in self.images.batches(unchanged):
                    ledger.images.write(rows.index.tolist(), rows.clean)
        ledger.progress.complete = True
        ledger.save()
        with ranks.together():
            result = self._result()
            if out and ranks.is_first():
                write_result(out / RESULT, result)
        return result

    def _result(self) -> Audit:
        settings, model, ledger, source = self.settings, self.model, self.ledger, self.images.source
        curve, adversarial, examples = list(summary.curve(ledger)), None, []
        if ledger.images:
            adversarial = ledger.images.tensor()
            examples = list(summary.examples(ledger, self.images, adversarial, model.classes))
        findings = [Finding(*found) for found in self.traits.findings.items()]
        findings += summary.findings(ledger, curve, self.traits.masked)
        versions = {name: version(name) for name in ("advfast", "torch")}
        return Audit(
            model.name, model.preprocessing, Path(source.name).name or source.name, source.fit,
            settings.norm, settings.schedule, "bf16" if self.traits.narrow else "fp32",
            self.cascade.judge.draws, settings.seed,
            versions | {"Python": platform.python_version()},
            Rate(ledger.clean_hits, int(ledger.readable.sum())), curve, findings,
            summary.broken_at(ledger), examples, adversarial,
        )  # fmt: skip


def _batch_size(device: torch.device, pixels: int) -> int:
    """Enough for a step's own cost to vanish beside the model's."""
    large, most = (8, 256) if device.type == "cpu" else (64, 2048)
    return min(max(large * _LARGE // pixels, 2), most)
