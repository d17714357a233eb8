"""One self-contained HTML page for audits and runs, and its tables as files."""

import base64
import os
import re
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from advfast.errors import InputError
from advfast.report import audit
from advfast.report.about import about_tables
from advfast.report.plots import transfer_plots
from advfast.report.retrieval import task_tables
from advfast.report.tables import Table
from advfast.report.training import Log, cost_table, loss_plots
from advfast.report.transfer import grouped, method_name, transfer_tables
from advfast.results import read_result
from advfast.retrieval.crossmodal.attack_folder import PICTURE, QUERIES, RESULTS
from advfast.retrieval.crossmodal.results import AttackResult
from advfast.robustness.results import RESULT, Audit, eps_text
from advfast.storage import write_whole
from advfast.training.run import METRICS, SETTINGS
from advfast.transfer.evaluation.store import FOLDER, read_evaluations
from advfast.transfer.evaluation.summary import summarise

MAX_EXAMPLES = 12
_MARK = '<meta name="generator" content="advfast">'


def report(
    *runs: str | Path, out: str | Path = "report.html", tables: str | Path | None = None
) -> list[Table]:
    """Write the page for the audits, runs, studies and stored evaluations in or below `runs`.

    `tables` names a folder for each table as CSV, Markdown and LaTeX. An earlier report is
    replaced, and no other file is.
    """
    out = Path(out)
    if out.exists() and not (out.is_file() and _MARK.encode() in out.read_bytes()[:500]):
        raise InputError(f"{out} exists and is not a report: choose another file")
    found = {path.resolve(): path for run in runs for path in _stored(Path(run))}.values()
    evaluations = [
        r for path in found if path.parent.name == FOLDER for r in read_evaluations(path)
    ]
    names = _short_names([path.parent for path in found if path.parent.name != FOLDER])
    logs = [Log.read(path.parent, names[path.parent]) for path in found if path.name == METRICS]
    logs = [log for log in logs if log.rows]
    attacks = [path for path in found if path.name == RESULTS]

    audits = [read_result(path, Audit) for path in found if path.name == RESULT]
    audited = [t for a in audits for t in (audit.accuracy_table(a), audit.attack_table(a))]

    summaries = summarise(evaluations)
    transfer = list(transfer_tables(summaries))
    retrieval = [
        t for p in attacks for t in task_tables(names[p.parent], read_result(p, AttackResult))
    ]
    cost = [cost_table(logs)] if logs else []
    widest = sorted(summaries, key=lambda summary: -summary.setting.eps)
    examples = [
        (method_name(group[0]), group[0].evaluations[0])
        for group in grouped(
            (s for s in widest if s.evaluations[0].example and s.setting.method != "clean"),
            lambda s: (s.method, s.recipe),
        ).values()
    ]
    pictures = [path.with_name(PICTURE) for path in attacks]
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    page = environment.from_string(files(__package__).joinpath("page.jinja").read_text("utf-8"))
    html = page.render(
        audits=audits, show=audit, eps_text=eps_text, about=about_tables(audits, evaluations),
        transfer=transfer, curves=list(transfer_plots(summaries)), examples=examples[:MAX_EXAMPLES],
        retrieval=retrieval, cost=cost, losses=list(loss_plots(logs)),
        pictures=[(names[p.parent], p.read_bytes()) for p in pictures if p.exists()][:MAX_EXAMPLES],
    )  # fmt: skip
    write_whole(out, html.encode(errors="replace"))
    shown = [*audited, *transfer, *retrieval, *cost]
    if tables is not None:
        _export(shown, Path(tables))
    return shown


def _stored(root: Path) -> Iterator[Path]:
    if root.is_file() and root.parent.name == FOLDER:
        yield root
        return
    paths = []
    for folder, below, names in os.walk(root):
        below[:] = sorted(name for name in below if name != QUERIES and not name.startswith("."))
        here = Path(folder)
        if here.name == FOLDER:  # oldest first, since a later result replaces an earlier one
            paths += sorted(here.glob("[!.]*.json"), key=lambda path: path.stat().st_mtime_ns)
        # A snapshot's log repeats the start of its run's.
        if (
            SETTINGS in names
            and METRICS in names
            and not (here != root and (here.parent / SETTINGS).exists())
        ):
            paths.append(here / METRICS)
        paths += [here / name for name in (RESULTS, RESULT) if name in names]
    if not paths:
        raise InputError(f"there is no run, study, evaluation or audit in {root}")
    yield from paths


def _short_names(folders: list[Path]) -> dict[Path, str]:
    """Each folder's own name, unless two share one."""
    names = {folder: folder.resolve().name for folder in folders}
    return names if len(set(names.values())) == len(names) else {f: str(f) for f in folders}


def _export(tables: Sequence[Table], folder: Path) -> None:
    contents = {}
    for number, table in enumerate(tables, 1):
        words = re.findall("[a-z0-9]+", table.title.lower().partition(" on ")[0])
        stem = f"{number:02}-{'-'.join(words)[:60]}"
        # Spreadsheets need the byte order mark to read UTF-8.
        texts = {"csv": f"\ufeff{table.csv()}", "md": table.markdown(), "tex": table.latex()}
        for suffix, text in texts.items():
            contents[folder / f"{stem}.{suffix}"] = text.encode(errors="replace")
    for path, content in contents.items():
        if path.exists() and path.read_bytes() != content:
            raise InputError(f"{path} exists with other content: choose another folder for tables")
    for path, content in contents.items():
        write_whole(path, content)
