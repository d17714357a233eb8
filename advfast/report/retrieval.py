"""The table and the picture of an attack on retrieval."""

from collections.abc import Iterator

from advfast.report.tables import Cell, Number, Table, aligned
from advfast.retrieval.crossmodal.results import TASKS, AttackResult, Row, TaskResult

_NAMES = {"regenet": "ReGeNet", "cmla": "CMLA", "dacm": "DACM-style", "pgd": "PGD"}
_HEADER = ("method", "labels", "iterations", "MAP", "PER", "ms/query")


def _time(row: Row) -> str:
    return f"{1e3 * row.seconds_per_query:,.3f}"


def _title(task: TaskResult) -> str:
    return f"{TASKS[task.modality]}, {task.queries} queries, budget {task.budget}"


def _shares(task: TaskResult) -> Iterator[str]:
    for row in task.rows:
        if row.method == "regenet" and (share := task.share_of_drop(row)) is not None:
            needs = ", ".join(
                f"{_NAMES[method]} {f'{_time(equal)} ms' if equal else 'not reached'}"
                for method, equal in task.equal_drop(row).items()
            )
            yield (
                f"ReGeNet, labels {row.labels}: {share:.0%} of the strongest iterative drop."
                f" An equal drop: {needs}."
            )


def task_tables(name: str, result: AttackResult) -> list[Table]:
    tables = []
    for task in result.tasks:
        rows: list[list[Cell]] = [
            [title, "", "", Number(value, ".4f"), "", ""]
            for title, value in (("clean", task.clean), ("chance", task.chance))
        ]
        for row in sorted(task.rows, key=lambda row: row.method != "noise"):
            score = Number(row.map, ".4f", heat=max(1 - row.map / (task.clean or 1), 0))
            rows.append([
                _NAMES.get(row.method, row.method), row.labels or "", Number(row.iterations, "d"),
                score, Number(row.per, ".4f"), Number(1e3 * row.seconds_per_query, ".3f"),
            ])  # fmt: skip
        title = f"{name}: {_title(task)}"
        note = " ".join([f"{result.model}; tie-averaged MAP.", *_shares(task)])
        tables.append(Table(title, _HEADER, rows, 2, note))
    return tables


def retrieval_table(result: AttackResult) -> str:
    texts = [
        "\n".join([_title(task), aligned(table.strings(), table.left), *_shares(task)])
        for task, table in zip(result.tasks, task_tables("", result), strict=True)
    ]
    return "\n\n".join([f"{result.model}; tie-averaged MAP", *texts])
