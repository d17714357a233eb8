"""Score runs on victims, on exactly the pixels that `generate` would save."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from advfast.data.classes import class_name
from advfast.data.folder import ImageFolder
from advfast.data.images import read_image
from advfast.data.loader import in_order, load_batches
from advfast.errors import InputError
from advfast.models.classifier import Classifier, ClassifierLike, FrozenClassifier
from advfast.ops.quantise import budget_levels
from advfast.training.hardware import pick_device
from advfast.training.progress import progress as show
from advfast.transfer.attack import DEFAULT_EPS, Attack, as_attack
from advfast.transfer.generate import default_batch_size
from advfast.transfer.results import Evaluation, Rate, VictimResult


def evaluate(
    *runs: str | Path | Attack,
    data: str | Path,
    victims: ClassifierLike | Sequence[ClassifierLike],
    eps: float = DEFAULT_EPS,
    labels: str | Path | None = None,
    saved: str | Path | None = None,
    batch_size: int | None = None,
    device: str | torch.device | None = None,
    progress: bool = True,
) -> list[Evaluation]:
    """Clean accuracy and attack success rate (ASR) of each victim, in fp32, for each run.

    ASR leaves out images whose label is the target. `labels` names a CSV, where `data` does not
    hold just one. `saved` scores the PNGs that `generate` wrote there in place of new images.
    """
    levels = budget_levels(eps)
    if not runs or (saved is not None and len(runs) > 1):
        raise InputError("give at least one run, and exactly one with saved images")
    where, folder = pick_device(device), ImageFolder(data)
    attacks = [as_attack(run, where) for run in runs]
    truth = folder.labels(attacks[0].classes, labels)
    models = [FrozenClassifier(victim, where) for victim in _listed(victims)]
    _check_comparable(attacks, models, truth)

    batches = in_order(len(folder), batch_size or default_batch_size(where))
    sizes = sorted({attack.size for attack in attacks})
    stored = None if saved is None else _saved_batches(Path(saved), folder, batches, sizes[0])
    # Predictions as (victims, images): of the clean images by size, and else by attack.
    clean: dict[int, list[Tensor]] = defaultdict(list)
    attacked: list[list[Tensor]] = [[] for _ in attacks]
    with show("evaluating", progress) as update:
        for batch, *images in zip(
            batches, *(load_batches(folder.read, batches, size) for size in sizes), strict=True
        ):
            by_size = dict(zip(sizes, images, strict=True))
            for size, pixels in by_size.items() if truth else ():
                clean[size].append(_predict(models, pixels.to(where)))
            for attack, predictions in zip(attacks, attacked, strict=True):
                original = by_size[attack.size]
                pixels = next(stored) if stored else attack.pixels(original / 255, eps)
                if stored and (change := (pixels.int() - original).abs().max()) > levels:
                    raise InputError(f"images in {saved} change by {change}/255, beyond eps")
                predictions.append(_predict(models, pixels.to(where)))
            update(batch.stop / len(folder), f"{batch.stop} images")
    return [
        _summary(attack, models, levels / 255, truth, clean[attack.size], predictions)
        for attack, predictions in zip(attacks, attacked, strict=True)
    ]


def _listed(victims: ClassifierLike | Sequence[ClassifierLike]) -> Sequence[ClassifierLike]:
    if isinstance(victims, str):
        return [name for name in victims.split(",") if name.strip()]
    return [victims] if isinstance(victims, nn.Module | Classifier) else victims


def _check_comparable(
    attacks: list[Attack], models: list[FrozenClassifier], truth: list[int] | None
) -> None:
    if not models:
        raise InputError("give at least one victim")
    for attack in attacks:
        if truth and set(truth) == {attack.target}:
            raise InputError(f"every image is already of the target class, {attack.target}")
        for model in models:
            if model.classes != attack.classes:
                raise InputError(
                    f"{model.name} has {model.classes} classes, but {attack.folder} was trained"
                    f" for {attack.classes}"
                )


def _saved_batches(
    root: Path, folder: ImageFolder, batches: list[range], size: int
) -> Iterator[Tensor]:
    names = folder.png_names()
    return load_batches(lambda index, _: read_image(root / names[index], size), batches, size)


@torch.no_grad()
def _predict(models: list[FrozenClassifier], pixels: Tensor) -> Tensor:
    images = pixels / 255
    logits = torch.stack([model(images) for model in models])
    for model, broken in zip(models, logits.isnan().flatten(1).any(1).tolist(), strict=True):
        if broken:  # argmax would call that a class
            raise FloatingPointError(f"{model.name} gave NaN logits")
    return logits.argmax(2).cpu()


def _summary(
    attack: Attack,
    models: list[FrozenClassifier],
    eps: float,
    truth: list[int] | None,
    clean: list[Tensor],
    attacked: list[Tensor],
) -> Evaluation:
    fooled = torch.cat(attacked, dim=1) == attack.target
    accuracies: list[Rate | None] = [None] * len(models)
    if truth:
        labels = torch.tensor(truth)
        fooled = fooled[:, labels != attack.target]
        accuracies = [_rate(row) for row in torch.cat(clean, dim=1) == labels]
    rows = [
        VictimResult(
            model.name, model.fingerprint == attack.surrogate["fingerprint"], accuracy, _rate(hits)
        )
        for model, accuracy, hits in zip(models, accuracies, fooled, strict=True)
    ]
    return Evaluation(
        str(attack.folder), attack.method, attack.recipe, attack.surrogate["name"], attack.target,
        class_name(attack.target, attack.classes), eps, rows,
    )  # fmt: skip


def _rate(hits: Tensor) -> Rate:
    return Rate(int(hits.sum()), len(hits))
