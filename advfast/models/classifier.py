"""A classifier as attacks and scores use it: frozen, with its preprocessing."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advfast.engine.frozen import Frozen, frozen_copy
from advfast.errors import InputError
from advfast.models.fingerprints import fingerprints
from advfast.models.libraries import (
    fit_preprocessing,
    library_size,
    library_statistics,
    unwrap_parts,
    unwrapped,
)
from advfast.models.loading import Classifier, ClassifierLike, as_classifier, names_program
from advfast.models.outputs import Network, Output, find_output
from advfast.models.preprocessing import (
    Preprocessing,
    stated_channels,
    unnormalised,
)
from advfast.ops.seeds import seeded
from advfast.shapes import Shape, Size, parse_size

# Activations of more images leave the cache, and are fresh pages at every call.
_CPU_PIECE = 8  # at 224 px and above
WITH_BACKGROUND = 1001  # ImageNet's classes after a class 0 that no image has


def _likely_shapes(stated: Classifier, model: nn.Module, like: Shape | None) -> list[Shape]:
    sizes = [library_size(model) if stated.size is None else parse_size(stated.size)]
    if like and stated.size is None:
        sizes.insert(0, like.size)
    first = next((weight.shape[1] for weight in model.parameters() if weight.dim() == 4), 1)
    channels = [like.channels if like else 3, 3, first, 1]
    if given := stated_channels(stated.channels, stated.mean, stated.std):
        channels = [given]
    return list(dict.fromkeys(Shape.of(size, count) for size in sizes for count in channels))


class FrozenClassifier:
    """A snapshot of a classifier as `freeze` makes it, with its preprocessing.

    An `encoder` gives its (N, features) outputs as they are. `like` is the shape of the images,
    which a model takes if it states none and was not fetched by name.
    """

    scale = 1.0  # on the logits
    _first = 0  # the column of class 0
    size: Size
    channels: int

    @torch.inference_mode(False)
    def __init__(
        self,
        source: ClassifierLike,
        device: torch.device,
        dtype: torch.dtype = torch.float32,
        *,
        encoder: bool = False,
        like: Shape | None = None,
    ) -> None:
        spec = str(source) if isinstance(source, str | Path) else ""
        self._program = (spec, device) if names_program(spec) else None
        # Weights that a library fetches come with their preprocessing. For others it is a guess.
        self.from_hub = isinstance(source, str) and "=" not in spec and not self._program
        source = as_classifier(source)
        module = unwrapped(source.module)
        config = getattr(module, "pretrained_cfg", {})
        self.name = source.name or config.get("architecture") or type(module).__name__
        self.dtype, self.encoder = dtype, encoder
        self.source = model = frozen_copy(module).to(device)
        unwrap_parts(model)
        failures = []
        for shape in _likely_shapes(source, model, None if self.from_hub else like):
            self.size, self.channels = shape.size, shape.channels
            try:
                self._examine(source, device)
                break
            except InputError as error:
                failures.append(error)
        else:
            raise failures[0]
        self.network = Frozen(model, dtype)

    def _examine(self, stated: Classifier, device: torch.device) -> None:
        """Find its preprocessing and its outputs, by running it."""
        model, nothing = self.source, unnormalised(self.channels)
        example = torch.rand(2, *self.shape, generator=torch.Generator()).to(device)
        with torch.no_grad(), seeded(0, device), self._naming_failures():
            within = False
            if stated.mean is None and stated.std is None:
                found, within = fit_preprocessing(model, self.shape, device)
            elif stated.mean is None or stated.std is None:
                found = Preprocessing(self.size, *library_statistics(model, self.channels))
            else:
                found = Preprocessing(self.size, *nothing)
            self.preprocessing = found = found.replaced(stated.mean, stated.std)
            result = model(example.clone())
            if not self.encoder:
                self.output = find_output(self.name, model, example, result)
                result = self.output.logits(lambda _: result, example)
            elif not isinstance(result, Tensor) or result.dim() != 2:
                raise InputError(f"{self.name} must return a tensor of (N, features) values")
        self.classes = result.shape[1]
        self.spread = float(result.float().nan_to_num(0, 0, 0).std(1, correction=0).mean())
        self.fingerprint, self.parameters_fingerprint = fingerprints(model, result)
        self.mean, self.std = map(list, nothing if within else (found.mean, found.std))
        self._statistics = example.new_tensor([self.mean, self.std])[:, :, None, None]

    @contextmanager
    def _naming_failures(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # the model's own code may raise anything
            raise InputError(
                f"{self.name} fails on {self.shape} images ({error}): state its size with"
                " Classifier(module, size=..., channels=...) or NAME@size=...@channels=..."
            ) from error

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """A model that is code is pickled by its name, since pickle cannot hold such modules."""
        return vars(self) | ({"source": None, "network": None} if self._program else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._program:
            again = FrozenClassifier(*self._program, self.dtype, like=self.shape)
            if again.fingerprint != self.fingerprint:
                raise InputError(f"{self.name} has other weights than when it was pickled")
            self.source, self.network = again.source, again.network

    @property
    def shape(self) -> Shape:
        return Shape.of(self.size, self.channels)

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

    def in_dtype(self, dtype: torch.dtype) -> Self:
        """The same model, computing in another type."""
        twin = copy.copy(self)
        twin.dtype, twin.network = dtype, Frozen(self.source, dtype)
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
        most = max(_CPU_PIECE * 224**2 // normalised.shape[2:].numel(), _CPU_PIECE)
        if not normalised.is_cpu or len(normalised) <= most:
            return self.through(network, normalised)
        return torch.cat([self.through(network, piece) for piece in normalised.split(most)])

    def _prepared(self, images: Tensor) -> Tensor:
        channels, *sides = self.shape
        if images.shape[1] not in (1, channels):  # grey fills every channel
            raise InputError(f"{self.name} takes {channels} channel(s), not {images.shape[1]}")
        if list(images.shape[2:]) != sides:
            images = F.interpolate(images, sides, mode="bilinear", antialias=True)
        return self.normalise(images)

    def __call__(self, images: Tensor) -> Tensor:
        """Logits for images in [0, 1]. Another size is resized whole, with no crop."""
        return self.logits(self._prepared(images))

    def at_once(self, images: Tensor) -> Tensor:
        """The same from one call of the network, however large the batch."""
        return self.through(self.network, self._prepared(images))

    def plain(self, images: Tensor) -> Tensor:
        """The same from the module as it was written, with nothing accelerated."""
        return FrozenClassifier.logits(self, self._prepared(images).contiguous(), self.source)
