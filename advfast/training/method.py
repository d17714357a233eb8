"""What the training loop needs of a method."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

Progress = float | Tensor
"""The share of the training that is over. On a GPU it is a tensor that changes in place."""
Updates = Iterator[tuple[str, Tensor, Optimizer]]


class Method:
    """Networks, fused optimisers, and either `loss` or, for several updates a step, `losses`.

    A GPU records one step and replays it, without running its Python again. So a step computes
    on the device with whatever changes: it does not branch on `progress`, read a tensor's values,
    or make a tensor from Python's. One that does is noticed, and runs unrecorded, with a warning.
    """

    optimizers: Sequence[Optimizer]
    scaler: GradScaler | None = None  # for fp16
    compiles: tuple[str, ...] = ("loss",)  # the functions that go through torch.compile on a GPU

    def loss(self, batch: Any, progress: Progress) -> Tensor:
        raise NotImplementedError

    def losses(self, batch: Any, progress: Progress) -> Updates:
        """Yield (name, loss, optimiser). Each update is made before the next loss is asked for.

        `batch` may be one rank's part or one piece of it, so a loss is a mean over its samples,
        and calls must not be counted.
        """
        yield "loss", self.loss(batch, progress), self.optimizers[0]

    def rate(self, progress: float) -> float:
        """The factor on the learning rates."""
        return 1.0

    def phase(self, progress: float) -> Hashable:
        """Called before every step. It may set attributes that decide the step's shapes and
        branches, and returns them: a GPU compiles and records anew whenever they change.
        """
        return None


def ramp(progress: Progress, start: float, end: float) -> Progress:
    """0 until `start`, 1 from `end` on, and a straight line between them."""
    share = (progress - start) / (end - start)
    return share.clamp(0, 1) if isinstance(share, Tensor) else min(max(share, 0.0), 1.0)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
