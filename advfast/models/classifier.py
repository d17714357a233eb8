"""Classifiers from timm, transformers, local weights or the user, with their preprocessing."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advfast.engine.frozen import Frozen, frozen_copy
from advfast.errors import InputError
from advfast.models.fingerprints import fingerprints
from advfast.models.hugging_face import load_transformers
from advfast.models.libraries import (
    fit_preprocessing,
    library_size,
    library_statistics,
    unwrap_parts,
    unwrapped,
)
from advfast.models.outputs import Network, Output, find_output
from advfast.models.preprocessing import UNNORMALISED, Preprocessing, split_options
from advfast.models.weights import timm_with_weights
from advfast.ops.seeds import seeded

# Activations of more images leave the cache, and are fresh pages at every call.
_CPU_PIECE = 8  # at 224 px and above
WITH_BACKGROUND = 1001  # ImageNet's classes after a class 0 that no image has


@dataclass(frozen=True)
class Classifier:
    """A module from images to logits, with what it expects.

    Unset fields come from the timm, torchvision or transformers model within it. Other modules are
    taken to want 224 px images in [0, 1], and to do their own normalisation.
    """

    module: nn.Module
    size: int | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    name: str | None = None


ClassifierLike = str | nn.Module | Classifier


def load_classifier(spec: str) -> Classifier:
    """A name with a slash, such as `google/vit-base-patch16-224` or `./mine`, is transformers'."""
    name, options = split_options(spec)
    if "/" not in (head := name.partition("=")[0]) or ":" in head or head.startswith("timm/"):
        return load_timm(spec.strip().removeprefix("timm/"))
    try:
        return replace(Classifier(*load_transformers(name), name=spec.strip()), **options)
    except ImportError as error:
        raise InputError(f"{name} needs `pip install transformers`: {error}") from error
    except Exception as error:  # the hub and transformers each raise their own kinds
        raise InputError(f"cannot load {name}: {' '.join(str(error).split())[:300]}") from error


def load_timm(spec: str) -> Classifier:
    """`NAME` with weights from the hub, or `NAME=FILE` with local ones; then any `@size=`."""
    named, options = split_options(spec)
    name, _, file = named.partition("=")
    if ":" not in name:  # timm's own `hf-hub:` and `local-dir:` names pass through
        name = _full_name(name.lower())
    try:
        if file:
            model = timm_with_weights(name, Path(file))
        else:
            model = timm.create_model(name, pretrained=True, **_sized(name, options.get("size")))
    except Exception as error:  # the hub, safetensors and torch each raise their own kinds
        reason = " ".join(str(error).split())[:300]
        hint = "" if file else f"; a local file can be given as {name}=FILE"
        raise InputError(f"cannot load the weights of {spec}: {reason}{hint}") from error
    return Classifier(model, name=spec.strip(), **options)


def _full_name(name: str) -> str:
    if not timm.is_model(name):
        raise InputError(
            f"unknown model {name!r}: give a timm name, or NAME=FILE for local weights"
        )
    # The papers use torchvision's V1 weights; timm's defaults give very different rates.
    return f"{name}.tv_in1k" if timm.list_pretrained(f"{name}.tv_in1k") else name


def _sized(name: str, size: int | None) -> dict[str, Any]:
    """Some architectures are built for one size."""
    config = timm.get_pretrained_cfg(name) if size and ":" not in name else None
    return {"img_size": size} if config and config.fixed_input_size else {}


def _as_classifier(source: ClassifierLike) -> Classifier:
    if isinstance(source, str | Path):
        return load_classifier(str(source))
    classifier = source if isinstance(source, Classifier) else Classifier(source)
    if not isinstance(classifier.module, nn.Module):
        kind = type(classifier.module).__name__
        raise InputError(f"a model is a name, an nn.Module or a Classifier of one, not a {kind}")
    return classifier


class FrozenClassifier:
    """A snapshot of a classifier as `freeze` makes it, with its preprocessing.

    An `encoder` gives its (N, features) outputs as they are.
    """

    scale = 1.0  # on the logits
    _first = 0  # the column of class 0

    @torch.inference_mode(False)
    def __init__(
        self,
        source: ClassifierLike,
        device: torch.device,
        dtype: torch.dtype = torch.float32,
        *,
        encoder: bool = False,
    ) -> None:
        # Weights that a library fetches come with their preprocessing. For others it is a guess.
        self.from_hub = isinstance(source, str) and "=" not in source
        source = _as_classifier(source)
        module = unwrapped(source.module)
        config = getattr(module, "pretrained_cfg", {})
        self.name = source.name or config.get("architecture") or type(module).__name__
        self.dtype = dtype
        self.source = model = frozen_copy(module).to(device)
        unwrap_parts(model)
        size = library_size(model) if source.size is None else source.size
        self.size: int = Preprocessing(size, *UNNORMALISED).replaced(None, None, None).size

        example = torch.rand(2, 3, self.size, self.size, generator=torch.Generator()).to(device)
        with torch.no_grad(), seeded(0, device), self._naming_failures():
            within = False
            if source.mean is None and source.std is None:
                found, within = fit_preprocessing(model, self.size, device)
            elif source.mean is None or source.std is None:
                found = Preprocessing(self.size, *library_statistics(model))
            else:
                found = Preprocessing(self.size, *UNNORMALISED)
            self.preprocessing = found = found.replaced(None, source.mean, source.std)
            result = model(example.clone())
            if not encoder:
                self.output = find_output(self.name, model, example, result)
                result = self.output.logits(lambda _: result, example)
            elif not isinstance(result, Tensor) or result.dim() != 2:
                raise InputError(f"{self.name} must return a tensor of (N, features) values")
        self.encoder, self.classes = encoder, result.shape[1]
        self.spread = float(result.float().nan_to_num(0, 0, 0).std(1, correction=0).mean())
        self.fingerprint, self.parameters_fingerprint = fingerprints(model, result)
        self.mean, self.std = map(list, UNNORMALISED if within else (found.mean, found.std))
        self._statistics = example.new_tensor([self.mean, self.std])[:, :, None, None]
        self.network = Frozen(model, dtype)

    @contextmanager
    def _naming_failures(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # the model's own code may raise anything
            raise InputError(
                f"{self.name} fails on {self.size} px RGB images ({error}): state its size with"
                " Classifier(module, size=...) or NAME@size=..."
            ) from error

    @property
    def gives_logits(self) -> bool:
        """Whether its logits are the module's own output."""
        return self.output == Output(width=self.classes) and self.scale == 1

    def with_classes(self, classes: int) -> Self:
        """The same model, with or without a background class if that gives it `classes`."""
        if {classes, self.classes} != {WITH_BACKGROUND, WITH_BACKGROUND - 1}:
            return self
        twin = copy.copy(self)
        twin._first, twin.classes = self._first + self.classes - classes, classes
        return twin

    def scaled(self, factor: float) -> Self:
        """The same predictions, from logits that are `factor` times as large."""
        twin = copy.copy(self)
        twin.scale = self.scale * factor
        return twin

    def normalise(self, images: Tensor) -> Tensor:
        normalised = (images - self._statistics[0]) / self._statistics[1]
        return normalised.contiguous(memory_format=torch.channels_last)

    def denormalise(self, normalised: Tensor) -> Tensor:
        return normalised * self._statistics[1] + self._statistics[0]

    def through(self, network: Network, normalised: Tensor) -> Tensor:
        """The logits of `network`, which is the model in any form."""
        if self.encoder:
            return network(normalised)
        logits = self.output.logits(network, normalised)
        if self._first:
            logits = F.pad(logits, (-self._first, 0), value=-torch.inf)
        return logits if self.scale == 1 else self.scale * logits.float()

    def logits(self, normalised: Tensor, network: Network | None = None) -> Tensor:
        """For a batch that is already at the model's size and normalisation."""
        network = self.network if network is None else network
        most = max(_CPU_PIECE * 224**2 // self.size**2, _CPU_PIECE)
        if not normalised.is_cpu or len(normalised) <= most:
            return self.through(network, normalised)
        return torch.cat([self.through(network, piece) for piece in normalised.split(most)])

    def _prepared(self, images: Tensor) -> Tensor:
        if images.shape[2:] != (self.size, self.size):
            images = F.interpolate(images, (self.size, self.size), mode="bilinear", antialias=True)
        return self.normalise(images)

    def __call__(self, images: Tensor) -> Tensor:
        """Logits for images in [0, 1]. Another size is resized whole, with no crop."""
        return self.logits(self._prepared(images))

    def plain(self, images: Tensor) -> Tensor:
        """The same from the module as it was written, with nothing accelerated."""
        return FrozenClassifier.logits(self, self._prepared(images).contiguous(), self.source)
