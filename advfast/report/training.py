"""What runs logged while they trained: their cost and their losses."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from advfast.errors import InputError
from advfast.report.plots import Plot
from advfast.report.tables import Cell, Number, Table
from advfast.training.run import METRICS, read_settings

MAX_LINES, MAX_POINTS = 12, 300  # in one plot, and in one of its lines


@dataclass(frozen=True)
class Log:
    name: str
    method: str
    surrogate: str
    rows: list[dict[str, float]]

    @classmethod
    def read(cls, folder: Path, name: str) -> "Log":
        settings = read_settings(folder)
        method = f"{settings.get('method', settings['kind'])} {settings.get('recipe_title', '')}"
        # A run that is still going may be in the middle of a line.
        *lines, _ = (folder / METRICS).read_bytes().split(b"\n")
        try:
            rows = [dict(json.loads(line)) for line in lines]
        except (ValueError, TypeError) as error:
            raise InputError(f"{folder / METRICS} is damaged: {error}") from None
        return cls(name, method.strip(), settings.get("surrogate", {}).get("name", ""), rows)


def cost_table(logs: Sequence[Log]) -> Table:
    groups = defaultdict(list)
    for log in logs:
        last = log.rows[-1]
        groups[log.surrogate, log.method, round(last["samples"] / last["step"])].append(last)
    rows: list[list[Cell]] = []
    for (surrogate, method, batch), lasts in groups.items():
        peaks = [last["peak_bytes"] / 1e9 for last in lasts if "peak_bytes" in last]
        rows.append([
            surrogate, method, Number(len(lasts), "d"), Number(batch, "d"),
            Number(fmean(last["samples"] for last in lasts), ",.0f"),
            Number(fmean(last["seconds"] / last["step"] for last in lasts), ".3f"),
            Number(fmean(peaks), ".2f") if peaks else None,
        ])  # fmt: skip
    header = ["surrogate", "method", "runs", "batch", "samples", "s/batch", "peak GB"]
    note = "Means over the runs. Memory is a GPU's allocated, or on a CPU the whole process's."
    return Table("Training cost", header, rows, 2, note)


def loss_plots(logs: Sequence[Log]) -> Iterator[Plot]:
    """A plot for each loss of each method, since their scales differ."""
    plots: dict[tuple[str, str], dict[str, list[tuple[float, float]]]] = defaultdict(dict)
    for log in logs:
        for loss in (key for key in log.rows[-1] if key.endswith("loss")):
            rows = [row for row in log.rows if loss in row]
            span = -(-len(rows) // MAX_POINTS)
            spans = (rows[start : start + span] for start in range(0, len(rows), span))
            points = [(part[-1]["samples"], fmean(row[loss] for row in part)) for part in spans]
            plots[log.method, loss][log.name] = points
    for (method, loss), lines in plots.items():
        more = f" ({MAX_LINES} of {len(lines)} runs)" if len(lines) > MAX_LINES else ""
        yield Plot(f"{method}{more}", "samples", loss, dict(list(lines.items())[:MAX_LINES]))
