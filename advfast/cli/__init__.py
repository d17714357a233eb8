"""The `advfast` command. Commands import the library late, so that `--help` answers at once."""

import io
import os
import sys
import warnings
from contextlib import redirect_stdout

import typer

from advfast.cli import bench, crossmodal, evaluation, retrieval, study, tools, transfer
from advfast.errors import InputError

app = typer.Typer(
    help="Measure adversarial robustness with generative attacks.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    tools.demo, transfer.train, evaluation.generate, evaluation.evaluate, study.study, study.report,
    evaluation.export, bench.bench, tools.doctor,
):  # fmt: skip
    app.command()(command)
app.command("import")(transfer.import_checkpoint)
retrieval.app.command()(crossmodal.train)
retrieval.app.command()(crossmodal.attack)
app.add_typer(retrieval.app, name="retrieval")


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    # Under torchrun the first rank prints the results, but any rank may have an error to tell.
    first = os.environ.get("RANK", "0") == "0" or "WORLD_SIZE" not in os.environ
    try:
        with redirect_stdout(sys.stdout if first else io.StringIO()):
            app()
    except (InputError, OSError, FloatingPointError) as error:
        text = "; ".join([str(error), *getattr(error, "__notes__", ())])
        sys.exit(f"error: {' '.join(text.splitlines())}")
