"""What an evaluation found."""

from dataclasses import dataclass
from statistics import fmean
from typing import Any

from scipy.stats import binomtest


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


@dataclass(frozen=True)
class VictimResult:
    name: str
    white_box: bool
    clean_accuracy: Rate | None  # None where the images have no labels
    asr: Rate

    def as_dict(self) -> dict[str, Any]:
        clean = self.clean_accuracy and self.clean_accuracy.as_dict()
        return vars(self) | {"clean_accuracy": clean, "asr": self.asr.as_dict()}


@dataclass(frozen=True)
class Evaluation:
    run: str
    method: str
    recipe: str
    surrogate: str
    target: int
    target_name: str
    eps: float
    victims: list[VictimResult]

    @property
    def black_box_mean(self) -> float | None:
        rates = [victim.asr.value for victim in self.victims if not victim.white_box]
        return fmean(rates) if rates else None

    def as_dict(self) -> dict[str, Any]:
        victims = [victim.as_dict() for victim in self.victims]
        return vars(self) | {"victims": victims, "black_box_mean": self.black_box_mean}
