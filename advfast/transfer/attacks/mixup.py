"""Clean feature mixup (CFM, Byun et al. 2023)."""

import torch
from torch import Tensor

from advfast.engine.mixing import Blend, Mixer, Site, mixing
from advfast.errors import InputError
from advfast.models.classifier import FrozenClassifier
from advfast.ops.uploads import upload

_CHANCE, _MOST_SHARE = 0.1, 0.75
_NARROWER = 4  # times than the input, for a convolution's map to be mixed


class Mixup:
    """`model` for one batch. At each call, a few layers take in features of the `clean` images."""

    @torch.enable_grad()
    def __init__(self, model: FrozenClassifier, clean: Tensor, draws: torch.Generator) -> None:
        self.name, self._model, self._draws = model.name, model, draws
        self._sites: list[Site] | None = None
        records = []
        for images in [clean] if len(clean) > 1 else [clean, *stand_ins(clean)]:
            self._run(images.detach().requires_grad_(), mixer := Mixer(len(images)))
            records.append(mixer.recorded)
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
                first, *others = (record[number] for record in records)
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
        return self._run(images, Mixer(count, blends))

    def _run(self, images: Tensor, mixer: Mixer) -> Tensor:
        with mixing(mixer):
            logits = self._model.at_once(images)
        if self._sites not in (None, mixer.sites):
            raise InputError(
                f"{self.name} runs other layers from call to call, so cfm cannot tell which"
                " features to mix: give another surrogate, or use logit"
            )
        self._sites = mixer.sites
        return logits


def stand_ins(image: Tensor) -> list[Tensor]:
    """For the rest of a batch, where an image is alone: its own features hardly compete with it."""
    height, width = image.shape[2:]
    return [
        image.flip(1, 2),
        1 - image.flip(3),
        image.roll((1, height // 2, width // 2), (1, 2, 3)).flip(2, 3),
    ]
