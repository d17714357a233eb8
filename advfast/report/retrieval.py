"""The tables of an attack on retrieval."""

from collections.abc import Iterator
from dataclasses import replace

from advfast.report.tables import Cell, Number, Table
from advfast.retrieval.crossmodal.results import (
    RECALL_AT,
    TASKS,
    AttackResult,
    Row,
    Scores,
    TaskResult,
)

_NAMES = {
    "regenet": "ReGeNet",
    "cmla": "CMLA",
    "dacm": "DACM-style",
    "pgd": "PGD",
    "dim": "DIM-style",
    "dhta": "DHTA-style",
}
_OUTPUTS = {"codes": "codes by Hamming distance", "embeddings": "embeddings by cosine"}
_LEADING = ("method", "labels", "iterations")


def _about(result: AttackResult) -> str:
    own = "; only a query's own pair is relevant" * (result.relevance == "pair")
    generated = any(row.method == "regenet" for task in result.tasks for row in task.rows)
    recipe = f"; ReGeNet's recipe is {result.recipe}" * generated
    return f"{result.model}; {_OUTPUTS[result.outputs]}; tie-averaged MAP{own}{recipe}"


def _title(result: AttackResult, task: TaskResult) -> str:
    target = "" if result.target is None else f", target {result.target}"
    return f"{TASKS[task.modality]}, {task.queries} queries, budget {task.budget}{target}"


def _shares(task: TaskResult, on_victims: bool) -> Iterator[str]:
    what = "drop" if task.t_map is None else "rise"
    for row in task.rows:
        if row.method == "regenet" and (share := task.share_of_drop(row, on_victims)) is not None:
            needs = ", ".join(
                f"{_NAMES[method]} "
                + (f"{1e3 * equal.seconds_per_query:,.3f} ms" if equal else "not reached")
                for method, equal in task.equal_drop(row).items()
            )
            text = f"ReGeNet, labels {row.labels}: {share:.0%} of the strongest iterative {what}."
            yield text if on_victims else f"{text} An equal {what}: {needs}."


def _attacks(task: TaskResult) -> Iterator[tuple[Row, list[Cell]]]:
    for row in sorted(task.rows, key=lambda row: row.method != "noise"):
        name = _NAMES.get(row.method, row.method)
        yield row, [name, row.labels or "", Number(row.iterations, "d")]


def _numbers(*values: float | None) -> list[Cell]:
    return [Number(value, ".4f") for value in values if value is not None]


def _heated(scores: Scores, clean: Scores, targeted: bool) -> Number:
    if targeted:
        return Number(scores.t_map or 0, ".4f", heat=scores.t_map)
    return Number(scores.map, ".4f", heat=max(1 - scores.map / (clean.map or 1), 0))


def _own_table(task: TaskResult, title: str) -> Table:
    recall, targeted = [f"R@{k}" for k in RECALL_AT if task.recall], task.t_map is not None
    header = [*_LEADING, "MAP", *recall, *["t-MAP"] * targeted, "PER", "ms/query"]
    rows: list[list[Cell]] = [
        ["clean", "", "", *_numbers(task.clean, *task.recall, task.t_map)],
        ["chance", "", "", *_numbers(task.chance)],
    ]
    if targeted:
        rows.append(["ceiling", "", "", "", *[""] * len(recall), *_numbers(task.ceiling)])
    rows = [row + [""] * (len(header) - len(row)) for row in rows]
    for row, names in _attacks(task):
        scores = _numbers(row.map, *row.recall, row.t_map)
        scores[-targeted] = _heated(Scores(row.map, [], row.t_map), Scores(task.clean), targeted)
        time = Number(1e3 * row.seconds_per_query, ".3f")
        rows.append([*names, *scores, *_numbers(row.per), time])
    return Table(title, header, rows, 2, "\n".join(_shares(task, on_victims=False)))


def _victims_table(task: TaskResult, title: str) -> Table:
    victims, targeted = task.victims, task.t_map is not None
    clean = [victim.clean for victim in victims]
    rows: list[list[Cell]] = [
        ["clean", "", "", *_numbers(*(x.t_map if targeted else x.map for x in clean)), ""]
    ]
    if targeted:
        rows.append(["ceiling", "", "", *_numbers(*(victim.ceiling for victim in victims)), ""])
    for row, names in _attacks(task):
        scores = [_heated(*both, targeted) for both in zip(row.victims, clean, strict=True)]
        rows.append([*names, *scores, *_numbers(task.damage(row, on_victims=True))])
    header = [f"{victim.name} ({victim.outputs})" for victim in victims]
    header.append("mean rise" if targeted else "mean drop")
    title += f": {'t-MAP' if targeted else 'MAP'} of unseen victims"
    return Table(title, [*_LEADING, *header], rows, 2, "\n".join(_shares(task, on_victims=True)))


def _tables(result: AttackResult) -> Iterator[Table]:
    for task in result.tasks:
        yield _own_table(task, _title(result, task))
        if task.victims:
            yield _victims_table(task, _title(result, task))


def task_tables(name: str, result: AttackResult) -> list[Table]:
    return [
        replace(
            table,
            title=f"{name}: {table.title}",
            note=" ".join([f"{_about(result)}.", *table.note.splitlines()]),
        )
        for table in _tables(result)
    ]


def retrieval_table(result: AttackResult) -> str:
    return "\n\n".join([_about(result), *(table.text() for table in _tables(result))])
