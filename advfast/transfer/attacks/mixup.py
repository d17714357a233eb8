"""Clean feature mixup (CFM, Byun et al. 2023)."""

import torch
from torch import Tensor

from advfast.engine.mixing import Blend, Mixer, mixing
from advfast.errors import InputError
from advfast.models.classifier import FrozenClassifier
from advfast.ops.uploads import upload

_CHANCE, _MOST_SHARE = 0.1, 0.75
_NARROWER = 4  # times than the input, for a convolution's map to be mixed


class Mixup:
    """`model` for one batch. At each call, a few layers take in features of the `clean` images."""

    def __init__(self, model: FrozenClassifier, clean: Tensor, draws: torch.Generator) -> None:
        self.name, self._model, self._draws = model.name, model, draws
        self._sequences: set[int] = set()
        mixer = self._record(clean)
        if mixer.suspects and len(clean) > 1:
            self._sequences = self._record(clean[:1]).suspects
            mixer = self._record(clean) if self._sequences else mixer
        self._sites = mixer.sites
        records = [mixer, *(map(self._record, stand_ins(clean)) if len(clean) == 1 else ())]
        for record in records:
            self._check(record)
        # Mixing the last layer alone would only scale the gradient.
        if not (hidden := mixer.sites[:-1]):
            raise InputError(
                f"cfm finds no hidden convolution or linear layer to mix in {self.name}, as in"
                " TorchScript or a model with no gradient: give another surrogate, or use logit"
            )
        widest = max(model.shape.width // _NARROWER, min(site.width for site in hidden))
        self._layers: dict[int, tuple[Tensor, int]] = {}
        for number, site in enumerate(mixer.sites):
            if site.width <= widest:
                first, *others = (record.recorded[number] for record in records)
                features = torch.cat([first, *others]) if others else first
                self._layers[number] = features, site.channels

    def __call__(self, images: Tensor) -> Tensor:
        count, draws, blends = len(images), self._draws, {}
        for number, (features, channels) in self._layers.items():
            if torch.rand((), generator=draws) < _CHANCE:
                partners = upload(torch.randperm(len(features), generator=draws), images.device)
                shares = _MOST_SHARE * torch.rand(count, channels, generator=draws)
                other = features.index_select(0, partners[:count])
                blends[number] = Blend(other, upload(shares, images.device))
        with mixing(mixer := Mixer(count, blends, self._sequences)):
            logits = self._model.at_once(images)
        self._check(mixer)
        return logits

    @torch.enable_grad()
    def _record(self, images: Tensor) -> Mixer:
        with mixing(mixer := Mixer(len(images), sequences=self._sequences)):
            self._model.at_once(images.detach().requires_grad_())
        return mixer

    def _check(self, mixer: Mixer) -> None:
        if mixer.sites != self._sites:
            raise InputError(
                f"{self.name} runs other layers from call to call, so cfm cannot tell which"
                " features to mix: give another surrogate, or use logit"
            )


def stand_ins(image: Tensor) -> list[Tensor]:
    """For the rest of a batch, where an image is alone: its own features hardly compete with it."""
    height, width = image.shape[2:]
    return [
        image.flip(1, 2),
        1 - image.flip(3),
        image.roll((1, height // 2, width // 2), (1, 2, 3)).flip(2, 3),
    ]
