"""The settings of `train`, `evaluate`, `generate` and `export` in `advfast.transfer`."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from advfast.settings.base import (
    AnyCase,
    CallSettings,
    Commas,
    Count,
    Eps,
    OrCode,
    OrNone,
    Pair,
    Positive,
    Settings,
    about,
    changes_to,
)
from advfast.settings.training import BATCH_SIZE, LoopSettings, Precision

DEFAULT_EPS = 16 / 255
MAX_ITERATIONS = 100_000
MODEL = "timm or Hugging Face name, NAME=WEIGHTS, FILE.py:FUNCTION, TorchScript or .pt2 file"
TARGET = "Class index, wnid or name; none for an untargeted attack."
_PREPROCESSING = "A model may end in @size=24x32@mean=0.5@std=0.2,0.2,0.3."
_EPS = "Largest change of a pixel, with images in [0, 1]."
_DATA = "A folder of images or an .npz; in Python also a Dataset, a DataLoader or tensors."
_NETWORK = "The network, as FILE.py:NAME, of a run that was trained with your own."

Fit = Annotated[
    Literal["crop", "resize", "none"] | None,
    AnyCase,
    about("How images get a model's size. [default: crop for a folder, else resize]"),
]
Iterations = Annotated[Count, Field(le=MAX_ITERATIONS)]
FOR_TILES = ("tile", "window", "tile_lr", "chroma", "erase", "photo_start")
_Share = Annotated[float, Field(ge=0, le=1)]
_Beta = Annotated[float, Field(ge=0, lt=1)]
_Side = Annotated[int, Field(ge=8)]


@dataclass(frozen=True)
class Recipe:
    """How a generator is built and trained. A stored run that lacks a setting has its default."""

    eps: Annotated[Eps, about("Budget in training, such as 10/255.")] = 10 / 255
    loss: Annotated[
        Literal["cosine", "ce", "logit"],
        AnyCase,
        OrCode,
        about("Of cbla; or your own, FILE.py:NAME."),
    ] = "cosine"
    views: Annotated[
        Literal["sic", "zoom", "none"], AnyCase, about("sic is three views, and zoom one.")
    ] = "sic"
    strength: Annotated[float, about("Of the colour jitter; 1 is TTP's.", ge=0, le=1.25)] = 0.25
    crop: Annotated[
        OrNone[Annotated[Positive, Field(le=1)]], about("Least area that a view keeps, or none.")
    ] = None
    fade: Annotated[_Share, about("Contrast of the images as training starts.")] = 1.0
    generator: Annotated[
        Literal["unet", "resnet", "shallow", "none"],
        AnyCase,
        OrCode,
        about("The generator's network; or your own, FILE.py:NAME."),
    ] = "unet"
    width: Annotated[Count, about("Channels in its first layer.", le=256)] = 32
    predicts: Annotated[
        Literal["image", "residual", "scaled", "delta", "tile", "perturbation"],
        AnyCase,
        about("What the generator outputs."),
    ] = "image"
    batch_size: Annotated[Count, about(BATCH_SIZE)] = 16
    lr: Annotated[Positive, about("Learning rate.")] = 5e-4
    betas: Annotated[Pair[_Beta], about("Adam's two, such as 0.5,0.999.")] = (0.5, 0.999)
    decay: Annotated[bool, about("Lower the learning rate along a cosine.")] = False
    sigma: Annotated[OrNone[Positive], about("Of the 3×3 smoothing, or none.")] = 2.0
    dropout: Annotated[_Share, about("In the resnet generator.")] = 0.5
    tile: Annotated[OrNone[_Side], about("Side of the pattern; none is the image's.")] = None
    window: Annotated[OrNone[_Side], about("Side of the part that a step sees, or none.")] = None
    tile_lr: Annotated[Positive, about("Learning rate of a tile.")] = 0.07
    chroma: Annotated[_Share, about("A tile's steps in colour, beside those in brightness.")] = 0.5
    erase: Annotated[bool, about("Beside a tile, learn to erase the image's texture.")] = False
    photo_start: Annotated[
        bool, about("Start a tile from the training image that is most like its target.")
    ] = False

    def record(self) -> dict[str, Any]:
        """As stored. Studies name their runs by it, so what is unused stays out."""
        unused = {key for key in FOR_TILES if getattr(self, key) == getattr(Recipe, key)}
        return {key: value for key, value in asdict(self).items() if key not in unused}


RecipeChanges = changes_to(Recipe)


class MethodSettings(LoopSettings, RecipeChanges):  # type: ignore[valid-type, misc]
    """Those of `train` that a study gives to each method."""

    recipe: Annotated[
        Literal["paper", "fast"], AnyCase, about("fast runs 10 minutes, and paper 15 epochs.")
    ] = "fast"
    target_data: Annotated[
        Any, about("Images of the target class: for ttp and m3d, or to start fast from.")
    ] = None
    fit: Fit = None
    max_images: Annotated[Count | None, about("Train on a seeded subset of this size.")] = None
    precision: Annotated[
        Literal["auto", "bf16", "fp16", "fp32"], AnyCase, about("auto is the device's fastest.")
    ] = "auto"


class TrainSettings(CallSettings, MethodSettings):
    data: Annotated[Any, about(_DATA)]
    target: Annotated[Any, about(f"{TARGET} Several, by commas, share one generator.")]
    out: Annotated[Path, about("Folder for the run. An unfinished one is resumed.")]
    surrogate: Annotated[Any, about(f"A {MODEL}; or several, by commas. {_PREPROCESSING}")] = (
        "resnet50"
    )


class ImageSettings(Settings):
    """The images to attack."""

    data: Annotated[Any, about(_DATA)]
    fit: Fit = None
    labels: Annotated[Any, about("Label file. [default: the CSV in the data]")] = None
    skip_unreadable: Annotated[bool, about("Leave out images that cannot be read.")] = False
    batch_size: Annotated[Count | None, about("Images in a batch.")] = None


class AttackSettings(CallSettings):
    """What makes an attack of a run or a name."""

    target: Annotated[
        Any, about(f"Among a run's targets, or for methods that need no training. {TARGET}")
    ] = None
    targets: Annotated[
        Any,
        about("A target for each image: a column such as TargetClass; in Python also a tensor."),
    ] = None
    generator: Annotated[Any, about(_NETWORK)] = None
    surrogate: Annotated[
        Any,
        about(
            "For the iterative attacks. [default: the first run's, resnet50 or the first victim]"
        ),
    ] = None
    iterations: Annotated[
        Iterations | None,
        about("[default: 300; 900 for s4st, 100 for pgd and apgd, 5000 for square]"),
    ] = None


class ScoringSettings(ImageSettings):
    """Those of `evaluate` that a study takes too."""

    victims: Annotated[Any, about(f"Separated by commas, each a {MODEL}. {_PREPROCESSING}")]
    eps: Annotated[Commas[Eps], about(f"{_EPS} Or several, by commas.")] = [DEFAULT_EPS]
    defences: Annotated[
        Any, about("Any of jpeg,jpeg=50,bit-red,fd,rp,nrp=FILE,FILE.py:FUNCTION.")
    ] = ()
    adapt: Annotated[bool, about("Let the iterative attacks go through the defences.")] = False
    quality: Annotated[bool, about("Add SSIM, LPIPS and L2.")] = False
    max_images: Annotated[Count | None, about("Score a seeded subset of this size.")] = None
    check_accuracy: Annotated[
        bool, about("Refuse a victim that is near chance, or fits other labels or preprocessing.")
    ] = True
    precision: Annotated[Precision, about("Of the victims; bf16 is faster.")] = "fp32"


class EvaluateSettings(AttackSettings, ScoringSettings):
    saved: Annotated[
        Any, about("Images that generate wrote for the run; or NAME=PATH for another tool's.")
    ] = None
    out: Annotated[Path | None, about("Keep the results in this folder, for a report.")] = None


class GenerateSettings(AttackSettings, ImageSettings):
    out: Annotated[Path, about("Folder for the PNG files. An unfinished one is resumed.")]
    eps: Annotated[Eps, about(_EPS)] = DEFAULT_EPS
    clean_out: Annotated[Path | None, about("Also save the preprocessed images here.")] = None


class ExportSettings(Settings):
    eps: Annotated[Eps, about(_EPS)] = DEFAULT_EPS
    size: Annotated[
        Pair[_Side] | None, about("Side of its images, or HEIGHT,WIDTH. [default: the run's]")
    ] = None
    target: Annotated[Any, about("One of the run's targets, if it has several.")] = None
    generator: Annotated[Any, about(_NETWORK)] = None
