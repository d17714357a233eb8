"""`advfast study` and `report`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from advfast.cli import options as o
from advfast.cli.options import option

Tables = Annotated[Path | None, option("Also write each table here, as CSV, Markdown and LaTeX.")]


def study(
    config: Annotated[Path, typer.Argument(help="A TOML file, or a shipped study such as small.")],
    out: Annotated[Path, option("Folder for runs and results. Studies can share one.")],
    root: Annotated[Path, option("Where the config's paths start from.")] = Path(),
    code: Annotated[
        list[Path] | None,
        option("A Python, TorchScript or .pt2 file that the study may run. Repeat it for several."),
    ] = None,
    tables: Tables = None,
    device: o.Device = None,
) -> None:
    """Run a study, or what is left of it, and write its report."""
    from advfast.study import run_study

    parts = run_study(config, out=out, root=root, code=code or (), device=device)
    report(parts, out / f"{config.stem}.html", tables)


def report(
    runs: Annotated[list[Path], typer.Argument(help="Runs, studies, or folders that hold them.")],
    out: Annotated[Path, option("The page to write.")] = Path("report.html"),
    tables: Tables = None,
) -> None:
    """Write one self-contained HTML page, and print its tables."""
    from advfast.report import page

    print("\n\n".join(table.text() for table in page.report(*runs, out=out, tables=tables)))
    print(f"wrote {out}", file=sys.stderr)
