"""The settings of the training loop, which all methods share."""

from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import model_validator

from advfast.settings.base import AnyCase, Count, Positive, Settings, about

UNITS = ("epochs", "steps", "minutes")
BATCH_SIZE = "Samples in a batch, those of all ranks together."

Precision = Annotated[Literal["auto", "bf16", "fp32"], AnyCase]
CheckpointEvery = Annotated[float, about("Seconds between checkpoints.", ge=0, allow_inf_nan=True)]


@dataclass(frozen=True)
class Length:
    """How long to train: exactly one of the three."""

    epochs: float | None = None
    steps: int | None = None
    minutes: float | None = None

    def share(self, steps: int, epochs: float, seconds: float) -> float:
        if self.minutes:
            return min(seconds / 60 / self.minutes, 1)
        return min(steps / self.steps if self.steps else epochs / (self.epochs or 1), 1)


class LoopSettings(Settings):
    epochs: Annotated[Positive | None, about("Train for this many passes over the data.")] = None
    steps: Annotated[Count | None, about("Train for this many batches.")] = None
    minutes: Annotated[Positive | None, about("Train for this long.")] = None
    accumulate: Annotated[Count, about("Cut a batch in so many pieces, to need less memory.")] = 1
    checkpoint_every: CheckpointEvery = 60.0
    snapshots: Annotated[bool, about("Keep each epoch N as a run, in OUT/epoch-N.")] = False
    decoder: Annotated[
        Literal["auto", "pillow", "dali"], AnyCase, about("auto is DALI on a GPU, if installed.")
    ] = "auto"

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if sum(getattr(self, unit) is not None for unit in UNITS) > 1:
            raise ValueError("give only one of epochs, steps and minutes")
        return self

    def length(self, default: Length) -> Length:
        given = Length(self.epochs, self.steps, self.minutes)
        return default if given == Length() else given
