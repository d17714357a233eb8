"""The table and the picture of an attack on retrieval."""

from pathlib import Path

from advfast.report.pictures import save_grid
from advfast.report.tables import aligned
from advfast.retrieval.crossmodal.results import TASKS, AttackResult, Row, TaskResult

_NAMES = {"regenet": "ReGeNet", "cmla": "CMLA", "dacm": "DACM-style", "pgd": "PGD"}


def _time(row: Row) -> str:
    return f"{1e3 * row.seconds_per_query:,.3f}"


def _task_table(task: TaskResult) -> str:
    rows = [
        ["method", "labels", "iterations", "MAP", "PER", "ms/query"],
        ["clean", "", "", f"{task.clean:.4f}", "", ""],
        ["chance", "", "", f"{task.chance:.4f}", "", ""],
    ]
    for row in sorted(task.rows, key=lambda row: row.method != "noise"):
        name, labels = _NAMES.get(row.method, row.method), row.labels or ""
        rows.append(
            [name, labels, str(row.iterations), f"{row.map:.4f}", f"{row.per:.4f}", _time(row)]
        )
    lines = [
        f"{TASKS[task.modality]}, {task.queries} queries, budget {task.budget}",
        aligned(rows, 2),
    ]
    for row in task.rows:
        if row.method == "regenet" and (share := task.share_of_drop(row)) is not None:
            needs = ", ".join(
                f"{_NAMES[method]} {f'{_time(equal)} ms' if equal else 'not reached'}"
                for method, equal in task.equal_drop(row).items()
            )
            lines.append(
                f"ReGeNet, labels {row.labels}: {share:.0%} of the strongest iterative drop."
                f" An equal drop: {needs}."
            )
    return "\n".join(lines)


def retrieval_table(result: AttackResult) -> str:
    return "\n\n".join([f"{result.model}; tie-averaged MAP", *map(_task_table, result.tasks)])


def save_top_results(path: Path, result: AttackResult) -> None:
    """A row for each query, before and after the attack: the query, then what it retrieves."""
    rows = [
        [(example.query, f"{TASKS[task.modality]}, {example.title}")]
        + [
            (item, f"{'✓' if good else '✗'} {classes:.24}")
            for item, classes, good in example.results
        ]
        for task in result.tasks
        for example in task.examples
    ]
    save_grid(path, rows, inches=1.9)
