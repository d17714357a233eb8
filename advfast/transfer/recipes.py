"""The settings of a CBLA training, and the two named sets of them."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

from advfast.errors import InputError
from advfast.models.generators import NETWORKS
from advfast.ops.checks import check_eps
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

    def __post_init__(self) -> None:
        check_eps(self.eps)
        check_view_settings(self.strength, self.crop)
        for name, allowed in (
            ("loss", ("cosine", "ce", "logit")),
            ("views", ("sic", "none")),
            ("generator", tuple(NETWORKS)),
            ("predicts", ("image", "delta")),
        ):
            if (value := getattr(self, name)) not in allowed:
                raise InputError(f"{name} must be one of {', '.join(allowed)}, not {value!r}")
        for name in ("eps", "width", "batch_size", "lr"):
            if not 0 < (value := getattr(self, name)) < math.inf:
                raise InputError(f"{name} must be above 0, not {value}")
        if not 0 <= self.fade <= 1:
            raise InputError(f"fade must lie in [0, 1], not {self.fade}")
        if self.width > MAX_WIDTH:
            raise InputError(f"width may be at most {MAX_WIDTH}, not {self.width}")


RECIPES = {
    "paper": Recipe(),
    "fast": Recipe(
        eps=16 / 255,
        crop=0.3,
        width=16,
        predicts="delta",
        batch_size=2,
        lr=2e-3,
        betas=(0.9, 0.999),
        decay=True,
        fade=0.1,
    ),
}
DEFAULT_LENGTHS = {"paper": Length(epochs=15), "fast": Length(minutes=10)}


def make_recipe(name: str, changes: dict[str, Any]) -> tuple[Recipe, str]:
    """The named recipe with `changes`, and a title for tables that says what differs."""
    if name not in RECIPES:
        raise InputError(f"recipe must be one of {', '.join(RECIPES)}, not {name!r}")
    base = asdict(RECIPES[name])
    if unknown := changes.keys() - base.keys():
        raise InputError(f"unknown setting {min(unknown)!r}: there are {', '.join(base)}")
    differing = [
        f"{key}={255 * value:.3g}/255" if key == "eps" else f"{key}={value}"
        for key, value in changes.items()
        if value != base[key]
    ]
    if name == "paper" and changes.get("generator") == "resnet":
        changes = {"width": 64} | changes  # that network's published width
    title = f"{name} ({', '.join(differing)})" if differing else name
    return replace(RECIPES[name], **changes), title
