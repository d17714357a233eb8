"""The `advfast` command. Commands import the library late, so that `--help` answers at once."""

import sys

import typer

from advfast.cli import retrieval, tools, transfer
from advfast.errors import InputError

app = typer.Typer(
    help="Measure adversarial robustness with generative attacks.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (tools.demo, transfer.train, transfer.generate, transfer.evaluate, tools.doctor):
    app.command()(command)
app.add_typer(retrieval.app, name="retrieval")


def main() -> None:
    try:
        app()
    except (InputError, OSError, FloatingPointError) as error:
        sys.exit(f"error: {' '.join(str(error).splitlines())}")
