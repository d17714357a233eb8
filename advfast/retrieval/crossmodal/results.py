"""The results of an attack on retrieval, and their JSON form."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from advfast.results import UNSTORED, as_stored

TASKS = {"image": "I→T", "text": "T→I"}


@dataclass(frozen=True)
class Row:
    method: str
    labels: str | None  # "given" or "inferred"; noise uses none
    iterations: int
    map: float
    per: float
    seconds_per_query: float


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

    def share_of_drop(self, row: Row) -> float | None:
        """`row`'s drop in MAP over that of the strongest iterative row with the same labels."""
        lowest = min((other.map for other in self._iterative(row)), default=self.clean)
        return (self.clean - row.map) / (self.clean - lowest) if lowest < self.clean else None

    def equal_drop(self, row: Row) -> dict[str, Row | None]:
        """Each iterative method's first row that is at least as strong as `row`."""
        found: dict[str, Row | None] = {}
        for other in self._iterative(row):
            found[other.method] = found.get(other.method) or (
                other if other.map <= row.map else None
            )
        return found

    def _iterative(self, row: Row) -> list[Row]:
        return [r for r in self.rows if r.labels == row.labels and r.method != "regenet"]


@dataclass(frozen=True)
class AttackResult:
    model: str
    tasks: list[TaskResult]

    def as_dict(self) -> dict[str, Any]:
        return as_stored(self)
