"""Classifiers from timm, transformers, local weights or the user, with their preprocessing."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advfast.engine.frozen import Frozen, frozen_copy
from advfast.errors import InputError
from advfast.models.hugging_face import load_transformers
from advfast.models.weights import timm_with_weights

# Activations of more images leave the cache, and are fresh pages at every call.
_CPU_PIECE = 8  # at 224 px and above


@dataclass(frozen=True)
class Classifier:
    """A module from images to logits, with what it expects.

    Unset fields come from a timm model's own config. Other modules are taken to want 224 px images
    in [0, 1], and to do their own normalisation.
    """

    module: nn.Module
    size: int | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    name: str | None = None


ClassifierLike = str | nn.Module | Classifier


def load_classifier(spec: str) -> Classifier:
    """A name with a slash, such as `google/vit-base-patch16-224` or `./mine`, is transformers'."""
    name = spec.strip()
    if "/" not in (head := name.partition("=")[0]) or ":" in head or head.startswith("timm/"):
        return load_timm(name.removeprefix("timm/"))
    try:
        return Classifier(*load_transformers(name), name=name)
    except ImportError as error:
        raise InputError(f"{name} needs `pip install transformers`: {error}") from error
    except Exception as error:  # the hub and transformers each raise their own kinds
        raise InputError(f"cannot load {name}: {' '.join(str(error).split())[:300]}") from error


def load_timm(spec: str) -> Classifier:
    """`NAME` with weights from the hub, or `NAME=FILE` with local ones."""
    name, _, file = spec.strip().partition("=")
    if ":" not in name:  # timm's own `hf-hub:` and `local-dir:` names pass through
        name = _full_name(name.lower())
    try:
        model = (
            _with_weights(name, Path(file)) if file else timm.create_model(name, pretrained=True)
        )
    except Exception as error:  # the hub, safetensors and torch each raise their own kinds
        reason = " ".join(str(error).split())[:300]
        hint = "" if file else f"; a local file can be given as {name}=FILE"
        raise InputError(f"cannot load the weights of {spec}: {reason}{hint}") from error
    return Classifier(model, name=spec.strip())


def _full_name(name: str) -> str:
    if not timm.is_model(name):
        raise InputError(
            f"unknown model {name!r}: give a timm name, or NAME=FILE for local weights"
        )
    # The papers use torchvision's V1 weights; timm's defaults give very different rates.
    return f"{name}.tv_in1k" if timm.list_pretrained(f"{name}.tv_in1k") else name


def _with_weights(name: str, file: Path) -> nn.Module:
    return timm_with_weights(name, file)


class FrozenClassifier:
    """A snapshot of a classifier as `freeze` makes it, with its preprocessing."""

    def __init__(
        self, source: ClassifierLike, device: torch.device, dtype: torch.dtype = torch.float32
    ) -> None:
        if isinstance(source, str):
            source = load_classifier(source)
        elif isinstance(source, nn.Module):
            source = Classifier(source)
        config = getattr(source.module, "pretrained_cfg", {})
        self.name = source.name or config.get("architecture") or type(source.module).__name__
        self.size: int = source.size or config.get("input_size", [224])[-1]
        self.mean = _channels(source.mean, config.get("mean", (0, 0, 0)))
        self.std = _channels(source.std, config.get("std", (1, 1, 1)))
        self.dtype = dtype

        self.source = model = frozen_copy(source.module).to(device)
        self.fingerprint = _fingerprint(model)
        example = torch.rand(2, 3, self.size, self.size, generator=torch.Generator()).to(device)
        self.classes = self._count_classes(model, example)
        self.network = Frozen(model, dtype)
        self._statistics = example.new_tensor([self.mean, self.std])[:, :, None, None]

    def _count_classes(self, model: nn.Module, example: Tensor) -> int:
        try:
            with torch.no_grad():
                logits = model(example)
        except RuntimeError as error:
            raise InputError(
                f"{self.name} fails on {self.size} px RGB images ({error}):"
                " state its size with Classifier(module, size=...)"
            ) from error
        if not isinstance(logits, Tensor) or logits.dim() != 2:
            raise InputError(f"{self.name} must return a tensor of (N, classes) logits")
        return logits.shape[1]

    def normalise(self, images: Tensor) -> Tensor:
        normalised = (images - self._statistics[0]) / self._statistics[1]
        return normalised.contiguous(memory_format=torch.channels_last)

    def denormalise(self, normalised: Tensor) -> Tensor:
        return normalised * self._statistics[1] + self._statistics[0]

    def logits(self, normalised: Tensor) -> Tensor:
        """For a batch that is already at the model's size and normalisation."""
        most = max(_CPU_PIECE * 224**2 // self.size**2, _CPU_PIECE)
        if not normalised.is_cpu or len(normalised) <= most:
            return self.network(normalised)
        return torch.cat([self.network(piece) for piece in normalised.split(most)])

    def __call__(self, images: Tensor) -> Tensor:
        """Logits for images in [0, 1]. Another size is resized whole, with no crop."""
        if images.shape[2:] != (self.size, self.size):
            images = F.interpolate(images, (self.size, self.size), mode="bilinear", antialias=True)
        return self.logits(self.normalise(images))


def _channels(given: Sequence[float] | None, default: Sequence[float]) -> list[float]:
    values = [float(value) for value in (default if given is None else given)]
    if len(values) != 3:
        raise InputError(f"mean and std need one value for each of 3 channels, not {values}")
    return values


def _fingerprint(model: nn.Module) -> str:
    """Tells the surrogate among the victims, under whatever name it comes."""
    digest = hashlib.sha256()
    for parameter in model.parameters():
        digest.update(parameter.cpu().contiguous().numpy().data)
    return digest.hexdigest()
