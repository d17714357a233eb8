"""The one training loop. A method brings its networks, optimisers and losses."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from advfast.errors import InputError
from advfast.training.progress import progress

_REPORT_SECONDS = 2  # reading a loss waits for the GPU, so it is not done at every step


@dataclass(frozen=True)
class Length:
    """How long to train: exactly one of the three."""

    epochs: float | None = None
    steps: int | None = None
    minutes: float | None = None

    def __post_init__(self) -> None:
        given = {name: value for name, value in vars(self).items() if value is not None}
        if len(given) != 1:
            raise InputError("give only one of epochs, steps and minutes")
        for name, value in given.items():
            if not 0 < value < math.inf:
                raise InputError(f"{name} must be above 0, not {value}")

    @classmethod
    def of(
        cls, epochs: float | None, steps: int | None, minutes: float | None, default: "Length"
    ) -> "Length":
        return default if epochs is steps is minutes is None else cls(epochs, steps, minutes)

    def share(self, steps: int, epochs: float, seconds: float) -> float:
        if self.minutes:
            return min(seconds / 60 / self.minutes, 1)
        return min(steps / self.steps if self.steps else epochs / (self.epochs or 1), 1)


class Method(Protocol):
    optimizers: Sequence[Optimizer]

    def losses(self, batch: Any, done: float) -> Iterator[tuple[str, Tensor, Optimizer]]:
        """Yield (name, loss, optimiser). Each update is made before the next loss is asked for.

        `done` is the share of the training that is over.
        """

    def rate(self, done: float) -> float:
        """The factor on the learning rates."""


def cosine_decay(done: float) -> float:
    return (1 + math.cos(math.pi * done)) / 2


def faded(images: Tensor, start: float, done: float) -> Tensor:
    """Images whose contrast grows from `start` to full over the first 80% of the training.

    On faint images a perturbation soon forms large shapes; on full ones it settles on a texture.
    """
    contrast = start + (1 - start) * done / 0.8
    return images if contrast >= 1 else 0.5 + contrast * (images - 0.5)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch for the block, and give the caller's random state back after it."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        yield


def step(method: Method, batch: Any, done: float = 1.0) -> dict[str, Tensor]:
    """Make the method's updates for one batch, and return its losses."""
    losses = {}
    for name, loss, optimizer in method.losses(batch, done):
        optimizer.zero_grad()
        loss.backward(inputs=[p for group in optimizer.param_groups for p in group["params"]])
        optimizer.step()
        losses[name] = loss.detach()
    return losses


@torch.enable_grad()
def fit(
    method: Method,
    batches: Iterable[Any],
    length: Length,
    *,
    batch_size: int,
    samples: int,
    log: Callable[[dict[str, float]], None],
    show_progress: bool = True,
) -> None:
    """Train on `batches`, which hold `batch_size` of the `samples` each, and log mean losses."""
    groups = [group for optimizer in method.optimizers for group in optimizer.param_groups]
    rates = [group["lr"] for group in groups]
    recent: list[dict[str, Tensor]] = []
    start, done, reported = time.monotonic(), 0.0, 0.0
    with progress("training", show_progress) as update:
        for steps, batch in enumerate(batches, 1):
            for group, rate in zip(groups, rates, strict=True):
                group["lr"] = rate * method.rate(done)
            recent.append(step(method, batch, done))
            seconds = time.monotonic() - start
            done = length.share(steps, steps * batch_size / samples, seconds)
            if done == 1 or seconds - reported >= _REPORT_SECONDS:
                means = _means(recent, steps)
                log({"step": steps, "samples": steps * batch_size, "seconds": seconds} | means)
                losses = "  ".join(f"{name} {mean:.3f}" for name, mean in means.items())
                update(done, f"step {steps}  {losses}  {steps * batch_size / seconds:.1f}/s")
                recent, reported = [], seconds
            if done == 1:
                return


def _means(recent: list[dict[str, Tensor]], steps: int) -> dict[str, float]:
    means = {name: torch.stack([row[name] for row in recent]).mean().item() for name in recent[0]}
    for name, mean in means.items():
        if not math.isfinite(mean):
            raise FloatingPointError(f"the {name} is {mean} by step {steps}: try a lower rate")
    return means
