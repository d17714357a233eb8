"""DCMH and CMHH, the hashing models that the attacks aim at."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from itertools import tee
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from advfast.data.loader import check_batch_size, shuffled
from advfast.data.pairs import Pairs, load_pairs
from advfast.errors import InputError
from advfast.models.classifier import Classifier, FrozenClassifier, load_timm
from advfast.ops.precision import autocast
from advfast.retrieval.crossmodal import losses
from advfast.retrieval.crossmodal.inputs import load, vectors
from advfast.retrieval.crossmodal.target import Encoders, encode
from advfast.training.hardware import pick_device, pick_dtype
from advfast.training.loop import Length, cosine_decay, fit, seeded
from advfast.training.run import check_unused, new_run, open_run

KIND = "hashing"
LOSSES: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "dcmh": losses.dcmh,
    "cmhh": losses.cmhh,
}
MAX_BITS = 4096
_HIDDEN, _RATE, _BACKBONE_RATE = 1024, 1e-3, 2e-5


class _Head(nn.Module):
    """Vectors to real-valued codes, through one hidden layer."""

    def __init__(self, inputs: int, bits: int) -> None:
        super().__init__()
        self.centre, self.scale = nn.Buffer(torch.zeros(inputs)), nn.Buffer(torch.ones(()))
        self.layers = nn.Sequential(
            nn.Dropout(0.3),
            nn.Linear(inputs, _HIDDEN),
            nn.ReLU(),
            nn.Dropout(0.5),
            nn.Linear(_HIDDEN, bits),
        )

    def standardise(self, examples: Tensor) -> None:
        # One scale for all columns: a scale each would blow up rare words.
        self.centre.copy_(examples.mean(0))
        self.scale.copy_((examples - self.centre).square().mean().sqrt().clamp(min=1e-12))

    def forward(self, x: Tensor) -> Tensor:
        return self.layers((x - self.centre) / self.scale)


def _network(backbone: nn.Module, settings: dict[str, Any]) -> nn.ModuleDict:
    image, text = (_Head(width, settings["bits"]) for width in settings["inputs"])
    parts = OrderedDict(backbone=backbone, head=image)
    return nn.ModuleDict({"image": nn.Sequential(parts), "text": text})


class HashingModel:
    """The trained model in `folder`, which holds its backbone and its vocabulary too."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        with open_run(self.folder, KIND) as (settings, weights), torch.random.fork_rng([]):
            self.data: dict[str, Any] = settings["data"]
            self.vocabulary: list[str] | None = settings["vocabulary"]
            backbone: Any = nn.Identity()
            if settings["backbone"]:
                backbone = timm.create_model(settings["backbone"])
                backbone.reset_classifier(0)
            network = _network(backbone, settings).eval()
            network.load_state_dict(weights)
            name = f"{settings['method']}, {settings['bits']} bits"
            name += f", {settings['backbone']}" if settings["backbone"] else ""
            self.encoders = Encoders(
                network["image"], network["text"], name=name, **settings["preprocessing"]
            )

    def pairs(self, data: str | Path | Pairs) -> Pairs:
        """`data` with the split and the vocabulary that the model was trained on."""
        if not isinstance(data, Pairs):
            split, seed = self.data["split"], self.data["seed"]
            data = load_pairs(data, split=split, seed=seed, vocabulary=self.vocabulary)
        if data.fingerprint() != self.data["fingerprint"] or data.vocabulary != self.vocabulary:
            raise InputError(
                f"{self.folder} was trained on other texts, labels or splits than this data has"
            )
        return data


class _Training:
    def __init__(
        self, network: nn.ModuleDict, method: str, fine_tune: bool, dtype: torch.dtype
    ) -> None:
        backbone, self.head = network["image"].children()
        self.text, self.loss, self.dtype = network["text"], LOSSES[method], dtype
        # Batch norm keeps its pretrained statistics, which small batches would only blur.
        self.backbone = backbone.eval() if fine_tune else nn.Identity()
        groups: list[dict[str, Any]] = [
            {"params": [*self.head.parameters(), *self.text.parameters()]},
            {"params": self.backbone.parameters(), "lr": _BACKBONE_RATE},
        ]
        self.optimizers: Sequence[Optimizer] = [AdamW(groups, _RATE, fused=True)]

    rate = staticmethod(cosine_decay)

    def losses(
        self, batch: Sequence[Tensor], done: float
    ) -> Iterator[tuple[str, Tensor, Optimizer]]:
        images, texts, labels = batch
        with autocast(images.device, self.dtype):
            features = self.backbone(images)
        similar = losses.share_a_label(labels, labels)
        loss = self.loss(self.head(features.float()), self.text(texts), similar)
        yield "loss", loss, self.optimizers[0]


def train(
    method: str,
    *,
    data: str | Path | Pairs,
    out: str | Path,
    bits: int = 32,
    backbone: str = "resnet50",
    fine_tune: bool = False,
    split: str | None = None,
    split_seed: int = 0,
    epochs: float | None = None,
    steps: int | None = None,
    minutes: float | None = None,
    batch_size: int = 64,
    seed: int = 0,
    device: str | torch.device | None = None,
    precision: str = "auto",
    progress: bool = True,
) -> HashingModel:
    """Train "dcmh" or "cmhh" on the training rows of `data`, by default for 100 epochs.

    The backbone is a timm name. It is frozen, and its features are computed once, unless
    `fine_tune`. Pairs that hold image features need none.
    """
    method, out, where = method.lower(), Path(out), pick_device(device)
    if method not in LOSSES:
        raise InputError(f"method must be one of {', '.join(LOSSES)}, not {method!r}")
    if not 1 <= bits <= MAX_BITS:
        raise InputError(f"bits must lie in 1 to {MAX_BITS}, not {bits}")
    length, dtype = Length.of(epochs, steps, minutes, Length(100)), pick_dtype(where, precision)
    check_batch_size(batch_size)
    check_unused(out)
    if isinstance(data, Pairs) and split is not None:
        raise InputError("these pairs are split already")
    pairs = data if isinstance(data, Pairs) else load_pairs(data, split=split, seed=split_seed)
    settings: dict[str, Any] = {
        "method": method,
        "bits": bits,
        "backbone": None,
        "preprocessing": {},
        "fine_tune": fine_tune,
        "length": asdict(length),
        "batch_size": batch_size,
        "seed": seed,
        "data": {"split": split, "seed": split_seed, "fingerprint": pairs.fingerprint()},
        "vocabulary": pairs.vocabulary,
    }

    with seeded(seed, where):
        module: Any = nn.Identity()
        extract, size = module, 0
        if vectors(pairs, "image") is None:
            module = load_timm(backbone).module
            module.reset_classifier(0)
            extract = FrozenClassifier(Classifier(module), where, dtype)
            size = extract.size
            settings["backbone"] = module.pretrained_cfg["architecture"]
            settings["preprocessing"] = {"size": size, "mean": extract.mean, "std": extract.std}
        elif fine_tune:
            raise InputError(
                "these pairs hold image features, so there is no backbone to fine-tune"
            )
        features = encode(extract, pairs, "image", pairs.train, size, where, progress)
        texts = torch.from_numpy(pairs.texts[pairs.train]).to(where).float()
        labels = torch.from_numpy(pairs.labels[pairs.train]).to(where)
        settings["inputs"] = [features.shape[1], texts.shape[1]]

        network = _network(module, settings).to(where, memory_format=torch.channels_last)  # type: ignore[call-overload]
        training = _Training(network, method, fine_tune, dtype)
        heads = [part for part in network.modules() if isinstance(part, _Head)]
        for head, examples in zip(heads, (features, texts), strict=True):
            head.standardise(examples)
        order, ahead = tee(shuffled(len(texts), batch_size, seed))
        images: Iterator[Tensor] = (features[rows] for rows in ahead)
        if fine_tune:
            pixels = load(pairs, "image", (pairs.train[rows] for rows in ahead), size, where)
            images = map(extract.normalise, pixels)
        with new_run(out, KIND, settings) as run:
            fit(
                training,
                ((x, texts[rows], labels[rows]) for x, rows in zip(images, order, strict=True)),
                length,
                batch_size=batch_size,
                samples=len(texts),
                log=run.log,
                show_progress=progress,
            )
            run.finish(network.state_dict())
    return HashingModel(out)
