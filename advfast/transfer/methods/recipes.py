"""The settings of a training, and the two named sets of them for each method."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

from advfast.errors import InputError
from advfast.ops.checks import MAX_SIDE, check_eps
from advfast.ops.sample_views import DEFAULT_STRENGTH, check_view_settings
from advfast.training.loop import Length

MAX_WIDTH = 256


@dataclass(frozen=True)
class Recipe:
    eps: float = 10 / 255
    loss: str = "cosine"
    views: str = "sic"
    strength: float = DEFAULT_STRENGTH
    crop: float | None = None
    generator: str = "unet"
    width: int = 32
    predicts: str = "image"
    batch_size: int = 16
    lr: float = 5e-4
    betas: tuple[float, float] = (0.5, 0.999)
    decay: bool = False
    fade: float = 1.0  # the contrast of the training images at the start
    sigma: float | None = 2.0
    dropout: float = 0.5  # in the ResNet generator
    tile: int | None = None  # the side of a pattern that repeats; None is the image's
    window: int | None = None  # the side of the parts of images that training sees; None is all

    def __post_init__(self) -> None:
        check_eps(self.eps)
        check_view_settings(self.strength, self.crop)
        for name, allowed in (
            ("loss", ("cosine", "ce", "logit")),
            ("views", ("sic", "none")),
            ("generator", ("unet", "resnet", "shallow", "none")),
            ("predicts", ("image", "scaled", "delta", "tile")),
        ):
            if (value := getattr(self, name)) not in allowed:
                raise InputError(f"{name} must be one of {', '.join(allowed)}, not {value!r}")
        for name in ("eps", "width", "batch_size", "lr"):
            if not 0 < (value := getattr(self, name)) < math.inf:
                raise InputError(f"{name} must be above 0, not {value}")
        if not 0 <= self.fade <= 1:
            raise InputError(f"fade must lie in [0, 1], not {self.fade}")
        if self.generator == "none" and self.predicts not in ("delta", "tile"):
            raise InputError("a generator with no network is the method `pattern`")
        if self.width > MAX_WIDTH:
            raise InputError(f"width may be at most {MAX_WIDTH}, not {self.width}")
        for name in ("tile", "window"):
            if (value := getattr(self, name)) is not None and not 8 <= value <= MAX_SIDE:
                raise InputError(f"{name} must be 8 to {MAX_SIDE} pixels, not {value}")

    def record(self) -> dict[str, Any]:
        """As stored. Studies name their runs by it, so unused sizes stay out."""
        return {k: v for k, v in asdict(self).items() if v or k not in ("tile", "window")}


_FAST = Recipe(
    eps=16 / 255,
    strength=0.5,
    crop=0.4,
    generator="shallow",
    width=16,
    predicts="tile",
    batch_size=2,
    lr=5e-3,
    betas=(0.9, 0.99),
    decay=True,
    fade=0.1,
    sigma=None,
    tile=112,
    window=128,
)
_CDA = Recipe(generator="resnet", width=64, lr=2e-4, sigma=None)
_TTP = replace(_CDA, sigma=1.0, strength=1.0, crop=0.08)

RECIPES = {
    "cbla": {"paper": Recipe(), "fast": _FAST},
    "gap": {"paper": replace(_CDA, predicts="scaled", dropout=0.0), "fast": _FAST},
    "cda": {"paper": _CDA, "fast": _FAST},
    "ttp": {"paper": _TTP, "fast": _FAST},
    "m3d": {"paper": _TTP, "fast": _FAST},
    "pattern": {
        "paper": Recipe(generator="none", predicts="delta", decay=True),
        "fast": replace(_FAST, generator="none"),
    },
}
SCALED = ("batch_size", "width")  # what `fast` fits to the length and the device, unless given
DEFAULT_LENGTHS = {"paper": Length(epochs=15), "fast": Length(minutes=10)}
_NO_VIEWS = ("loss", "views", "strength", "crop")
_UNUSED = {
    "gap": _NO_VIEWS,
    "cda": _NO_VIEWS,
    "ttp": ("loss", "views"),
    "m3d": ("loss", "views"),
    "pattern": ("generator", "width", "lr", "betas", "dropout"),
}


def make_recipe(method: str, name: str, changes: dict[str, Any]) -> tuple[Recipe, str]:
    """The method's named recipe with `changes`, and a title for tables that says what differs."""
    if method not in RECIPES:
        raise InputError(f"method must be one of {', '.join(RECIPES)}, not {method!r}")
    if name not in RECIPES[method]:
        raise InputError(f"recipe must be one of {', '.join(RECIPES[method])}, not {name!r}")
    recipe = RECIPES[method][name]
    base = {k: v for k, v in asdict(recipe).items() if k not in _UNUSED.get(method, ())}
    if unknown := changes.keys() - base.keys():
        raise InputError(f"unknown setting {min(unknown)!r}: {method} has {', '.join(base)}")
    if changes.get("predicts", recipe.predicts) != "tile":
        if changes.get("window") or changes.get("tile"):
            raise InputError('tile and window are for predicts="tile"')
        recipe = replace(recipe, tile=None, window=None)
    differing = [
        f"{key}={255 * value:.3g}/255" if key == "eps" else f"{key}={value}"
        for key, value in changes.items()
        if value != base[key] or (name == "fast" and key in SCALED)
    ]
    if name == "paper" and "generator" in changes:  # each network has its published width
        changes = {"width": 64 if changes["generator"] == "resnet" else 32} | changes
    title = f"{name} ({', '.join(differing)})" if differing else name
    return replace(recipe, **changes), title
