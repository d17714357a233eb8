"""ReGeNet's training."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from itertools import starmap
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Adam, AdamW, Optimizer

from advfast.data.loader import shuffled
from advfast.data.pairs import Pairs
from advfast.data.training import TrainingImages
from advfast.errors import InputError
from advfast.ops import sample_views, sic_views
from advfast.ops.seeds import seeded
from advfast.retrieval.crossmodal import networks
from advfast.retrieval.crossmodal.budgets import Budget, Replacements, regressed
from advfast.retrieval.crossmodal.fingerprint import images_fingerprint
from advfast.retrieval.crossmodal.generators import (
    KIND,
    Generators,
    autocast_images,
    channels_last,
    multi_hot,
    query_shape,
)
from advfast.retrieval.crossmodal.inputs import MODALITIES, OTHER, Batch, vectors
from advfast.retrieval.crossmodal.losses import likelihood, share_a_label
from advfast.retrieval.crossmodal.target import Target
from advfast.settings.retrieval import ReGeNetRecipe
from advfast.training import ranks
from advfast.training.identity import probe
from advfast.training.job import Schedule, training_job
from advfast.training.loop import WholeBatch, cosine_decay, faded
from advfast.training.method import Method, Progress, Updates

ALPHA = 0.1
PULL = 0.1  # the weight of the terms that draw a query to its decoy
SOFTNESS = 8.0  # keeps a gradient on the queries that the model is surest of
MAX_CLASSES = 1000  # each has a pattern of a query's size
_RATE, _DISCRIMINATOR_RATE, _FADE, _CROP = 2e-4, 2e-4, 0.2, 0.4
_PATTERN = {"lr": 0.1, "betas": (0.0, 0.99), "weight_decay": 0.08}
_KEPT_WORDS, _ADDED_WORDS = 0.5, 0.3


class ReGeNetMethod(Method, WholeBatch):
    """Eq. 5 to 8 of the paper, in the reading that docs/departures.md gives."""

    compiles = ("_generator_loss",)

    def __init__(
        self,
        target: Target,
        budgets: dict[str, Budget],
        recipe: ReGeNetRecipe,
        aim: int | None = None,
    ) -> None:
        self.target, self.budgets, self.recipe, self.aim = target, budgets, recipe, aim
        text = budgets.get("text")
        target.prepare(text.wording if isinstance(text, Replacements) else None)
        self.shapes = {m: query_shape(target, m, budget) for m, budget in budgets.items()}
        self.spans = {
            m: 1.0 if isinstance(budget, Replacements) else _span(target.pairs, m)
            for m, budget in budgets.items()
        }
        pairs = target.pairs
        self.bag_of_words = pairs.bag_of_words and target.text_input == "vectors"
        self.word_shares = torch.from_numpy(pairs.texts[pairs.train].mean(0)).to(target.device)
        classes, codes = len(pairs.classes), target.train_codes
        self.model = Generators(recipe, self.shapes, classes, aim)
        self.critics = nn.ModuleDict(
            {m: networks.discriminator(shape, classes + 1) for m, shape in self.shapes.items()}
        )
        fused: Any = sum(generator.features for generator in self.model.generators.values())
        use_gcn = recipe.gcn and self.model.label_network is not None
        self.gcn = networks.Gcn(fused, codes["text"].shape[1]) if use_gcn else None

        self.trained = trained = nn.ModuleList([self.model, self.gcn or nn.Identity()])
        for module in (trained, self.critics):
            channels_last(module.to(target.device))
        self.model.decoys.choose(codes["image"] + codes["text"], target.train_labels)
        named = dict(trained.named_parameters())
        patterns = [named.pop(name) for name in list(named) if name.endswith("patterns")]
        groups: list[dict[str, Any]] = [
            {"params": list(named.values())},
            {"params": patterns, **_PATTERN},
        ]
        self.optimizers: Sequence[Optimizer] = [
            # A pixel's gradient can be far below Adam's usual epsilon.
            AdamW(groups, _RATE, eps=1e-12, weight_decay=0, fused=True),
            Adam(self.critics.parameters(), _DISCRIMINATOR_RATE, (0.5, 0.999), fused=True),
        ]

    rate = staticmethod(cosine_decay)

    def losses(self, batch: tuple[dict[str, Batch], Tensor], progress: Progress) -> Updates:
        queries, labels = batch
        queries = {m: _augmented(x, progress) if x.ndim == 4 else x for m, x in queries.items()}
        if "text" in queries and self.bag_of_words:
            queries["text"] = _reworded(queries["text"], self.word_shares)
        networks.sharpen(self.model, progress)
        decoy, guide, slots = self.model.guidance(multi_hot(labels))
        clean, fakes, features, worded = {}, {}, [], None
        for m, x in queries.items():
            budget = self.budgets[m]
            clean[m] = budget.seen(x).to(labels.device)
            with autocast_images(clean[m], self.target.dtype):
                scores, feature = self.model.generators[m](clean[m], guide, slots)
            fakes[m] = budget.from_scores(x, scores)
            features.append(feature)
            if isinstance(budget, Replacements):
                fakes[m], worded = self._worded(budget, fakes[m], scores)

        terms = [
            self._judged(m, clean[m], multi_hot(labels), 0)
            + self._judged(m, fake.detach(), decoy, 1)
            for m, fake in fakes.items()
        ]
        yield "discriminator loss", torch.stack(terms).sum() / 2, self.optimizers[1]

        loss = self._generator_loss(clean, fakes, features, labels, decoy, guide, worded)
        yield "generator loss", loss, self.optimizers[0]

    def _worded(self, budget: Replacements, texts: Batch, scores: Tensor) -> tuple[Tensor, Tensor]:
        """The texts' bags of words and codes. A score's gradient is that of adding its word."""
        with torch.no_grad():
            codes = self.target.relaxed("text", texts, SOFTNESS)
        added = regressed(scores) - scores.detach()
        bags = budget.seen(texts).to(scores.device)
        return bags, codes + added @ self.target.word_codes(budget.wording)

    def _generator_loss(
        self,
        clean: dict[str, Tensor],
        fakes: dict[str, Tensor],
        features: list[Tensor],
        labels: Tensor,
        decoy: Tensor,
        guide: Tensor,
        worded: Tensor | None,
    ) -> Tensor:
        """`worded` are the texts' codes, where their encoder gives no gradient."""
        graph = None
        if self.gcn:  # it links the samples of all ranks
            nodes = self.gcn(ranks.all_gather(torch.cat(features, 1)), ranks.all_gather(guide))
            graph = nodes, ranks.all_gather(labels)
        terms = []
        for m, fake in fakes.items():
            if m == "text" and worded is not None:
                codes = worded
            else:
                codes = self.in_pieces(partial(self.target.relaxed, m, softness=SOFTNESS), fake)
            reconstruction = F.mse_loss(fake, clean[m]) / self.spans[m] ** 2
            if self.target.outputs == "codes":
                reconstruction = reconstruction + ALPHA * F.mse_loss(codes, codes.detach().sign())
            terms.append(
                self._relevance(m, self.target.sharpness * codes, labels, decoy, graph)
                + self.recipe.gamma * reconstruction
                + self.recipe.phi * self._judged(m, fake, decoy, 0)
            )
        return torch.stack(terms).sum()

    def _judged(self, modality: str, x: Tensor, labels: Tensor, fake: int) -> Tensor:
        with autocast_images(x, self.target.dtype):
            verdict = self.critics[modality](x)
        return F.mse_loss(verdict.float(), F.pad(labels.float(), (0, 1), value=fake))

    def _relevance(
        self,
        modality: str,
        codes: Tensor,
        labels: Tensor,
        decoy: Tensor,
        graph: tuple[Tensor, Tensor] | None,
    ) -> Tensor:
        """`graph` is the GCN's codes for the batch, and their labels."""
        others, known = self.target.train_codes[OTHER[modality]], self.target.train_labels
        if self.aim is not None:
            return likelihood(codes, others, share_a_label(decoy, known)).mean()
        loss = likelihood(codes, others, ~share_a_label(labels, known))
        if self.model.label_network is not None:
            loss = loss + PULL * likelihood(codes, others, share_a_label(decoy, known))
        if graph is not None:
            loss = loss + PULL * likelihood(codes, graph[0], share_a_label(decoy, graph[1]))
        return loss.mean()


def _augmented(images: Tensor, progress: Progress) -> Tensor:
    """Random crops, flips and colours. A pattern would otherwise memorise its class's images."""
    params = sample_views(len(images), crop=_CROP, device=images.device)
    return faded(sic_views(images, params).chunk(3)[1], _FADE, progress)


def _reworded(texts: Tensor, shares: Tensor) -> Tensor:
    """Words dropped and added at random. The model knows its training texts by heart, so on those
    a generator learns little about the doubtful ones that it will meet.
    """
    draws = torch.rand_like(texts)
    return torch.where(texts > 0, draws < _KEPT_WORDS, draws < _ADDED_WORDS * shares).to(texts)


def _span(pairs: Pairs, modality: str) -> float:
    """The range of the inputs. In their own units, large features would forbid any change."""
    array = vectors(pairs, modality)
    return 1.0 if array is None else float(np.ptp(array[pairs.train])) or 1.0


@torch.inference_mode(False)
def train_regenet(
    target: Target,
    budgets: dict[str, Budget],
    recipe: ReGeNetRecipe,
    schedule: Schedule,
    out: Path,
    seed: int,
    decoder: str = "auto",
    aim: int | None = None,
) -> None:
    """Train on the training rows, for the modalities that have a budget.

    Where `out` holds this training already, it is resumed, or else left as it is.
    """
    pairs, rows = target.pairs, target.pairs.train
    if len(pairs.classes) > MAX_CLASSES:
        raise InputError(f"ReGeNet takes at most {MAX_CLASSES} classes, not {len(pairs.classes)}")
    record = {
        "model": target.name,
        "settings": asdict(recipe),
        "budgets": {m: asdict(budget) for m, budget in budgets.items()},
        "shapes": {m: query_shape(target, m, budget) for m, budget in budgets.items()},
        "classes": pairs.classes,
        "vocabulary": pairs.vocabulary,
        "split": pairs.split,
        "length": asdict(schedule.length),
        "seed": seed,
        "dtype": str(target.dtype).removeprefix("torch."),
        "data": {
            "fingerprint": pairs.fingerprint(),
            "images_fingerprint": images_fingerprint(pairs),
        },
        "encoders": {m: probe(target.exact[m](*target.load(m, [rows[:8]]))) for m in MODALITIES},
    }
    if aim is not None:
        record["target"] = pairs.classes[aim]
    images = None
    if pairs.read_image and "image" in budgets:
        images = TrainingImages(pairs.read_image, rows, target.size, target.device, decoder=decoder)

    def batch(used: list[int], pixels: Tensor | None = None) -> tuple[dict[str, Tensor], Tensor]:
        queries = {
            m: pixels / 255
            if m == "image" and pixels is not None
            else next(target.load(m, [rows[used]]))
            for m in budgets
        }
        return queries, target.labels(rows[used])

    with training_job(out, KIND, record, schedule, ["model", "split"], may_be_finished=True) as job:
        if job.finished:
            return
        order = job.remaining(shuffled(len(rows), recipe.batch_size, seed))
        with seeded(seed, target.device):
            training = ReGeNetMethod(target, budgets, recipe, aim)
            job.train(
                training,
                starmap(batch, images.batches(order)) if images else map(batch, order),
                samples=len(rows),
                result=training.model,
                changing=[training.trained, training.critics],
                skipped=images.skipped.copy if images else dict,
            )
