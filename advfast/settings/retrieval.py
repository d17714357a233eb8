"""The settings of `train` and `attack` in `advfast.retrieval.crossmodal`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from advfast.settings.base import (
    AnyCase,
    CallSettings,
    Commas,
    Count,
    Fraction,
    about,
    changes_to,
)
from advfast.settings.training import BATCH_SIZE, LoopSettings, Precision
from advfast.settings.transfer import Iterations

MAX_BITS = 4096

AttackMethods = Commas[Annotated[Literal["regenet", "cmla", "dacm", "pgd"], AnyCase]]
_Precision = Annotated[Precision, about("auto is bf16 where the hardware has it.")]


class _PairsSettings(CallSettings):
    data: Annotated[Any, about("Image-text pairs: a CSV, a .mat or .npz file, or a folder.")]
    out: Annotated[Path, about("Folder for the run. An unfinished one is resumed.")]


class HashingSettings(LoopSettings):
    """Those of `train` that a study takes too."""

    bits: Annotated[Count, about("Code length.", le=MAX_BITS)] = 32
    backbone: Annotated[str, about("A timm name, or NAME=FILE for local weights.")] = "resnet50"
    fine_tune: Annotated[bool, about("Train the backbone too.")] = False
    batch_size: Annotated[Count, about(BATCH_SIZE)] = 64
    precision: _Precision = "auto"


class TrainHashingSettings(_PairsSettings, HashingSettings):
    split: Annotated[str | None, about("flickr25k, nuswide or QUERY,TRAIN[,DATABASE].")] = None
    split_seed: Annotated[int, about("Seed of the split.", ge=0)] = 0


@dataclass(frozen=True)
class ReGeNetRecipe:
    """How ReGeNet is built and trained."""

    label_network: Annotated[bool, about("Guide the generators by a decoy label.")] = True
    gcn: Annotated[bool, about("Train with the GCN, which needs the label network.")] = True
    decoys: Annotated[Count, about("Classes that queries are steered to.", le=64)] = 2
    width: Annotated[Count, about("Channels of the image generator.", le=256)] = 32
    depth: Annotated[Count, about("Its residual blocks.", le=32)] = 2
    gamma: Annotated[float, about("The paper's γ, a weight in the loss.", ge=0)] = 1.0
    phi: Annotated[float, about("The paper's φ, a weight in the loss.", ge=0)] = 0.01
    batch_size: Annotated[Count, about(BATCH_SIZE, le=65_536)] = 8


ReGeNetChanges = changes_to(ReGeNetRecipe)


class QuerySettings(LoopSettings, ReGeNetChanges):  # type: ignore[valid-type, misc]
    """Those of `attack` that a study takes too."""

    eps: Annotated[Fraction, about("Largest change of a pixel or an image feature.")] = 8 / 255
    text_eps: Annotated[Fraction, about("Largest change of a text's entry.")] = 0.05
    words: Annotated[Count | None, about("Instead, add or remove at most so many words.")] = None
    modalities: Annotated[
        Commas[Annotated[Literal["image", "text"], AnyCase]], about("The queries to attack.")
    ] = ["image", "text"]
    query_labels: Annotated[
        Commas[Annotated[Literal["given", "inferred"], AnyCase]],
        about("Where the attack gets labels: inferred ones are those of the nearest items."),
    ] = ["given", "inferred"]
    iterations: Annotated[Commas[Iterations], about("Counts at which baselines are scored.")] = [
        1, 10, 100,
    ]  # fmt: skip
    max_queries: Annotated[Count | None, about("Attack only so many queries.")] = None
    threshold: Annotated[float | None, about("A bit is set above this. [default: 0]")] = None
    precision: _Precision = "auto"


class AttackQueriesSettings(_PairsSettings, QuerySettings):
    generator: Annotated[Path | None, about("Use this earlier run's ReGeNet.")] = None
