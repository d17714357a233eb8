"""What ReGeNet's two recipes share in training."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from advfast.retrieval.crossmodal.budgets import Budget, Replacements, regressed
from advfast.retrieval.crossmodal.generators import Generators, channels_last, query_shape
from advfast.retrieval.crossmodal.inputs import Batch
from advfast.retrieval.crossmodal.target import Target
from advfast.settings.retrieval import ReGeNetRecipe
from advfast.training.loop import cosine_decay
from advfast.training.method import Method

_PATTERN = {"lr": 0.1, "betas": (0.0, 0.99), "weight_decay": 0.08}


class GeneratorTraining(Method):
    """`aim` is a target class."""

    changing: Sequence[nn.Module]

    def __init__(
        self, target: Target, budgets: dict[str, Budget], recipe: ReGeNetRecipe, aim: int | None
    ) -> None:
        self.target, self.budgets, self.recipe, self.aim = target, budgets, recipe, aim
        pairs = target.pairs
        target.prepare(budgets.get("text"))
        self.shapes = {m: query_shape(target, m, budget) for m, budget in budgets.items()}
        self.bag_of_words = pairs.bag_of_words and target.text_input == "vectors"
        self.word_shares = torch.from_numpy(pairs.texts[pairs.train].mean(0)).to(target.device)
        self.model = Generators(recipe, self.shapes, len(pairs.classes), aim).to(target.device)
        channels_last(self.model)
        codes = target.train_codes
        self.model.decoys.choose(codes["image"] + codes["text"], target.train_labels)

    rate = staticmethod(cosine_decay)

    @staticmethod
    def groups(module: nn.Module, without: Sequence[Tensor] = ()) -> list[dict[str, Any]]:
        """Its weights, and its patterns, which learn far faster."""
        taken = set(map(id, without))
        named = {name: x for name, x in module.named_parameters() if id(x) not in taken}
        patterns = [named.pop(name) for name in list(named) if name.endswith("patterns")]
        return [{"params": list(named.values())}, {"params": patterns, **_PATTERN}]

    def reworded(self, bags: Tensor, kept: float, added: float) -> Tensor:
        """Words dropped and added at random. The model knows its training texts by heart, so on
        those a generator learns little about the doubtful ones that it will meet.
        """
        draws = torch.rand_like(bags)
        return torch.where(bags > 0, draws < kept, draws < added * self.word_shares).to(bags)

    def worded(self, budget: Replacements, texts: Batch, scores: Tensor, softness: float) -> Tensor:
        """The texts' codes, in which a score's gradient is that of adding its word."""
        with torch.no_grad():
            codes = self.target.relaxed("text", texts, softness)
        added = regressed(scores) - scores.detach()
        return codes + added @ self.target.word_codes(budget.wording)
