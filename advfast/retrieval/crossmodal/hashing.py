"""DCMH and CMHH, the hashing models that the attacks aim at."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import asdict
from itertools import starmap
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from advfast.data.loader import shuffled
from advfast.data.pairs import Pairs, load_pairs
from advfast.data.training import TrainingImages, pick_decoder
from advfast.engine.workarounds import RightPools
from advfast.errors import InputError
from advfast.models.classifier import FrozenClassifier
from advfast.models.loading import load_timm
from advfast.ops.precision import autocast
from advfast.ops.seeds import seeded
from advfast.ops.uploads import upload
from advfast.retrieval.crossmodal import losses
from advfast.retrieval.crossmodal.encoders import Encoders
from advfast.retrieval.crossmodal.fingerprint import images_fingerprint
from advfast.retrieval.crossmodal.inputs import batch_size_for, chunks
from advfast.settings.retrieval import TrainHashingSettings
from advfast.settings.training import Length
from advfast.training import ranks
from advfast.training.hardware import pick_device, pick_dtype
from advfast.training.identity import probe, probe_images
from advfast.training.job import Schedule, training_job
from advfast.training.loop import WholeBatch, cosine_decay
from advfast.training.method import Method, Progress
from advfast.training.progress import progress_bar
from advfast.training.run import open_run, settings_so_far

KIND = "hashing"
LOSSES: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "dcmh": losses.dcmh,
    "cmhh": losses.cmhh,
}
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
            self.split = {key: self.data[key] for key in ("split", "seed")}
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
                network["image"], network["text"], name=name, outputs="codes", text_input="vectors",
                **settings["preprocessing"],
            )  # fmt: skip

    def pairs(self, data: str | Path | Pairs) -> Pairs:
        """`data` with the split and the vocabulary that the model was trained on."""
        if not isinstance(data, Pairs):
            data = load_pairs(data, vocabulary=self.vocabulary, **self.split)
        if data.fingerprint() != self.data["fingerprint"] or data.vocabulary != self.vocabulary:
            raise InputError(
                f"{self.folder} was trained on other texts, labels or splits than this data has"
            )
        return data


class _Training(Method, WholeBatch):
    def __init__(
        self, network: nn.ModuleDict, method: str, fine_tune: bool, dtype: torch.dtype
    ) -> None:
        backbone, self.head = network["image"].children()
        self.text, self.criterion, self.dtype = network["text"], LOSSES[method], dtype
        # Batch norm keeps its pretrained statistics, which small batches would only blur.
        self.backbone = backbone.eval() if fine_tune else nn.Identity()
        groups: list[dict[str, Any]] = [
            {"params": [*self.head.parameters(), *self.text.parameters()]},
            {"params": self.backbone.parameters(), "lr": _BACKBONE_RATE},
        ]
        self.optimizers: Sequence[Optimizer] = [AdamW(groups, _RATE, fused=True)]

    rate = staticmethod(cosine_decay)

    def _features(self, images: Tensor) -> Tensor:
        with RightPools():
            return self.backbone(images)

    def loss(self, batch: Sequence[Tensor], progress: Progress) -> Tensor:
        images, texts, labels = batch
        with autocast(images.device, self.dtype):
            features = self.in_pieces(self._features, images)
        image, text, labels = map(
            ranks.all_gather, (self.head(features.float()), self.text(texts), labels)
        )
        similar = losses.share_a_label(labels, labels)
        return self.criterion(image, text, similar)


@torch.no_grad()
def _features(
    extract: FrozenClassifier,
    images: TrainingImages,
    pairs: Pairs,
    device: torch.device,
    progress: bool,
) -> tuple[np.ndarray, Tensor]:
    """The training rows, with stand-ins for unreadable images, and their features.

    Each rank computes a part.
    """
    count = len(pairs.train)
    if count < ranks.count():
        raise InputError(f"{count} training rows are too few for {ranks.count()} ranks")
    own, used, parts = np.arange(count)[ranks.part(count)], [], []
    with ranks.together(), progress_bar("encoding images", progress) as update:
        for rows, pixels in images.batches(chunks(own, batch_size_for(pairs, "image", device))):
            used += rows
            parts.append(extract(pixels / 255).float())
            update(len(used) / len(own), f"{count} rows")
    return pairs.train[np.concatenate(ranks.gather(used))], ranks.all_gather(torch.cat(parts))


@torch.inference_mode(False)
def train_hashing(method: str, pairs: Pairs, settings: TrainHashingSettings) -> HashingModel:
    """The backbone is frozen, and its features are computed once, unless `fine_tune`.

    Pairs that hold image features need none.
    """
    if not pairs.classes:
        raise InputError(f"{method} learns from labels, and these pairs have none")
    out, seed, fine_tune = settings.out, settings.seed, settings.fine_tune
    where = pick_device(settings.device)
    length, dtype = settings.length(Length(100)), pick_dtype(where, settings.precision)
    schedule = Schedule(length, settings.batch_size, settings, settings.progress)
    decoder = pick_decoder(where, settings.decoder)
    record: dict[str, Any] = {
        "method": method,
        "bits": settings.bits,
        "backbone": None,
        "preprocessing": {},
        "fine_tune": fine_tune,
        "length": asdict(length),
        "batch_size": settings.batch_size,
        "seed": seed,
        "data": {
            "split": settings.split,
            "seed": settings.split_seed,
            "fingerprint": pairs.fingerprint(),
        },
        "images_fingerprint": images_fingerprint(pairs),
        "vocabulary": pairs.vocabulary,
    }

    with seeded(seed, where):
        module: Any = nn.Identity()
        images = None
        if pairs.read_image:
            source = load_timm(settings.backbone)
            module = source.module
            module.reset_classifier(0)
            extract = FrozenClassifier(source, where, dtype, encoder=True)
            size = extract.size
            record["backbone"] = module.pretrained_cfg["architecture"]
            record["preprocessing"] = {"size": size, "mean": extract.mean, "std": extract.std}
            record["dtype"] = str(dtype).removeprefix("torch.")
            with torch.no_grad():
                outputs = extract(probe_images(size, where)).to(dtype)
            # A run that hashed only the parameters resumes too: the probe covers the buffers.
            stored = settings_so_far(out).get("pretrained", {}).get("fingerprint")
            known = stored if stored == extract.parameters_fingerprint else extract.fingerprint
            record["pretrained"] = {"fingerprint": known} | probe(outputs)
            images = TrainingImages(
                pairs.read_image, pairs.train, size, where, decoder=decoder, cache=fine_tune
            )
            used, features = _features(extract, images, pairs, where, settings.progress)
        elif fine_tune:
            raise InputError(
                "these pairs hold image features, so there is no backbone to fine-tune"
            )
        else:
            assert pairs.image_features is not None
            used = pairs.train
            features = torch.from_numpy(pairs.image_features[used]).to(where)
        texts = torch.from_numpy(pairs.texts[used]).to(where).float()
        labels = torch.from_numpy(pairs.labels[used]).to(where)
        record["inputs"] = [features.shape[1], texts.shape[1]]

        network = _network(module, record).to(where, memory_format=torch.channels_last)  # type: ignore[call-overload]
        training = _Training(network, method, fine_tune, dtype)
        heads = [part for part in network.modules() if isinstance(part, _Head)]
        for head, examples in zip(heads, (features, texts), strict=True):
            head.standardise(examples)
        with training_job(out, KIND, record, schedule) as job:
            order = job.remaining(shuffled(len(texts), settings.batch_size, seed))

            def batch(used: list[int], pixels: Tensor | None = None) -> tuple[Tensor, ...]:
                rows = upload(torch.tensor(used), where)
                x = features[rows] if pixels is None else extract.normalise(pixels / 255)
                return x, texts[rows], labels[rows]

            job.train(
                training,
                starmap(batch, images.batches(order))
                if images and fine_tune
                else map(batch, order),
                samples=len(texts),
                result=network,
                changing=[*heads, training.backbone],
                skipped=images.skipped.copy if images else dict,
            )
    return HashingModel(out)
