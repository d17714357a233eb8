"""ReGeNet's `paper` recipe: Eq. 5 to 8, in the reading that docs/departures.md gives."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Adam, AdamW, Optimizer

from advfast.data.pairs import Pairs
from advfast.ops import sample_views, sic_views
from advfast.retrieval.crossmodal import networks
from advfast.retrieval.crossmodal.budgets import Budget, Replacements
from advfast.retrieval.crossmodal.generators import autocast_images, channels_last, multi_hot
from advfast.retrieval.crossmodal.inputs import OTHER, Batch, vectors
from advfast.retrieval.crossmodal.losses import likelihood, share_a_label
from advfast.retrieval.crossmodal.method import GeneratorTraining
from advfast.retrieval.crossmodal.target import Target
from advfast.settings.retrieval import ReGeNetRecipe
from advfast.training import ranks
from advfast.training.loop import WholeBatch, faded
from advfast.training.method import Progress, Updates

ALPHA = 0.1
PULL = 0.1  # the weight of the terms that draw a query to its decoy
SOFTNESS = 8.0  # keeps a gradient on the queries that the model is surest of
_RATE, _DISCRIMINATOR_RATE, _FADE, _CROP = 2e-4, 2e-4, 0.2, 0.4
_KEPT_WORDS, _ADDED_WORDS = 0.5, 0.3


class PaperTraining(GeneratorTraining, WholeBatch):
    compiles = ("_generator_loss",)

    def __init__(
        self,
        target: Target,
        budgets: dict[str, Budget],
        recipe: ReGeNetRecipe,
        aim: int | None = None,
    ) -> None:
        super().__init__(target, budgets, recipe, aim)
        self.spans = {
            m: 1.0 if isinstance(budget, Replacements) else _span(target.pairs, m)
            for m, budget in budgets.items()
        }
        classes = len(target.pairs.classes)
        self.critics = nn.ModuleDict(
            {m: networks.discriminator(shape, classes + 1) for m, shape in self.shapes.items()}
        )
        fused: Any = sum(generator.features for generator in self.model.generators.values())
        use_gcn = recipe.gcn and self.model.label_network is not None
        self.gcn = networks.Gcn(fused, target.width) if use_gcn else None

        trained = nn.ModuleList([self.model, self.gcn or nn.Identity()])
        for module in (trained, self.critics):
            channels_last(module.to(target.device))
        self.changing = [trained, self.critics]
        self.optimizers: Sequence[Optimizer] = [
            # A pixel's gradient can be far below Adam's usual epsilon.
            AdamW(self.groups(trained), _RATE, eps=1e-12, weight_decay=0, fused=True),
            Adam(self.critics.parameters(), _DISCRIMINATOR_RATE, (0.5, 0.999), fused=True),
        ]

    def losses(self, batch: tuple[dict[str, Batch], Tensor], progress: Progress) -> Updates:
        queries, labels = batch
        queries = {m: _augmented(x, progress) if x.ndim == 4 else x for m, x in queries.items()}
        if "text" in queries and self.bag_of_words:
            queries["text"] = self.reworded(queries["text"], _KEPT_WORDS, _ADDED_WORDS)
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
                worded = self.worded(budget, fakes[m], scores, SOFTNESS)
                fakes[m] = budget.seen(fakes[m]).to(labels.device)

        terms = [
            self._judged(m, clean[m], multi_hot(labels), 0)
            + self._judged(m, fake.detach(), decoy, 1)
            for m, fake in fakes.items()
        ]
        yield "discriminator loss", torch.stack(terms).sum() / 2, self.optimizers[1]

        loss = self._generator_loss(clean, fakes, features, labels, decoy, guide, worded)
        yield "generator loss", loss, self.optimizers[0]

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


def _span(pairs: Pairs, modality: str) -> float:
    """The range of the inputs. In their own units, large features would forbid any change."""
    array = vectors(pairs, modality)
    return 1.0 if array is None else float(np.ptp(array[pairs.train])) or 1.0
