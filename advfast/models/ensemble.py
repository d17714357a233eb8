"""Surrogates: one frozen classifier, or several that act as one."""

from collections.abc import Iterable, Sequence
from statistics import geometric_mean

import torch
from torch import Tensor, nn

from advfast.errors import InputError
from advfast.models.classifier import ClassifierLike, FrozenClassifier
from advfast.models.preprocessing import split_names
from advfast.shapes import Shape

_UNEQUAL = 20  # times the spread of another's logits, at which a member would drown it

Classifiers = ClassifierLike | Sequence[ClassifierLike]


def listed(models: Classifiers) -> list[ClassifierLike]:
    """The classifiers as a list. Names in one text are split at commas."""
    if isinstance(models, str):
        return [*split_names(models)]
    several = isinstance(models, Iterable) and not isinstance(models, nn.Module | dict)
    return list(models) if several else [models]  # type: ignore[arg-type, list-item]


class Ensemble:
    """The mean of its members' logits. It takes the first one's size and normalisation."""

    def __init__(self, members: Sequence[FrozenClassifier]) -> None:
        fewest = min(member.classes for member in members)
        members = [member.with_classes(fewest) for member in members]
        spreads = [member.scale * member.spread for member in members]
        if 0 < _UNEQUAL * min(spreads) < max(spreads):
            usual = geometric_mean(spreads)
            members = [m.scaled(usual / own) for m, own in zip(members, spreads, strict=True)]
        self.members, first = members, members[0]
        self.name = ",".join(member.name for member in members)
        self.fingerprint = ",".join(member.fingerprint for member in members)
        self.parameters_fingerprint = ",".join(m.parameters_fingerprint for m in members)
        if any(member.classes != first.classes for member in members):
            raise InputError(f"the models in {self.name} differ in their number of classes")
        if any(member.channels != first.channels for member in members):
            raise InputError(f"the models in {self.name} differ in their number of channels")
        self.size, self.channels = first.size, first.channels
        self.classes, self.dtype = first.classes, first.dtype
        self.mean, self.std, self.preprocessing = first.mean, first.std, first.preprocessing

    @property
    def shape(self) -> Shape:
        return Shape.of(self.size, self.channels)

    def in_dtype(self, dtype: torch.dtype) -> "Ensemble":
        return Ensemble([member.in_dtype(dtype) for member in self.members])

    def scaled(self, factor: float) -> "Ensemble":
        return Ensemble([member.scaled(factor) for member in self.members])

    def logits(self, normalised: Tensor) -> Tensor:
        return self(self.members[0].denormalise(normalised))

    def __call__(self, images: Tensor) -> Tensor:
        return torch.stack([member(images).float() for member in self.members]).mean(0)


Surrogate = FrozenClassifier | Ensemble


def members_of(surrogate: Surrogate) -> list[FrozenClassifier]:
    return list(surrogate.members) if isinstance(surrogate, Ensemble) else [surrogate]


def load_surrogate(
    models: Classifiers | Surrogate,
    device: torch.device,
    dtype: torch.dtype,
    like: Shape | None = None,
) -> Surrogate:
    if isinstance(models, Surrogate):
        return models
    members = [FrozenClassifier(model, device, dtype, like=like) for model in listed(models)]
    if not members:
        raise InputError("give at least one surrogate")
    return members[0] if len(members) == 1 else Ensemble(members)
