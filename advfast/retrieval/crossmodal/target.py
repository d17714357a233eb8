"""The retrieval system under attack, as its attacker sees it."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from advfast.data.pairs import Pairs
from advfast.errors import InputError
from advfast.models.classifier import FrozenClassifier
from advfast.retrieval.crossmodal.budgets import Budget, Replacements
from advfast.retrieval.crossmodal.encoders import Encoder, Encoders
from advfast.retrieval.crossmodal.inputs import MODALITIES, Batch
from advfast.retrieval.crossmodal.system import System
from advfast.retrieval.crossmodal.wording import Wording
from advfast.training.hardware import pick_dtype

NEIGHBOURS = 10
_LEAST_SLOPE = 1e-7  # about where tanh's own rounds to 0
_LIKE_BITS = 32  # the codes whose inner products those of embeddings are scaled to


class Target(System):
    """A system with gradients, and the clean codes of the rows that an attack knows.

    Those are the training rows. Without labels they include the database, and so each query's pair.
    """

    @torch.inference_mode(False)
    def __init__(
        self,
        encoders: Encoders,
        pairs: Pairs,
        *,
        device: str | torch.device | None = None,
        precision: str = "auto",
        progress: bool = True,
    ) -> None:
        super().__init__(encoders, pairs, device=device, progress=progress)
        self.dtype = pick_dtype(self.device, precision)
        # Scores always come from fp32; the attacks' gradients may come from bf16.
        self.fast = dict(self.frozen)
        if isinstance(image := self.frozen["image"], FrozenClassifier):
            self.fast["image"] = image.in_dtype(self.dtype)
        # For likelihoods, which would saturate on wide embeddings.
        self.sharpness = 1.0 if self.outputs == "codes" else _LIKE_BITS / self.width

        self._known = pairs.train if pairs.classes else np.union1d(pairs.database, pairs.train)
        self.train_labels = self.labels(self._known)
        self._outputs: dict[str, Tensor] = {}
        self._word_codes: tuple[Wording, Tensor] | None = None

    @torch.inference_mode(False)
    def _known_outputs(self, modality: str) -> Tensor:
        if modality not in self._outputs:
            self._outputs[modality] = self.encode(modality, self._known)
        return self._outputs[modality]

    def _encode_database(self, modality: str) -> Tensor:
        """Rows that are also known are encoded once."""
        rows, known = self.database[modality], self._known
        shared: Any = np.isin(rows, known)
        items = torch.empty(len(rows), self.width, device=self.device)
        if shared.any():
            items[shared] = self._known_outputs(modality)[known.searchsorted(rows[shared])]
        if not shared.all():
            items[~shared] = self.encode(modality, rows[~shared])
        return items

    @cached_property
    @torch.inference_mode(False)
    def train_codes(self) -> dict[str, Tensor]:
        return {m: self.hard(self._known_outputs(m)) for m in MODALITIES}

    @cached_property
    @torch.inference_mode(False)
    def _scale(self) -> dict[str, Tensor]:
        squares = {m: self._known_outputs(m).square().mean() for m in MODALITIES}
        return {m: square.sqrt().clamp(min=1e-18) for m, square in squares.items()}

    def typical_image(self, column: int) -> Tensor:
        """The training image of a class that points most nearly at that class's texts."""
        own, texts = self.train_labels[:, column], self.train_codes["text"]
        lead = (own / own.sum().clamp(min=1)) @ texts - texts.mean(0)
        best = (self._known_outputs("image") @ lead).masked_fill(~own, -torch.inf).argmax()
        return next(self.load("image", [[self._known[int(best)]]]))[0]

    def prepare(self, budget: Budget | None) -> None:
        """Encode now what attacks need, so that none is timed or recorded with that."""
        _ = self.train_codes, self._scale
        if isinstance(budget, Replacements):
            self.word_codes(budget.wording)

    @torch.inference_mode(False)
    @torch.enable_grad()
    def check_gradient(self, modality: str) -> None:
        """With none, every attack would fail, and the model would look robust."""
        x, grad = self.sample(modality).requires_grad_(), None
        with self._blaming(modality):
            output = self.exact[modality](x)
            if output.requires_grad:
                weights = torch.rand(output.shape, generator=torch.Generator()).to(output)
                (grad,) = torch.autograd.grad(output, x, weights, allow_unused=True)
        if grad is None or not grad.any():
            hint = ', state text_input="tokens" for token ids' * (modality == "text")
            raise InputError(
                f"the {modality} encoder has no gradient: return the values before sign{hint},"
                f" or leave {modality} out of the modalities"
            )

    def relaxed(
        self, modality: str, x: Batch, softness: float = 1.0, encoder: Encoder | None = None
    ) -> Tensor:
        """Differentiable codes in (-1, 1). Scaling keeps tanh from saturating for any encoder."""
        outputs = self.through(self.fast[modality] if encoder is None else encoder, x)
        if self.outputs == "embeddings":
            return self.hard(outputs) / max(softness, 1)
        scaled = outputs / (softness * self._scale[modality])
        # It adds 0, and leaves a gradient to a query that lies far outside the training rows.
        return scaled.tanh() + _LEAST_SLOPE * (scaled - scaled.detach())

    @torch.inference_mode(False)
    @torch.no_grad()
    def word_codes(self, wording: Wording) -> Tensor:
        """How the code of each word alone differs from their mean, and then 0 for other words."""
        if not self._word_codes or self._word_codes[0] is not wording:
            batches = self.batches("text", np.arange(len(wording.words)))
            codes = torch.cat(
                [self.relaxed("text", wording.alone(x, self.device)) for x in batches]
            )
            self._word_codes = wording, torch.nn.functional.pad(codes - codes.mean(0), (0, 0, 0, 1))
        return self._word_codes[1]

    @torch.no_grad()
    def infer_labels(self, modality: str, x: Batch) -> Tensor:
        """For unlabelled queries: the commonest labels of their nearest database items."""
        outputs = self.through(self.fast[modality], x)
        if not self.pairs.classes:
            return self.labels(self.nearest(modality, outputs, 1)[:, 0])
        votes = self.labels(self.nearest(modality, outputs, NEIGHBOURS)).sum(1)
        return 2 * votes > votes.amax(1, keepdim=True)
