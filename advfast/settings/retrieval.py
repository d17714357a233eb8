"""The settings of the calls in `advfast.retrieval.crossmodal`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator

from advfast.settings.base import (
    AnyCase,
    CallSettings,
    Commas,
    Count,
    Fraction,
    OrNone,
    Settings,
    about,
    as_python,
    changes_to,
)
from advfast.settings.training import BATCH_SIZE, LoopSettings, Precision
from advfast.settings.transfer import Iterations

MAX_BITS = 4096

_Method = Literal["regenet", "cmla", "dacm", "pgd", "dim", "dhta"]
METHODS: tuple[str, ...] = get_args(_Method)
MODEL = "A hashing model's folder, a CLIP-like model's name or folder, or FILE.py:NAME."

AttackMethods = Commas[Annotated[_Method, AnyCase]]
_Precision = Annotated[Precision, about("auto is bf16 where the hardware has it.")]
_Labels = Annotated[Literal["given", "inferred"], AnyCase]
_LABELS = "Where the attack gets labels: inferred ones are those of the nearest items."
_MaxQueries = Annotated[Count | None, about("Attack only so many queries.")]


class PairsSettings(CallSettings):
    data: Annotated[Any, about("Image-text pairs: a CSV, .mat, .npz, folder or FILE.py:NAME.")]
    split: Annotated[str | None, about("flickr25k, nuswide or QUERY,TRAIN[,DATABASE].")] = None
    split_seed: Annotated[int, about("Seed of the split.", ge=0)] = 0


class _RunSettings(PairsSettings):
    out: Annotated[Path, about("Folder for the run. An unfinished one is resumed.")]


class HashingSettings(LoopSettings):
    """Those of `train` that a study takes too."""

    bits: Annotated[Count, about("Code length.", le=MAX_BITS)] = 32
    backbone: Annotated[str, about("A timm name, or NAME=FILE for local weights.")] = "resnet50"
    fine_tune: Annotated[bool, about("Train the backbone too.")] = False
    batch_size: Annotated[Count, about(BATCH_SIZE)] = 64
    precision: _Precision = "auto"


class TrainHashingSettings(_RunSettings, HashingSettings):
    pass


@dataclass(frozen=True)
class ReGeNetRecipe:
    """How ReGeNet is built and trained."""

    recipe: Annotated[
        Literal["fast", "paper"], AnyCase, about("Of ReGeNet: advfast's own, or the paper's.")
    ] = "fast"
    decoys: Annotated[Count, about("Classes that queries are steered to.", le=64)] = 2
    width: Annotated[Count, about("Channels of the image generator.", le=256)] = 16
    tile: Annotated[Count, about("fast: the side of the pattern that repeats.", ge=2)] = 48
    window: Annotated[OrNone[Count], about("fast: train on parts of this side, or none.")] = 128
    label_network: Annotated[bool, about("paper: guide the generators by a decoy label.")] = True
    gcn: Annotated[bool, about("paper: train with the GCN, which needs the label network.")] = True
    depth: Annotated[Count, about("paper: the image generator's residual blocks.", le=32)] = 2
    gamma: Annotated[float, about("paper: γ, a weight in the loss.", ge=0)] = 1.0
    phi: Annotated[float, about("paper: φ, a weight in the loss.", ge=0)] = 0.01
    batch_size: Annotated[Count, about(BATCH_SIZE, le=65_536)] = 8


ReGeNetChanges = changes_to(ReGeNetRecipe)


class NewBudget(Settings):
    eps: Fraction | None
    words: Count | None


class _ThreatSettings(Settings):
    """What is attacked, and what the attack may do."""

    eps: Annotated[Fraction, about("Largest change of a pixel or an image feature.")] = 8 / 255
    text_eps: Annotated[Fraction, about("Largest change of a text vector's entry.")] = 0.05
    words: Annotated[
        Count | None, about("Instead, change at most so many words: 3 for strings and tokens.")
    ] = None
    modalities: Annotated[
        Commas[Annotated[Literal["image", "text"], AnyCase]], about("The queries to attack.")
    ] = ["image", "text"]
    target: Annotated[
        str | int | None, BeforeValidator(as_python), about("Steer the queries to this label.")
    ] = None
    outputs: Annotated[
        Annotated[Literal["codes", "embeddings"], AnyCase] | None,
        about("Rank the model's outputs by their signs, or by cosine."),
    ] = None
    threshold: Annotated[float | None, about("A bit is set above this. [default: 0]")] = None
    precision: _Precision = "auto"


class _RowSettings(_ThreatSettings):
    query_labels: Annotated[Commas[_Labels], about(_LABELS)] = ["given", "inferred"]
    iterations: Annotated[Commas[Iterations], about("Counts at which baselines are scored.")] = [
        1, 10, 100,
    ]  # fmt: skip
    max_queries: _MaxQueries = None


class _VictimSettings(Settings):
    victims: Annotated[Commas[Any] | None, about("Other models that score the queries.")] = None


class _ReGeNetSettings(LoopSettings, ReGeNetChanges):  # type: ignore[valid-type, misc]
    pass


class QuerySettings(_ReGeNetSettings, _RowSettings):
    """Those of `attack` that a study takes too."""


class AttackQueriesSettings(_RunSettings, QuerySettings, _VictimSettings):
    generator: Annotated[Path | None, about("Use this earlier run's ReGeNet.")] = None


class TrainReGeNetSettings(_RunSettings, _ReGeNetSettings, _ThreatSettings):
    model: Annotated[Any, about(f"What ReGeNet attacks. {MODEL}")] = None


class TrainRetrievalSettings(TrainReGeNetSettings, TrainHashingSettings):
    """Those of either kind of training."""


class EvaluateQueriesSettings(PairsSettings, _RowSettings, _VictimSettings):
    out: Annotated[Path | None, about("A new folder for the results and the queries.")] = None


class GenerateQueriesSettings(PairsSettings, _ThreatSettings):
    out: Annotated[Path, about("A new folder for the queries.")]
    query_labels: Annotated[_Labels, about(_LABELS)] = "given"
    iterations: Annotated[Iterations, about("Of an iterative method.")] = 100
    max_queries: _MaxQueries = None
    all_rows: Annotated[bool, about("Attack every row, and not only the queries.")] = False
