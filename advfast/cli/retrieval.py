"""`advfast retrieval ...`"""

import typer

app = typer.Typer(help="Hashing retrieval.", no_args_is_help=True)
