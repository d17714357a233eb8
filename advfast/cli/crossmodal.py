"""`advfast retrieval train`, `evaluate`, `generate` and `attack`."""

import json
from typing import Annotated, Any

from typer import Argument

from advfast.cli.options import Json, options_from
from advfast.settings.retrieval import (
    METHODS,
    MODEL,
    AttackQueriesSettings,
    EvaluateQueriesSettings,
    GenerateQueriesSettings,
    TrainRetrievalSettings,
)

_Model = Annotated[str, Argument(help=MODEL)]
_ITERATIVE = ", ".join(METHODS[1:])


@options_from(TrainRetrievalSettings)
def train(method: Annotated[str, Argument(help="dcmh, cmhh or regenet")], **options: Any) -> None:
    """Train a hashing model, by default for 100 epochs, or ReGeNet against --model, for 50."""
    from advfast.retrieval import crossmodal

    run = crossmodal.train(method, **options)
    name = run.encoders.name if isinstance(run, crossmodal.HashingModel) else "ReGeNet"
    print(f"saved {name} in {run.folder}")


@options_from(EvaluateQueriesSettings)
def evaluate(
    attacks: Annotated[str, Argument(help=f"ReGeNet's folder, {_ITERATIVE}; several by commas")],
    model: _Model,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Print what attacks do to a model and its victims. A run brings its own budgets and target."""
    from advfast.retrieval import crossmodal

    _show(crossmodal.evaluate(attacks, model, **options), as_json)


@options_from(GenerateQueriesSettings)
def generate(
    attack: Annotated[str, Argument(help=f"ReGeNet's folder, or one of {_ITERATIVE}")],
    model: Annotated[str | None, Argument(help="ReGeNet needs it only to infer labels.")] = None,
    **options: Any,
) -> None:
    """Write adversarial queries. A run brings its own budgets and target."""
    from advfast.retrieval import crossmodal

    print(f"wrote {len(crossmodal.generate(attack, model, **options))} file(s) in {options['out']}")


@options_from(AttackQueriesSettings)
def attack(
    methods: Annotated[str, Argument(help=f"regenet, {_ITERATIVE}; several by commas")],
    model: _Model,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Train ReGeNet if it is named, by default for 50 epochs, then evaluate and generate."""
    from advfast.retrieval import crossmodal

    _show(crossmodal.attack(methods, model, **options), as_json)


def _show(result: Any, as_json: bool) -> None:
    from advfast.report.retrieval import retrieval_table

    print(json.dumps(result.as_dict(), indent=2) if as_json else retrieval_table(result))
