"""ReGeNet: generators that turn a query into an adversarial one in a single forward pass."""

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
from advfast.ops.precision import autocast
from advfast.ops.seeds import seeded
from advfast.retrieval.crossmodal import networks
from advfast.retrieval.crossmodal.budgets import Box, Budget, Words
from advfast.retrieval.crossmodal.decoys import Decoys
from advfast.retrieval.crossmodal.fingerprint import images_fingerprint
from advfast.retrieval.crossmodal.inputs import MODALITIES, OTHER, vectors
from advfast.retrieval.crossmodal.losses import likelihood, share_a_label
from advfast.retrieval.crossmodal.target import Target
from advfast.settings.retrieval import ReGeNetChanges, ReGeNetRecipe
from advfast.training import ranks
from advfast.training.hardware import pick_device, pick_dtype
from advfast.training.identity import probe
from advfast.training.job import Schedule, training_job
from advfast.training.loop import WholeBatch, cosine_decay, faded
from advfast.training.method import Method, Progress, Updates
from advfast.training.run import open_run

KIND = "regenet"
ALPHA = 0.1
PULL = 0.1  # the weight of the terms that draw a query to its decoy
SOFTNESS = 8.0  # keeps a gradient on the queries that the model is surest of
MAX_CLASSES = 1000  # each has a pattern of a query's size
_RATE, _DISCRIMINATOR_RATE, _FADE, _CROP = 2e-4, 2e-4, 0.2, 0.4
_PATTERN = {"lr": 0.1, "betas": (0.0, 0.99), "weight_decay": 0.08}
_KEPT_WORDS, _ADDED_WORDS = 0.5, 0.3


class Generators(nn.Module):
    """What generation needs. `shapes` gives one query's shape for each modality."""

    def __init__(self, recipe: ReGeNetRecipe, shapes: dict[str, list[int]], classes: int) -> None:
        super().__init__()
        self.decoys = Decoys(classes, recipe.decoys)
        guided, features = recipe.label_network, networks.LABEL_FEATURES
        self.label_network = networks.mlp(classes, 4 * features, features) if guided else None
        slots = len(self.decoys.chosen) + classes if guided else 1
        self.generators = nn.ModuleDict()
        for modality, shape in shapes.items():
            self.generators[modality] = (
                networks.VectorGenerator(shape[0], slots)
                if len(shape) == 1
                else networks.ImageGenerator(shape[1], recipe.width, recipe.depth, slots)
            )

    def guidance(self, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The adversarial label, its feature, and the weights of the patterns."""
        adversarial, slots = self.decoys(labels)
        if self.label_network is None:
            nothing = slots.new_zeros(len(labels), networks.LABEL_FEATURES)
            return adversarial, nothing, torch.ones_like(slots[:, :1])
        weights = torch.cat([slots, labels.float()], dim=1)
        return adversarial, self.label_network(adversarial - labels.float()), weights


def _autocast_images(x: Tensor, dtype: torch.dtype) -> torch.autocast:
    """Autocast for images only: MLPs cost little, and ranking words needs fp32."""
    return autocast(x.device, dtype if x.dim() == 4 else torch.float32)


def _channels_last(module: nn.Module) -> None:
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
            layer.to(memory_format=torch.channels_last)


class ReGeNetMethod(Method, WholeBatch):
    """Eq. 5 to 8 of the paper, in the reading that docs/departures.md gives."""

    compiles = ("_generator_loss",)

    def __init__(self, target: Target, budgets: dict[str, Budget], recipe: ReGeNetRecipe) -> None:
        self.target, self.budgets, self.recipe = target, budgets, recipe
        self.shapes = {m: query_shape(target.pairs, m, target.size) for m in budgets}
        self.spans = {m: _span(target.pairs, m) for m in budgets}
        pairs = target.pairs
        self.bag_of_words = pairs.bag_of_words
        self.word_shares = torch.from_numpy(pairs.texts[pairs.train].mean(0)).to(target.device)
        classes, codes = target.train_labels.shape[1], target.train_codes
        self.model = Generators(recipe, self.shapes, classes)
        self.critics = nn.ModuleDict(
            {m: networks.discriminator(shape, classes + 1) for m, shape in self.shapes.items()}
        )
        fused: Any = sum(generator.features for generator in self.model.generators.values())
        use_gcn = recipe.gcn and recipe.label_network
        self.gcn = networks.Gcn(fused, codes["text"].shape[1]) if use_gcn else None

        self.trained = trained = nn.ModuleList([self.model, self.gcn or nn.Identity()])
        for module in (trained, self.critics):
            _channels_last(module.to(target.device))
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

    def losses(self, batch: tuple[dict[str, Tensor], Tensor], progress: Progress) -> Updates:
        clean, labels = batch
        clean = {m: _augmented(x, progress) if x.dim() == 4 else x for m, x in clean.items()}
        if "text" in clean and self.bag_of_words:
            clean["text"] = _reworded(clean["text"], self.word_shares)
        networks.sharpen(self.model, progress)
        decoy, guide, slots = self.model.guidance(labels)
        fakes, features = {}, []
        for m, x in clean.items():
            with _autocast_images(x, self.target.dtype):
                scores, feature = self.model.generators[m](x, guide, slots)
            fakes[m] = self.budgets[m].from_scores(x, scores)
            features.append(feature)

        terms = [
            self._judged(m, clean[m], labels, 0) + self._judged(m, fake.detach(), decoy, 1)
            for m, fake in fakes.items()
        ]
        yield "discriminator loss", torch.stack(terms).sum() / 2, self.optimizers[1]

        loss = self._generator_loss(clean, fakes, features, labels, decoy, guide)
        yield "generator loss", loss, self.optimizers[0]

    def _generator_loss(
        self,
        clean: dict[str, Tensor],
        fakes: dict[str, Tensor],
        features: list[Tensor],
        labels: Tensor,
        decoy: Tensor,
        guide: Tensor,
    ) -> Tensor:
        graph = None
        if self.gcn:  # it links the samples of all ranks
            nodes = self.gcn(ranks.all_gather(torch.cat(features, 1)), ranks.all_gather(guide))
            graph = nodes, ranks.all_gather(labels)
        terms = []
        for m, fake in fakes.items():
            codes = self.in_pieces(partial(self.target.relaxed, m, softness=SOFTNESS), fake)
            binary = codes.detach().sign()
            change = F.mse_loss(fake, clean[m]) / self.spans[m] ** 2
            reconstruction = change + ALPHA * F.mse_loss(codes, binary)
            terms.append(
                self._relevance(m, codes, labels, decoy, graph)
                + self.recipe.gamma * reconstruction
                + self.recipe.phi * self._judged(m, fake, decoy, 0)
            )
        return torch.stack(terms).sum()

    def _judged(self, modality: str, x: Tensor, labels: Tensor, fake: int) -> Tensor:
        with _autocast_images(x, self.target.dtype):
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
        loss = likelihood(codes, others, ~share_a_label(labels, known))
        if self.recipe.label_network:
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


def query_shape(pairs: Pairs, modality: str, size: int) -> list[int]:
    array = vectors(pairs, modality)
    return [3, size, size] if array is None else [array.shape[1]]


class ReGeNet:
    """The trained generators in `folder`."""

    def __init__(
        self, folder: str | Path, device: str | torch.device | None = None, precision: str = "auto"
    ) -> None:
        self.folder, self.device = Path(folder), pick_device(device)
        self.dtype = pick_dtype(self.device, precision)
        with open_run(self.folder, KIND) as (stored, weights), torch.random.fork_rng([]):
            self.recipe = ReGeNetRecipe(**ReGeNetChanges.of(stored["settings"]).given())
            self.shapes: dict[str, list[int]] = stored["shapes"]
            self.classes: list[str] = stored["classes"]
            self.vocabulary: list[str] | None = stored["vocabulary"]
            self.budgets: dict[str, Budget] = {
                m: (Words if "count" in budget else Box)(**budget)
                for m, budget in stored["budgets"].items()
            }
            self.model = Generators(self.recipe, self.shapes, len(self.classes))
            self.model.load_state_dict(weights)
        _channels_last(self.model.to(self.device).eval())

    @torch.no_grad()
    def __call__(
        self, modality: str, queries: Tensor, labels: Tensor, budget: Budget | None = None
    ) -> Tensor:
        """Adversarial queries, as they would be saved, by default at the budget of the training.

        `labels` is multi-hot, (N, classes). `Target.infer_labels` stands in where there are none.
        """
        budget = budget or self.budgets.get(modality)
        self.check_fits(modality, list(queries.shape[1:]), budget)
        assert budget
        labels = torch.as_tensor(labels)
        if labels.shape != (len(queries), len(self.classes)):
            raise InputError(f"labels must be multi-hot, {(len(queries), len(self.classes))}")
        x = budget.checked(queries.to(self.device, torch.float32))
        _, guide, slots = self.model.guidance(labels.to(self.device) > 0)
        with _autocast_images(x, self.dtype):
            scores, _ = self.model.generators[modality](x, guide, slots)
        return budget.as_saved(budget.from_scores(x, scores), x).to(queries.device)

    def check_fits(self, modality: str, shape: list[int], budget: Budget | None) -> None:
        if shape != self.shapes.get(modality):
            raise InputError(f"{self.folder} takes {self.shapes}, not {modality} {shape}")
        if type(budget) is not type(self.budgets[modality]):
            raise InputError(
                f"{self.folder} was trained for a {modality} budget of {self.budgets[modality]},"
                f" another kind than {budget}"
            )


@torch.inference_mode(False)
def train_regenet(
    target: Target,
    budgets: dict[str, Budget],
    recipe: ReGeNetRecipe,
    schedule: Schedule,
    out: Path,
    seed: int,
    decoder: str = "auto",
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
        "shapes": {m: query_shape(pairs, m, target.size) for m in budgets},
        "classes": pairs.classes,
        "vocabulary": pairs.vocabulary,
        "length": asdict(schedule.length),
        "seed": seed,
        "dtype": str(target.dtype).removeprefix("torch."),
        "data": {
            "fingerprint": pairs.fingerprint(),
            "images_fingerprint": images_fingerprint(pairs),
        },
        "encoders": {m: probe(target.exact[m](*target.load(m, [rows[:8]]))) for m in MODALITIES},
    }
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

    with training_job(out, KIND, record, schedule, ["model"], may_be_finished=True) as job:
        if job.finished:
            return
        order = job.remaining(shuffled(len(rows), recipe.batch_size, seed))
        with seeded(seed, target.device):
            training = ReGeNetMethod(target, budgets, recipe)
            job.train(
                training,
                starmap(batch, images.batches(order)) if images else map(batch, order),
                samples=len(rows),
                result=training.model,
                changing=[training.trained, training.critics],
                skipped=images.skipped.copy if images else dict,
            )
