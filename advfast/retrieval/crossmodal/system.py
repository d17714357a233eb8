"""A retrieval system as it is scored: exact encoders over a database."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor

from advfast.data.pairs import Pairs
from advfast.engine.frozen import frozen_copy
from advfast.errors import InputError
from advfast.models.classifier import Classifier, FrozenClassifier
from advfast.ops.pieces import Pieces, is_out_of_memory
from advfast.ops.precision import ieee_fp32
from advfast.retrieval.cosine import CosineIndex
from advfast.retrieval.crossmodal.encoders import Encoder, Encoders, as_module
from advfast.retrieval.crossmodal.inputs import (
    MODALITIES,
    OTHER,
    Batch,
    Inputs,
    Rows,
    text_inputs,
    vectors,
)
from advfast.retrieval.crossmodal.results import RECALL_AT, Scores
from advfast.retrieval.index import HammingIndex
from advfast.training.hardware import pick_device
from advfast.training.progress import progress_bar

_USUAL_BITS = 128  # wider outputs are more often embeddings
_CANDIDATES = 64  # items whose own codes are tried for the ceiling


class System(Inputs):
    """Each dict is keyed by modality. A side of the database is encoded when it is first needed."""

    @torch.inference_mode(False)
    def __init__(
        self,
        encoders: Encoders,
        pairs: Pairs,
        *,
        device: str | torch.device | None = None,
        progress: bool = True,
    ) -> None:
        super().__init__(pairs, encoders.size, pick_device(device))
        self.name, self.progress, self.threshold = encoders.name, progress, encoders.threshold
        self.frozen = {m: self._frozen(encoders, m) for m in MODALITIES}
        self.exact = {m: partial(self.through, self.frozen[m]) for m in MODALITIES}
        self._find_text_input(encoders.text_input)
        self._check_outputs(encoders)
        self.database = dict.fromkeys(MODALITIES, pairs.database)
        if not pairs.classes:  # an image with several captions is one item
            _, firsts = np.unique(pairs.relevance[pairs.database], return_index=True)
            self.database["image"] = pairs.database[firsts]
        self.items: dict[str, Tensor] = {}
        self._indexes: dict[str, HammingIndex | CosineIndex] = {}

    def _frozen(self, encoders: Encoders, modality: str) -> Encoder:
        module = as_module(getattr(encoders, modality))
        if vectors(self.pairs, modality) is not None:
            return frozen_copy(module).to(self.device)
        source = Classifier(module, encoders.size, encoders.mean, encoders.std, "the image encoder")
        return FrozenClassifier(source, self.device, encoder=True)

    def through(self, encoder: Encoder, x: Batch) -> Tensor:
        """Its outputs in fp32, less any threshold."""
        output = encoder(x.tolist() if isinstance(x, np.ndarray) else x)
        if not isinstance(output, Tensor):
            raise InputError(f"an encoder gives a {type(output).__name__}, not a tensor")
        output = output.to(self.device, torch.float32)
        return output - self.threshold if self.threshold else output

    def sample(self, modality: str) -> Batch:
        (x,) = self.load(modality, [self.pairs.train[[0, -1]]])
        return x

    @contextmanager
    def _blaming(self, modality: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the encoder's own code may raise anything
            if isinstance(error, InputError) or is_out_of_memory(error):
                raise
            x = self.sample(modality)
            given = "strings" if isinstance(x, np.ndarray) else f"{x.dtype} {tuple(x.shape)}"
            raise InputError(f"the {modality} encoder fails on {given}: {error!s:.200}") from error

    @torch.no_grad()
    def _find_text_input(self, stated: str | None) -> None:
        possible, failures = text_inputs(self.pairs), []
        if stated and stated not in possible:
            raise InputError(f"{self.name} takes {stated}, which the pairs' texts are not")
        for self.text_input in [stated] if stated else possible:
            try:
                with self._blaming("text"):
                    self.exact["text"](self.sample("text"))
                return
            except InputError as error:
                failures.append(str(error))
        raise InputError("; ".join(failures))

    @torch.no_grad()
    def _check_outputs(self, encoders: Encoders) -> None:
        outputs = []
        for m in MODALITIES:
            with self._blaming(m):
                output, again = self.exact[m](x := self.sample(m)), self.exact[m](x[[0, 0]])
            if output.isinf().any():
                raise InputError(f"the {m} encoder gives infinite values")
            if output.dim() == 2 and (again[0] - output[0]).norm() > 1e-2 * output[0].norm():
                raise InputError(
                    f"the {m} encoder's output varies: put its modules in eval mode, and keep"
                    " padding out of what it pools"
                )
            outputs.append(output)
        shapes = [tuple(output.shape) for output in outputs]
        if shapes[0] != shapes[1] or len(shapes[0]) != 2:
            raise InputError(f"the encoders must both return (N, width), not {shapes}")
        self.width, self.outputs = shapes[0][1], encoders.outputs or "codes"
        unit = bool(((torch.cat(outputs).norm(dim=1) - 1).abs() < 1e-2).all()) and self.width > 1
        unstated = encoders.outputs is None and encoders.threshold is None
        if unstated and (unit or self.width > _USUAL_BITS):
            raise InputError(
                f"{self.name} gives {self.width} values{' of length 1' * unit}: say whether its"
                ' outputs are "embeddings", or "codes" of which only the signs count'
            )

    @torch.no_grad()
    @ieee_fp32()
    def encode(self, modality: str, rows: np.ndarray) -> Tensor:
        batches, pieces = self.batches(modality, rows), Pieces()
        outputs: list[Tensor] = []

        def encoded(batch: Batch, piece: slice) -> Tensor:
            return self.exact[modality](batch[piece])

        with progress_bar(f"encoding {modality}s", self.shows_progress(modality)) as update:
            for done, batch in enumerate(self.load(modality, batches), 1):
                outputs += pieces(partial(encoded, batch), len(batch))
                update(done / len(batches), f"{len(rows)} rows")
        return torch.cat(outputs)

    def shows_progress(self, modality: str) -> bool:
        """Not for vectors, which take no time."""
        worded = modality == "text" and self.text_input != "vectors"
        return self.progress and (worded or vectors(self.pairs, modality) is None)

    def _encode_database(self, modality: str) -> Tensor:
        return self.encode(modality, self.database[modality])

    def index(self, modality: str) -> HammingIndex | CosineIndex:
        if modality not in self._indexes:
            self.items[modality] = items = self._encode_database(modality)
            labels = self.pairs.relevance[self.database[modality]]
            centre = None if self.threshold is None else 0.0
            self._indexes[modality] = (
                HammingIndex(items, labels=labels, threshold=centre)
                if self.outputs == "codes"
                else CosineIndex(items, labels=labels)
            )
        return self._indexes[modality]

    def hard(self, outputs: Tensor) -> Tensor:
        """What is ranked: signs, or else directions of the same length as those."""
        if self.outputs == "codes":
            return torch.where(outputs > 0, 1.0, -1.0)
        return torch.nn.functional.normalize(outputs, dim=1) * self.width**0.5

    def nearest(self, modality: str, outputs: Tensor, k: int) -> np.ndarray:
        """The rows of the pairs that queries of `modality` retrieve from the other one."""
        _, ids = self.index(OTHER[modality]).search(self.hard(outputs), k)
        return self.database[OTHER[modality]][ids.cpu().numpy()]

    def score(self, modality: str, outputs: Tensor, rows: Rows, aim: int | None = None) -> Scores:
        """Of queries of `modality` against the other one. `aim` is a target class."""
        precision, recall = self._ranked(modality, outputs, self.pairs.relevance[rows])
        return Scores(
            precision, recall, None if aim is None else self._t_map(modality, outputs, aim)
        )

    def ceiling(self, modality: str, aim: int) -> float:
        """The best t-MAP among the target's own items, their centre and its lead over the rest."""
        self.index(other := OTHER[modality])
        items, wanted = self.hard(self.items[other]), self.labels(self.database[other])[:, aim]
        centre, rest = items[wanted].mean(0), items[~wanted].mean(0).nan_to_num()
        tried = self.hard(torch.stack([centre, centre - rest, *items[wanted][:_CANDIDATES]]))
        return max(self._t_map(modality, code[None], aim) for code in tried)

    def _t_map(self, modality: str, outputs: Tensor, aim: int) -> float:
        labels = np.zeros((len(outputs), len(self.pairs.classes)), bool)
        labels[:, aim] = True
        return self._ranked(modality, outputs, labels)[0]

    def _ranked(
        self, modality: str, outputs: Tensor, labels: np.ndarray
    ) -> tuple[float, list[float]]:
        index = self.index(OTHER[modality])
        if isinstance(index, CosineIndex):
            return index.scores(outputs, labels, RECALL_AT)
        return index.mean_average_precision(outputs, labels, ties="average"), []
