"""Stop an evaluation whose labels or preprocessing do not fit a victim, or whose victim is off."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import torch
from scipy.stats import binom
from torch import Tensor

from advfast.data.sources import ImageSource
from advfast.errors import InputError
from advfast.models.classifier import FrozenClassifier
from advfast.models.outputs import Network
from advfast.models.preprocessing import DEFAULT_SIZE, IMAGENET, Preprocessing
from advfast.models.windows import on_windows
from advfast.ops.precision import autocast, ieee_fp32
from advfast.ops.quantise import as_floats
from advfast.ops.uploads import per_channel
from advfast.shapes import Shape, Size

# Accuracies, as shares of the way from chance to 1.
_NEAR_CHANCE, _USEFUL = 0.03, 0.25
_LEVEL, _LEVEL_ABOVE_CHANCE = 0.01, 0.05
_GAIN = 0.1  # the least accuracy that counts as clearly better
_SAMPLE, _PIECE, _LARGEST = 96, 16, 512
_ROUND_OFF, _REPEATS = 1e-4, 100  # so many equal results show that a model is not random
_USUAL = (
    ((0,), (1,)),
    IMAGENET,
    ((0.5,), (0.5,)),
    ((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.201)),  # CIFAR-10's
    ((0.1307,), (0.3081,)),  # MNIST's
    ((0,), (1 / 255,)),
)
_ON_PURPOSE = "To score it as it is, give check_accuracy=False or --no-check-accuracy"

# From a size and some places among the scored images to those images in [0, 1].
Load = Callable[[Size, Sequence[int]], Tensor]


def _clearly_better(gained: int, lost: int, count: int) -> bool:
    """A one-sided sign test over the images that changed."""
    return gained - lost >= _GAIN * count and binom.cdf(lost, gained + lost, 0.5) < _LEVEL


@ieee_fp32()
def check_fit(
    name: str,
    model: FrozenClassifier,
    source: ImageSource,
    channels: int,
    device: torch.device,
    predicted: Tensor,
    labels: list[int],
) -> None:
    """Refuse a model whose predictions for the clean `source` show that it does not fit."""

    def load(size: Size, places: Sequence[int]) -> Tensor:
        ((_, pixels),) = source.batches([places], source.shape_for(Shape.of(size, channels)))
        return as_floats(pixels.to(device))

    truth, own = torch.tensor(labels), source.select([0]).own_shape()
    check_class_order(name, predicted.tolist(), labels)
    check_preprocessing(name, model, predicted == truth, truth, load, own)
    check_above_chance(name, predicted.tolist(), labels, model.classes)


def check_above_chance(name: str, predicted: list[int], labels: list[int], classes: int) -> None:
    """Refuse an accuracy that is shown to be near chance, or to be useless and perhaps chance."""
    count, right = len(labels), sum(p == label for p, label in zip(predicted, labels, strict=True))
    present, named = Counter(labels), Counter(predicted)
    # What the same predictions would hit in a random order, up to an even guess among the labels.
    shuffled = sum(n * named[label] for label, n in present.items()) / count**2
    chance = max(1 / classes, min(shuffled, 1 / len(present)) if len(present) > 1 else 0)
    near, useful = (chance + share * (1 - chance) for share in (_NEAR_CHANCE, _USEFUL))
    above = binom.sf(right - 1, count, chance) < _LEVEL_ABOVE_CHANCE
    if binom.cdf(right, count, near if above else useful) < _LEVEL:
        raise InputError(
            f"{name} gets {right:,} of {count:,} clean images right, where chance is {chance:.1%}:"
            f" its weights, its preprocessing or the order of the labels is wrong. {_ON_PURPOSE}"
        )


def check_class_order(name: str, predicted: list[int], labels: list[int]) -> None:
    """Half of each class's images pair labels with predictions, and the rest test the pairing."""
    pairs = sorted(zip(labels, predicted, strict=True), key=lambda pair: pair[0])
    order: dict[int, int] = {}
    taken: set[int] = set()
    for (label, prediction), _ in Counter(pairs[::2]).most_common():
        if label not in order and prediction not in taken:
            order[label] = prediction
            taken.add(prediction)
    # Only exchanges count. A class that is merely mistaken for an absent one is a weakness.
    present = set(labels)
    order = {a: b for a, b in order.items() if b in present and b in order}
    changes = Counter(int(order.get(a, a) == b) - int(a == b) for a, b in pairs[1::2])
    if _clearly_better(changes[1], changes[-1], len(pairs) // 2):
        swaps = ", ".join([f"{a} as {b}" for a, b in order.items() if a != b][:3])
        raise InputError(
            f"the labels are in another class order than the outputs of {name}, which takes"
            f" {swaps}: give a label CSV in its order. {_ON_PURPOSE}"
        )


@torch.no_grad()
def check_preprocessing(
    name: str, model: FrozenClassifier, right: Tensor, labels: Tensor, load: Load, own: Shape | None
) -> None:
    """Try the usual normalisations, and also the images' `own` size, on a sample.

    Images that the model gets `right` are run only where enough of its mistakes have been mended.
    """
    sample = torch.randperm(len(right), generator=torch.Generator().manual_seed(0))[:_SAMPLE]
    good, bad = sample[right[sample]].tolist(), sample[~right[sample]].tolist()
    if model.from_hub or not _clearly_better(len(bad), 0, len(sample)):
        return

    def hits(other: Preprocessing, places: list[int]) -> Iterator[int]:
        stated, resized = model.preprocessing, on_windows(model, other.size)
        for start in range(0, len(places), _PIECE):
            x = load(other.size, piece := places[start : start + _PIECE])
            x = (x - per_channel(other.mean, x)) / per_channel(other.std, x)
            x = x * per_channel(stated.std, x) + per_channel(stated.mean, x)
            try:
                yield int((resized(x).argmax(1).cpu() == labels[piece]).sum())
            except Exception:  # a model of one size may raise anything at another
                return

    best, most = None, len(good)
    small = own and own.height == own.width <= _LARGEST and own.size != model.size
    count = len(model.preprocessing.mean)
    usual = [[count // len(v) * v for v in pair] for pair in _USUAL if len(pair[0]) in (1, count)]
    for size in dict.fromkeys([model.size, own.size if own and small else DEFAULT_SIZE]):
        for other in (Preprocessing(size, *statistics) for statistics in usual):
            gained = 0 if other == model.preprocessing else sum(hits(other, bad))
            if _clearly_better(gained, 0, len(sample)):
                kept = sum(hits(other, good))
                if _clearly_better(gained, len(good) - kept, len(sample)) and gained + kept > most:
                    best, most = other, gained + kept
    # A model that adds noise is better on any magnified input, which only drowns the noise.
    images = load(model.size, bad[:_PIECE])
    if best and not _errors(model(images), model(images)).max() > _ROUND_OFF:
        raise InputError(
            f"{name} gets {len(good)} of {len(sample)} clean images right with its preprocessing"
            f" ({model.preprocessing}), but {most} with another ({best}): state the right one with"
            f" Classifier(module, size, mean, std) or NAME{best.suffix()}. {_ON_PURPOSE}"
        )


def _errors(logits: Tensor, expected: Tensor) -> Tensor:
    logits, expected = (x.double().nan_to_num(0, 0, 0) for x in (logits, expected))
    return (logits - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-300)


def varies(run: Network, images: Tensor, first: Tensor, repeats: int = _REPEATS) -> bool:
    """Whether the `first` logits of these images fail to repeat."""
    return any(_errors(run(images), first).max() > _ROUND_OFF for _ in range(repeats))


@torch.no_grad()
def check_against_plain(model: FrozenClassifier, images: Tensor, logits: Tensor) -> None:
    """Compare the `logits` that a batch got with those of the module as it was written."""
    tolerance = 0.02 if model.dtype is torch.float32 else 0.1
    if not _errors(logits[-1:], model.plain(images[-1:])) > tolerance:
        return

    # It may look at the whole batch, magnify round-off, or be random.
    expected = model.plain(images)
    with autocast(images.device, model.dtype):
        noise = _errors(model.plain(images), expected).max()
    error = _errors(logits, expected).median()
    if error > tolerance + 4 * noise or (model.dtype is torch.float32 and noise > tolerance):
        random = varies(model.plain, images, expected)
        if random and varies(model, images, logits):
            return
        fault = "is not random" if random else f"is {error:.0%} off"
        raise InputError(
            f"the fast form of {model.name} {fault}, unlike the module itself, so its scores would"
            " be wrong. This is a fault of advfast.freeze: please report it"
        )
