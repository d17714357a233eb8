"""Surrogates: one frozen classifier, or several that act as one."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from advfast.errors import InputError
from advfast.models.classifier import Classifier, ClassifierLike, FrozenClassifier

Classifiers = ClassifierLike | Sequence[ClassifierLike]


def listed(models: Classifiers) -> list[ClassifierLike]:
    """Names may be separated by commas."""
    if isinstance(models, str):
        return [name for name in models.split(",") if name.strip()]
    return [models] if isinstance(models, nn.Module | Classifier) else list(models)


class Ensemble:
    """The mean of its members' logits. It takes the first one's size and normalisation."""

    def __init__(self, members: Sequence[FrozenClassifier]) -> None:
        self.members, first = members, members[0]
        self.name = ",".join(member.name for member in members)
        self.fingerprint = ",".join(member.fingerprint for member in members)
        if any(member.classes != first.classes for member in members):
            raise InputError(f"the models in {self.name} differ in their number of classes")
        self.size, self.classes, self.dtype = first.size, first.classes, first.dtype
        self.mean, self.std = first.mean, first.std

    def logits(self, normalised: Tensor) -> Tensor:
        return self(self.members[0].denormalise(normalised))

    def __call__(self, images: Tensor) -> Tensor:
        return torch.stack([member(images).float() for member in self.members]).mean(0)


Surrogate = FrozenClassifier | Ensemble


def load_surrogate(
    models: Classifiers | Surrogate, device: torch.device, dtype: torch.dtype
) -> Surrogate:
    if isinstance(models, Surrogate):
        return models
    members = [FrozenClassifier(model, device, dtype) for model in listed(models)]
    if not members:
        raise InputError("give at least one surrogate")
    return members[0] if len(members) == 1 else Ensemble(members)
