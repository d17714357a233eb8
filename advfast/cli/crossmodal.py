"""`advfast retrieval train` and `attack`."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from advfast.cli.options import Json, options_from
from advfast.settings.retrieval import AttackQueriesSettings, TrainHashingSettings


@options_from(TrainHashingSettings)
def train(method: Annotated[str, Argument(help="dcmh or cmhh")], **options: Any) -> None:
    """Train a cross-modal hashing model, by default for 100 epochs."""
    from advfast.retrieval import crossmodal

    print(f"saved {crossmodal.train(method, **options).encoders.name} in {options['out']}")


@options_from(AttackQueriesSettings)
def attack(
    methods: Annotated[str, Argument(help="regenet, cmla, dacm or pgd; or several, by commas")],
    model: Annotated[Path, Argument(help="A trained hashing model.")],
    as_json: Json = False,
    **options: Any,
) -> None:
    """Attack a model's queries, and print MAP, PER and time. ReGeNet trains first: 50 epochs."""
    from advfast.report.retrieval import retrieval_table
    from advfast.retrieval import crossmodal

    result = crossmodal.attack(methods, model, **options)
    print(json.dumps(result.as_dict(), indent=2) if as_json else retrieval_table(result))
