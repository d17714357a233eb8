"""How often a generator that was just trained fools its own surrogate."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from advfast.data.loader import in_order
from advfast.data.sources import ImageSource
from advfast.models.ensemble import Surrogate
from advfast.ops.quantise import as_floats, quantise
from advfast.ops.seeds import seeded
from advfast.transfer.generator.model import Generator

_BATCH = 8


@dataclass(frozen=True)
class WhiteBox:
    """`total` leaves out the images that the surrogate took for the target when they were clean."""

    hits: int
    total: int
    eps: float
    held_back: bool

    @property
    def too_low(self) -> bool:
        return 2 * self.hits < max(self.total, 1)

    def __str__(self) -> str:
        if not self.total:
            return "no white-box rate: the surrogate already takes each image tried for the target"
        images = "held-back images" if self.held_back else "training images (too few to hold back)"
        rate = f"{self.hits / self.total:.0%}, {self.hits} of {self.total} {images}"
        line = f"white-box rate at eps {255 * self.eps:.3g}/255: {rate}"
        return line + self.too_low * (
            "\nThat is too low to draw a conclusion from: a victim that resists this attack may"
            " still not be robust. Train for longer, or test the surrogate with `advfast audit`."
        )


@torch.no_grad()
def white_box_rate(
    generator: Generator,
    surrogate: Surrogate,
    targets: Sequence[int | None],
    images: ImageSource,
    eps: float,
    held_back: bool,
) -> WhiteBox:
    """Several targets take turns. Without one, a success is any change of the prediction."""
    device, hits, total = next(generator.parameters()).device, 0, 0
    with warnings.catch_warnings(action="ignore"):  # an unreadable image only does not count
        batches = list(images.batches(in_order(len(images), _BATCH), surrogate.shape, skip=True))
    tensor = partial(torch.tensor, device=device)
    with seeded(0, device):
        for places, pixels in batches:
            clean, slots = as_floats(pixels.to(device)), tensor(places) % len(targets)
            made = quantise(generator(clean, eps, slots=slots), clean, eps) / 255
            before, after = (surrogate(x).argmax(1) for x in (clean, made))
            counted: Tensor = torch.ones_like(before, dtype=torch.bool)
            won = after != before
            if None not in targets:
                counted, won = before != tensor(targets)[slots], after == tensor(targets)[slots]
            hits, total = hits + int((won & counted).sum()), total + int(counted.sum())
    return WhiteBox(hits, total, eps, held_back)
