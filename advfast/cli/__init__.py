"""The `advfast` command. Commands import the library late, so that `--help` answers at once."""

import io
import os
import sys
import warnings
from contextlib import redirect_stdout

import typer

from advfast.cli import audit, bench, crossmodal, retrieval, study, tools, transfer
from advfast.errors import InputError

app = typer.Typer(
    help="Measure adversarial robustness with generative attacks.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    audit.audit, tools.demo, transfer.train, transfer.generate, transfer.evaluate, study.study,
    study.report, transfer.export, bench.bench, tools.doctor,
):  # fmt: skip
    app.command()(command)
app.command("import")(transfer.import_checkpoint)
for call in (crossmodal.train, crossmodal.evaluate, crossmodal.generate, crossmodal.attack):
    retrieval.app.command()(call)
app.add_typer(retrieval.app, name="retrieval")


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    # Under torchrun the first rank prints the results, but any rank may have an error to tell.
    first = os.environ.get("RANK", "0") == "0" or "WORLD_SIZE" not in os.environ
    if isinstance(sys.stdout, io.TextIOWrapper):  # tables hold → and ±, and names hold anything
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with redirect_stdout(sys.stdout if first else io.StringIO()):
            app()
    except Exception as error:
        if (problem := _problem(error)) is None:
            raise
        text = "; ".join([problem, *getattr(error, "__notes__", ())])
        sys.exit(f"error: {' '.join(text.splitlines())}")


def _problem(error: Exception) -> str | None:
    """What to tell the user, or None for a fault in the code, which keeps its traceback."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    if isinstance(error, InputError | OSError | FloatingPointError):
        return str(error)
    from advfast.ops.pieces import is_out_of_memory

    if is_out_of_memory(error):
        return f"out of memory: try a smaller --batch-size or size ({str(error)[:200]})"
    return None
