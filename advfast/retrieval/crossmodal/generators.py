"""ReGeNet's generators, which turn a query into an adversarial one in a single forward pass."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advfast.engine.frozen import freeze
from advfast.errors import InputError
from advfast.ops import smooth_project
from advfast.ops.precision import autocast
from advfast.retrieval.crossmodal import networks
from advfast.retrieval.crossmodal.budgets import Box, Budget, Replacements, box, stored_budget
from advfast.retrieval.crossmodal.decoys import Decoys
from advfast.retrieval.crossmodal.inputs import Batch, Inputs, vectors
from advfast.settings.retrieval import NewBudget, ReGeNetChanges, ReGeNetRecipe
from advfast.training.hardware import pick_device, pick_dtype
from advfast.training.run import open_run

KIND = "regenet"


class Generators(nn.Module):
    """What generation needs. `shapes` gives one query's shape for each modality.

    With an `aim`, that class is the one decoy of every query.
    """

    def __init__(
        self,
        recipe: ReGeNetRecipe,
        shapes: dict[str, list[int]],
        classes: int,
        aim: int | None = None,
    ) -> None:
        super().__init__()
        self.decoys = Decoys(classes, recipe.decoys, aim)
        guided, features = recipe.label_network and classes > 0, networks.LABEL_FEATURES
        self.label_network = networks.mlp(classes, 4 * features, features) if guided else None
        slots = len(self.decoys.chosen) + classes if guided else 1
        self.generators = nn.ModuleDict()
        for modality, shape in shapes.items():
            if len(shape) == 1:
                generator: nn.Module = networks.VectorGenerator(shape[0], slots)
            elif recipe.recipe == "paper":
                generator = networks.ImageGenerator(shape[1], recipe.width, recipe.depth, slots)
            else:
                side, tiles = min(recipe.tile, shape[1]), max(len(self.decoys.chosen), 1)
                generator = networks.TileGenerator(side, recipe.width, tiles)
            self.generators[modality] = generator

    def adversarial(
        self, modality: str, budget: Budget, x: Batch, labels: Tensor, dtype: torch.dtype
    ) -> tuple[Batch, Tensor]:
        """The queries, and the generator's output that they are made from."""
        generator = self.generators[modality]
        if isinstance(generator, networks.TileGenerator):
            assert isinstance(budget, Box)
            slots = F.pad(self.decoys(labels)[1], (0, 1)).argmax(1)  # the first, if it has none
            steps = generator(x, slots, budget.eps, dtype)
            return smooth_project(x.add(steps, alpha=budget.eps), x, budget.eps, sigma=None), steps
        seen, (_, guide, slots) = budget.seen(x).to(labels.device), self.guidance(labels)
        with autocast_images(seen, dtype):
            scores, _ = generator(seen, guide, slots)
        return budget.from_scores(x, scores), scores

    def guidance(self, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The adversarial label, its feature, and the weights of the patterns."""
        adversarial, slots = self.decoys(labels)
        if self.label_network is None:
            nothing = slots.new_zeros(len(labels), networks.LABEL_FEATURES)
            return adversarial, nothing, slots.new_ones(len(labels), 1)
        weights = torch.cat([slots, labels.float()], dim=1)
        return adversarial, self.label_network(adversarial - labels.float()), weights


def multi_hot(labels: Tensor) -> Tensor:
    """The ids of pairs that have no labels tell a generator nothing."""
    return labels if labels.dim() == 2 else labels.new_zeros(len(labels), 0, dtype=torch.bool)


def autocast_images(x: Tensor, dtype: torch.dtype) -> torch.autocast:
    """Autocast for images only: MLPs cost little, and ranking words needs fp32."""
    return autocast(x.device, dtype if x.dim() == 4 else torch.float32)


def channels_last(module: nn.Module) -> None:
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
            layer.to(memory_format=torch.channels_last)


def query_shape(inputs: Inputs, modality: str, budget: Budget) -> list[int]:
    """As a generator sees a query."""
    if isinstance(budget, Replacements):
        return [len(budget.wording.words) + 1]
    array = vectors(inputs.pairs, modality)
    return [3, inputs.size, inputs.size] if array is None else [array.shape[1]]


class ReGeNet:
    """The trained generators in `folder`."""

    def __init__(
        self, folder: str | Path, device: str | torch.device | None = None, precision: str = "auto"
    ) -> None:
        self.folder, self.device = Path(folder), pick_device(device)
        self.dtype = pick_dtype(self.device, precision)
        with open_run(self.folder, KIND) as (stored, weights), torch.random.fork_rng([]):
            changes = ReGeNetChanges.of({"recipe": "paper", **stored["settings"]})
            self.recipe = ReGeNetRecipe(**changes.given())
            self.shapes: dict[str, list[int]] = stored["shapes"]
            self.classes: list[str] = stored["classes"]
            self.vocabulary: list[str] | None = stored["vocabulary"]
            self.target: str | None = stored.get("target")
            self.split: dict[str, Any] = stored.get("split", {})
            self.budgets = {m: stored_budget(each) for m, each in stored["budgets"].items()}
            aim = None if self.target is None else self.classes.index(self.target)
            self.model = Generators(self.recipe, self.shapes, len(self.classes), aim)
            self.model.load_state_dict(weights)
        channels_last(self.model.to(self.device).eval())
        for generator in self.model.generators.values():
            if isinstance(generator, networks.TileGenerator):
                generator.network = freeze(generator.network, dtype=self.dtype)

    @property
    def text_input(self) -> str:
        budget = self.budgets.get("text")
        return budget.wording.text_input if isinstance(budget, Replacements) else "vectors"

    @property
    def settings(self) -> dict[str, Any]:
        """Those of `evaluate` that it was trained for."""
        found: dict[str, Any] = {"modalities": list(self.budgets), "target": self.target}
        for m, budget in self.budgets.items():
            if isinstance(budget, Box):
                found["eps" if m == "image" else "text_eps"] = budget.eps
            else:
                found["words"] = budget.count
        return found

    def __call__(
        self,
        modality: str,
        queries: Any,
        labels: Tensor | None = None,
        *,
        eps: float | str | None = None,
        words: int | None = None,
    ) -> Any:
        """Adversarial queries, as they would be saved, by default at the budget of the training.

        `labels` is multi-hot, (N, classes). `Target.infer_labels` stands in where there are none.
        """
        if (budget := self.budgets.get(modality)) is None:
            raise InputError(f"{self.folder} takes {self.shapes}, not {modality}")
        new = NewBudget.of({"eps": eps, "words": words})
        if (new.words if isinstance(budget, Box) else new.eps) is not None:
            self.check_fits(modality, self.shapes[modality], None)
        if not isinstance(budget, Box):
            budget = replace(budget, count=new.words or budget.count)
        elif new.eps is not None:
            budget = box(modality, new.eps, budget.bounded, budget.pixels)
        if not len(queries):
            raise InputError("there are no queries")
        labels = torch.zeros(len(queries), 0) if labels is None else torch.as_tensor(labels)
        found = self.within(budget, modality, budget.checked(queries, self.device), labels)
        if not isinstance(found, Tensor):
            return found.tolist()
        return found.to(queries.device) if isinstance(queries, Tensor) else found

    @torch.no_grad()
    def within(self, budget: Budget, modality: str, x: Batch, labels: Tensor) -> Batch:
        shape = self.shapes[modality] if isinstance(budget, Replacements) else list(x.shape[1:])
        self.check_fits(modality, shape, budget)
        labels = multi_hot(labels).to(self.device) > 0
        if labels.shape != (len(x), len(self.classes)):
            raise InputError(f"labels must be multi-hot, {(len(x), len(self.classes))}")
        found, _ = self.model.adversarial(modality, budget, x, labels, self.dtype)
        return budget.as_saved(found, x)

    def check_fits(self, modality: str, shape: list[int], budget: Budget | None) -> None:
        if modality in self.budgets and type(budget) is not type(self.budgets[modality]):
            raise InputError(
                f"{self.folder} was trained for a {modality} budget of {self.budgets[modality]},"
                f" another kind than {budget or 'this'}"
            )
        if shape != self.shapes.get(modality):
            raise InputError(f"{self.folder} takes {self.shapes}, not {modality} {shape}")
