"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer


def option(help: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=help, **more)


def given(**values: Any) -> dict[str, Any]:
    """The options that the user set, so that the library's defaults hold for the rest."""
    return {name: value for name, value in values.items() if value is not None}


Data = Annotated[Path, option("Folder of images.")]
Eps = Annotated[str, option("Largest change of a pixel, with images in [0, 1].")]
BatchSize = Annotated[
    int | None, option("Samples in a batch. In training, those of all ranks together.")
]
Device = Annotated[str | None, option("cpu, cuda, cuda:1, ... [default: a GPU if there is one]")]
Epochs = Annotated[float | None, option("Train for this many passes over the data.")]
Steps = Annotated[int | None, option("Train for this many batches.")]
Minutes = Annotated[float | None, option("Train for this long.")]
Seed = Annotated[int, option("Seed of every random draw.")]
Precision = Annotated[
    str, option("bf16, fp32, or auto: bf16 where the hardware has it. `train` also takes fp16.")
]
Accumulate = Annotated[int, option("Work through a batch in so many pieces, to need less memory.")]
CheckpointEvery = Annotated[float | None, option("Seconds between checkpoints. [default: 60]")]
Snapshots = Annotated[bool, option("Keep each epoch N as a run, in OUT/epoch-N.", "--snapshots")]
Decoder = Annotated[str, option("pillow, dali, or auto: DALI on a GPU where it is installed.")]
Json = Annotated[bool, option("Print JSON.", "--json")]
