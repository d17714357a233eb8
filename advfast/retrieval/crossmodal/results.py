"""The results of an attack on retrieval, and their JSON form."""

from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from torch import Tensor

from advfast.results import UNSTORED, as_stored

TASKS = {"image": "I→T", "text": "T→I"}
RECALL_AT = (1, 5, 10)


@dataclass(frozen=True)
class Scores:
    map: float
    recall: list[float] = field(default_factory=list)  # at `RECALL_AT`, for embeddings
    t_map: float | None = None  # of a targeted attack


@dataclass(frozen=True)
class Victim:
    name: str
    outputs: str
    clean: Scores
    ceiling: float | None


@dataclass(frozen=True)
class Row:
    method: str
    labels: str | None  # "given" or "inferred"; noise uses none
    iterations: int
    map: float
    per: float
    seconds_per_query: float
    recall: list[float] = field(default_factory=list)
    t_map: float | None = None
    victims: list[Scores] = field(default_factory=list)


@dataclass(frozen=True)
class TopResults:
    """A query with its top results. Each item is an image or a line of text."""

    title: str
    query: Tensor | str
    results: list[tuple[Tensor | str, str, bool]]  # item, its classes, whether it is relevant


@dataclass(frozen=True)
class TaskResult:
    modality: str
    budget: str
    queries: int
    clean: float
    chance: float
    rows: list[Row]
    # `TopResults`, whose tensors pydantic cannot describe.
    examples: list[Any] = field(default_factory=list, repr=False, compare=False, metadata=UNSTORED)
    recall: list[float] = field(default_factory=list)
    t_map: float | None = None
    ceiling: float | None = None
    victims: list[Victim] = field(default_factory=list)

    def damage(self, row: Row, on_victims: bool = False) -> float:
        """The drop in MAP or, with a target, the rise in t-MAP. On the victims, its mean."""
        both = [(Scores(self.clean, [], self.t_map), Scores(row.map, [], row.t_map))]
        if on_victims:
            both = list(zip((victim.clean for victim in self.victims), row.victims, strict=True))
        return fmean(
            old.map - new.map if old.t_map is None else (new.t_map or 0) - old.t_map
            for old, new in both
        )

    def share_of_drop(self, row: Row, on_victims: bool = False) -> float | None:
        """`row`'s damage over that of the strongest iterative row with the same labels."""
        most = max((self.damage(other, on_victims) for other in self._iterative(row)), default=0)
        return self.damage(row, on_victims) / most if most > 0 else None

    def equal_drop(self, row: Row) -> dict[str, Row | None]:
        """Each iterative method's first row that is at least as strong as `row`."""
        found: dict[str, Row | None] = {}
        for other in self._iterative(row):
            found[other.method] = found.get(other.method) or (
                other if self.damage(other) >= self.damage(row) else None
            )
        return found

    def _iterative(self, row: Row) -> list[Row]:
        return [r for r in self.rows if r.labels == row.labels and r.method != "regenet"]


@dataclass(frozen=True)
class AttackResult:
    model: str
    tasks: list[TaskResult]
    outputs: str = "codes"
    relevance: str = "label"  # or "pair"
    target: str | None = None
    recipe: str = "paper"  # of ReGeNet, if it is a row

    def as_dict(self) -> dict[str, Any]:
        return as_stored(self)
