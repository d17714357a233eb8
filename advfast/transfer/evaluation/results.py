"""What an evaluation found."""

from dataclasses import asdict, dataclass, field
from statistics import fmean
from typing import Any

from scipy.stats import binomtest

from advfast.models.preprocessing import Preprocessing


@dataclass(frozen=True)
class Rate:
    hits: int
    total: int

    @property
    def value(self) -> float:
        return self.hits / self.total

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% Wilson interval."""
        low, high = binomtest(self.hits, self.total).proportion_ci(method="wilson")
        return float(low), float(high)

    def as_dict(self) -> dict[str, Any]:
        return vars(self) | {"value": self.value, "interval": self.interval}


def _as_dict(preprocessing: Preprocessing | None) -> dict[str, Any] | None:
    return asdict(preprocessing) if preprocessing else None


@dataclass(frozen=True)
class VictimResult:
    name: str
    white_box: bool
    clean_accuracy: Rate | None  # under the defence; None where the images have no labels
    asr: Rate  # untargeted, the share that is misclassified
    accuracy: Rate | None  # under attack
    # A character an image: 1 for a success, 0 for a failure and - where it does not count.
    outcomes: str = field(repr=False)
    preprocessing: Preprocessing | None = None  # None where a stored result does not say
    too_weak: str | None = None  # why the attack's failure says nothing of this victim

    def as_dict(self) -> dict[str, Any]:
        rates = {name: getattr(self, name) for name in ("clean_accuracy", "asr", "accuracy")}
        described = {name: rate and rate.as_dict() for name, rate in rates.items()}
        own = {"name": self.name, "white_box": self.white_box, "too_weak": self.too_weak}
        return own | {"preprocessing": _as_dict(self.preprocessing)} | described


@dataclass(frozen=True)
class Example:
    """Base64 PNG files, and what a victim took them for."""

    clean: str
    adversarial: str
    victim: str
    before: str
    after: str


@dataclass(frozen=True)
class Evaluation:
    """One attack at one budget, before one defence."""

    run: str
    method: str
    recipe: str
    surrogate: str
    target: int | str | None  # a text stands for a target for each image
    target_name: str
    eps: float
    victims: list[VictimResult]
    seed: int
    training_set: str
    length: tuple[float, str] | None
    data: str
    images: str  # a digest of their content and labels: equal where results can be paired
    precision: str
    defence: str
    adapted: bool
    quality: dict[str, float] | None
    seconds_per_image: float | None = field(compare=False)  # to make it; None for saved ones
    example: Example | None = field(compare=False, repr=False)
    surrogate_preprocessing: Preprocessing | None = None
    training_images: int = 0  # those of the scored images that the run was trained on
    fit: str = "crop"

    @property
    def per_image(self) -> bool:
        return isinstance(self.target, str)

    @property
    def black_box_mean(self) -> float | None:
        rates = [victim.asr.value for victim in self.victims if not victim.white_box]
        return fmean(rates) if rates else None

    def as_dict(self) -> dict[str, Any]:
        own = {name: value for name, value in vars(self).items() if name != "example"}
        victims = [victim.as_dict() for victim in self.victims]
        own["surrogate_preprocessing"] = _as_dict(self.surrogate_preprocessing)
        return own | {"victims": victims, "black_box_mean": self.black_box_mean}
