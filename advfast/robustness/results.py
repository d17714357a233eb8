"""What an audit found."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from advfast.errors import InputError
from advfast.models.preprocessing import Preprocessing
from advfast.results import UNSTORED, as_stored, read_result
from advfast.robustness.images import ADVERSARIAL, mapped
from advfast.transfer.evaluation.results import Rate

RESULT = "audit.json"


@dataclass(frozen=True)
class Finding:
    """Something about the model that misleads ordinary attacks, and what was done about it."""

    name: str
    text: str


@dataclass(frozen=True)
class AttackCount:
    name: str
    attacked: int
    broken: int
    seconds: float = field(compare=False)


@dataclass(frozen=True)
class Budget:
    """A point of the curve. `attacks` count only what smaller budgets had left."""

    eps: float
    robust_accuracy: Rate
    broken: int  # images that were right when clean, at this budget or a smaller one
    broken_in_8_bits: int  # those of them that still fool the model once saved
    attacks: list[AttackCount]


@dataclass(frozen=True)
class BrokenImage:
    """`clean` and `adversarial` are PNG files in base64."""

    name: str
    clean: str
    adversarial: str
    label: str
    predicted: str
    attack: str
    eps: float


@dataclass(frozen=True)
class Audit:
    """`eps`, `robust_accuracy` and `adversarial` are those of the largest budget."""

    model: str
    preprocessing: Preprocessing
    data: str
    fit: str
    norm: str
    schedule: str
    precision: str  # of the first searches
    draws: int  # behind each score: 1 unless the model is random
    seed: int
    versions: dict[str, str] = field(compare=False)
    clean_accuracy: Rate
    curve: list[Budget]
    findings: list[Finding]
    # For each image, the least budget that broke it: 0 if it was wrong when clean, None if none.
    broken_at: list[float | None] = field(repr=False)
    examples: list[BrokenImage] = field(repr=False)
    # Row i is for image i: the adversarial image where one was found, and else the clean one.
    adversarial: Any = field(default=None, repr=False, compare=False, metadata=UNSTORED)

    @property
    def eps(self) -> float:
        return self.curve[-1].eps

    @property
    def robust_accuracy(self) -> Rate:
        return self.curve[-1].robust_accuracy

    def as_dict(self) -> dict[str, Any]:
        """As stored, but for the pictures, and with each rate's value and interval."""
        stored = as_stored(self)
        del stored["examples"]
        for point, budget in zip(stored["curve"], self.curve, strict=True):
            point["robust_accuracy"] = budget.robust_accuracy.as_dict()
        rates = {x: getattr(self, x).as_dict() for x in ("clean_accuracy", "robust_accuracy")}
        return {"eps": self.eps, **rates} | stored | rates


def read_audit(folder: str | Path) -> Audit:
    """A finished audit, from its `out`."""
    folder = Path(folder)
    if not (folder / RESULT).is_file():
        raise InputError(f"there is no finished audit in {folder}")
    images: Tensor | None = (
        mapped(folder / ADVERSARIAL) if (folder / ADVERSARIAL).exists() else None
    )
    return replace(read_result(folder / RESULT, Audit), adversarial=images)


def eps_text(eps: float) -> str:
    levels = round(255 * eps, 6)
    return (
        f"{levels:g}/255"
        if eps < 1 and levels.is_integer() and round(eps, 2) != eps
        else f"{eps:g}"
    )
