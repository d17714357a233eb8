"""One pass over the images: every victim's prediction behind every defence."""

import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from advfast.data.loader import default_batch_size, in_order
from advfast.data.sources import ImageSource
from advfast.errors import InputError
from advfast.models.classifier import FrozenClassifier
from advfast.models.outputs import check_finite
from advfast.ops.pieces import Pieces
from advfast.ops.precision import ieee_fp32
from advfast.ops.quantise import as_floats
from advfast.ops.seeds import seed_all, seeded
from advfast.pictures import png_base64
from advfast.shapes import Shape
from advfast.training import ranks
from advfast.training.progress import progress_bar
from advfast.transfer.defences import Defence
from advfast.transfer.evaluation.quality import MEASURES, Quality
from advfast.transfer.evaluation.sanity import check_against_plain

Make = Callable[[Sequence[int], Tensor], Tensor]
"""From a batch's indices and its clean images to the images to score, all in [0, 1]."""


@dataclass
class Pass:
    """What one pass found. `predictions` is (defences, victims, images)."""

    rows: list[int]  # the images that could be read
    predictions: Tensor
    quality: dict[str, float] | None = None
    seconds: float = 0.0  # to make one image
    first: list[str] = field(default_factory=list)  # the first image, clean and as scored


@dataclass(frozen=True)
class Predictor:
    source: ImageSource
    victims: dict[str, FrozenClassifier]
    quality: Quality | None
    device: torch.device
    batch_size: int | None
    skip_unreadable: bool
    seed: int
    progress: bool

    def run(self, title: str, shape: Shape, make: Make | None, defences: list[Defence]) -> Pass:
        """Each rank takes a stretch of whole batches, so the number of ranks changes no result."""
        weights = [model.fingerprint for model in self.victims.values()]
        task = [title, shape, len(self.source), self.batch_size, weights, len(defences)]
        ranks.check_same("attacks, victims or images", task)
        with ranks.together():
            own = self._part(title, shape, make, defences)
        parts = [part for part in ranks.gather(own) if part["rows"]]
        if not parts:
            raise InputError(f"none of the images in {self.source.name} can be read")
        rows, predictions, measures = (
            [item for part in parts for item in part[key]]
            for key in ("rows", "predictions", "measures")
        )
        means = torch.tensor(measures).double().mean(0).tolist() if measures else None
        quality = dict(zip(MEASURES, means, strict=True)) if means else None
        # A rank's first batch also pays for tracing the network.
        timed = [x for part in parts for x in part["seconds"][1:] or part["seconds"]]
        seconds = sum(spent for spent, _ in timed) / sum(count for _, count in timed)
        by_image = torch.tensor(predictions).view(len(rows), len(defences), -1)
        return Pass(rows, by_image.movedim(0, 2), quality, seconds, parts[0]["first"])

    @torch.no_grad()
    def _part(
        self, title: str, shape: Shape, make: Make | None, defences: list[Defence]
    ) -> dict[str, Any]:
        """This rank's images, as plain lists."""
        own: dict[str, Any] = {"rows": [], "predictions": [], "measures": [], "first": []}
        own["seconds"] = []
        count = self.batch_size or default_batch_size(self.device, shape)
        batches = in_order(len(self.source), count)
        batches = batches[ranks.part(len(batches))]

        def score(batch: Sequence[int], stored: Tensor, piece: slice) -> dict[str, Any]:
            rows, clean = batch[piece], as_floats(stored[piece].to(self.device))
            start = time.perf_counter()
            images = make(rows, clean) if make else clean
            seconds = time.perf_counter() - start  # `quantise` has waited for the device
            # What a snapshot gets wrong may show only once it has seen other images.
            compare = not own["rows"] or rows[-1] == batches[-1][-1]
            predictions = self._predict(images, defences, rows[0], compare)
            measures = self.quality(images, clean).tolist() if self.quality and make else []
            first = [] if own["rows"] else [png_base64(clean[0]), png_base64(images[0])]
            found = {"rows": rows, "predictions": predictions, "measures": measures}
            return found | {"seconds": [[seconds, len(rows)]], "first": first}

        pieces = Pieces()
        with (
            progress_bar(f"scoring {title}", self.progress) as update,
            seeded(self.seed, self.device),
        ):
            for batch, clean in self.source.batches(batches, shape, skip=self.skip_unreadable):
                for found in pieces(partial(score, batch, clean), len(batch)):
                    for key, items in found.items():
                        own[key] += items
                update((batch[-1] + 1) / batches[-1].stop, f"{len(self.source)} images")
        return own

    @ieee_fp32()
    def _predict(
        self, images: Tensor, defences: list[Defence], start: int, compare: bool
    ) -> list[int]:
        """By image, defence and victim, fetched from the device at once."""
        # A random victim's draws follow from the batch, and are not those that an attack has seen.
        seed, found = zlib.crc32(f"{self.seed} {start}".encode()), []
        for defence in defences:
            defended = defence(images)
            for model in self.victims.values():
                seed_all(seed, self.device)
                found.append(logits := model(defended).float())
                if compare and defence is defences[0]:
                    check_against_plain(model, defended, logits)
        every = torch.stack(found).unflatten(0, (len(defences), -1))
        classes = every.argmax(3).where(every.amax(3).isfinite(), -1).cpu()
        if (classes < 0).any():  # argmax would have called that a class
            for name, own in zip(self.victims, every.unbind(1), strict=True):
                check_finite(name, own.flatten(0, 1))
        return classes.movedim(2, 0).flatten().tolist()
