"""ReGeNet's `fast` recipe: tiles with a shallow correction, and losses on the ranking itself."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim import AdamW, Optimizer

from advfast.models.classifier import FrozenClassifier
from advfast.models.windows import on_windows, takes_windows
from advfast.retrieval.crossmodal.budgets import Budget, Replacements
from advfast.retrieval.crossmodal.generators import multi_hot
from advfast.retrieval.crossmodal.inputs import OTHER, Batch
from advfast.retrieval.crossmodal.losses import row_shares, share_a_label
from advfast.retrieval.crossmodal.method import GeneratorTraining
from advfast.retrieval.crossmodal.networks import TileGenerator
from advfast.retrieval.crossmodal.target import Target
from advfast.settings.retrieval import ReGeNetRecipe
from advfast.training.loop import faded
from advfast.training.method import Progress
from advfast.transfer.generator.tiles import random_windows

_TILE = {"lr": 0.07, "betas": (0.0, 0.99), "weight_decay": 0.3}
_CORRECTION = {"lr": 5e-3, "betas": (0.9, 0.99)}
_RATE, _FADE, _SOFTNESS = 1e-3, 0.5, 2.0
_REWORDINGS, _KEPT_WORDS, _ADDED_WORDS = 4, 0.7, 0.15
_WHOLE_FROM = 0.8  # of the training: what a window shows is easier to hide than a whole subject
_BLUR = 1.3  # of the ranks, in standard deviations of the clean cosines
_FEW = 0.05  # of the items: with fewer than these ahead of its own, a query's loss grows no more


class FastTraining(GeneratorTraining):
    compiles = ("_ranking_loss",)

    def __init__(
        self,
        target: Target,
        budgets: dict[str, Budget],
        recipe: ReGeNetRecipe,
        aim: int | None = None,
    ) -> None:
        super().__init__(target, budgets, recipe, aim)
        self.encoders, self.window, self.windowed = dict(target.fast), None, False
        image = target.fast["image"]
        side = recipe.window if "image" in budgets else None
        if (
            side
            and isinstance(image, FrozenClassifier)
            and takes_windows(image, side, target.device)
        ):
            self.window, self.encoders["window"] = side, on_windows(image, side)
        self.items = {m: F.normalize(target.train_codes[OTHER[m]]) for m in budgets}
        # The scale of a difference in cosine, which is far smaller for CLIP than for codes.
        step = -(-len(target.train_labels) // 1000)
        images, texts = (F.normalize(codes[::step]) for codes in target.train_codes.values())
        self.spread = _BLUR * (images @ texts.T).std(1, correction=0).mean().clamp(min=1e-3)

        tiled = [x for x in self.model.generators.values() if isinstance(x, TileGenerator)]
        for generator in tiled:
            for slot, decoy in enumerate(self.model.decoys.chosen.tolist()):
                generator.tiles.start_from(slot, target.typical_image(decoy))
        tiles = [parameter for each in tiled for parameter in each.tiles]
        corrections = [p for each in tiled for p in (each.erasing, *each.network.parameters())]
        groups: list[dict[str, Any]] = [
            {"params": tiles, **_TILE},
            {"params": corrections, **_CORRECTION},
        ]
        rest = self.groups(self.model, without=[*tiles, *corrections])
        self.optimizers: Sequence[Optimizer] = [
            AdamW([*groups, *rest], _RATE, eps=1e-12, weight_decay=0, fused=True)
        ]
        self.changing = [self.model]

    def phase(self, progress: float) -> bool:
        self.windowed = self.window is not None and progress < _WHOLE_FROM
        return self.windowed

    def loss(self, batch: tuple[dict[str, Batch], Tensor], progress: Progress) -> Tensor:
        queries, labels = batch
        return torch.stack([self._loss(m, x, labels, progress) for m, x in queries.items()]).sum()

    def _loss(self, modality: str, x: Batch, labels: Tensor, progress: Progress) -> Tensor:
        target, budget, pixels = self.target, self.budgets[modality], x.ndim == 4
        encoder = self.encoders[modality]
        if pixels:
            if self.window and self.windowed:
                x, encoder = random_windows(x, self.window), self.encoders["window"]
            x = faded(x, _FADE, progress)
        elif modality == "text" and self.bag_of_words:
            x, labels = (torch.cat([each] * _REWORDINGS) for each in (x, labels))
            x = self.reworded(x, _KEPT_WORDS, _ADDED_WORDS)
        fake, scores = self.model.adversarial(modality, budget, x, multi_hot(labels), target.dtype)
        if isinstance(budget, Replacements):
            codes = self.worded(budget, fake, scores, _SOFTNESS)
        else:
            codes = target.relaxed(modality, fake, _SOFTNESS, encoder)
        return self._ranking_loss(
            F.normalize(codes) @ self.items[modality].T, labels, pixels, progress
        )

    def _ranking_loss(
        self, cosines: Tensor, labels: Tensor, pixels: bool, progress: Progress
    ) -> Tensor:
        known, scores = self.target.train_labels, cosines / self.spread
        decoy = share_a_label(self.model.decoys(multi_hot(labels))[0], multi_hot(known))
        if self.aim is not None:
            return -(row_shares(decoy) * scores).sum(1).mean()
        own = share_a_label(labels, known)
        level = (row_shares(own) * scores).sum(1, keepdim=True)
        ahead = (row_shares(~own) * (scores - level).sigmoid()).sum(1)
        loss = -(ahead + _FEW).log()
        if pixels:
            loss = loss + (1 - progress) * (level[:, 0] - (row_shares(decoy) * scores).sum(1))
        return loss.mean()
