"""`advfast train`, `evaluate`, `generate`, `export` and `import`."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from advfast.cli.options import Json, option, options_from
from advfast.settings.transfer import (
    MODEL,
    TARGET,
    EvaluateSettings,
    ExportSettings,
    GenerateSettings,
    TrainSettings,
)

_UNTRAINED = (
    "or mim, dim, logit, cfm, s4st, pgd, apgd, square, noise or clean; or your own, FILE.py:NAME"
)


@options_from(TrainSettings)
def train(
    method: Annotated[str, Argument(help="cbla, gap, cda, ttp, m3d or pattern; or FILE.py:CLASS")],
    **options: Any,
) -> None:
    """Train a generator against a surrogate. Options with no default come from the recipe."""
    from advfast import transfer
    from advfast.transfer.targets import listing

    attack = transfer.train(method, **options)
    targets = listing(attack.targets)
    print(f"saved {attack.method}, recipe {attack.recipe}, target {targets} in {attack.folder}")


@options_from(EvaluateSettings)
def evaluate(
    runs: Annotated[list[Path] | None, Argument(help=f"Finished runs; {_UNTRAINED}.")] = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Print clean accuracy and attack success rate for each victim.

    Without --out, the results are kept with the runs, for `report`.
    """
    from advfast import transfer
    from advfast.report.transfer import evaluation_text
    from advfast.transfer.evaluation.store import store_with_runs

    results = transfer.evaluate(*runs or (), **options)
    as_dicts = (result.as_dict() for result in results)
    print(json.dumps([*as_dicts], indent=2) if as_json else evaluation_text(results))
    if options.keys().isdisjoint({"out", "saved"}):  # saved images may come from anywhere
        store_with_runs(runs or (), results)


@options_from(GenerateSettings)
def generate(
    run: Annotated[Path, Argument(help=f"A finished run; {_UNTRAINED}.")], **options: Any
) -> None:
    """Write adversarial PNGs that hold the budget exactly."""
    from advfast import transfer

    print(f"wrote {len(transfer.generate(run, **options))} images to {options['out']}")


@options_from(ExportSettings)
def export(
    run: Annotated[Path, Argument(help="A finished run.")],
    out: Annotated[Path, option("A new .pt2 file.")],
    **options: Any,
) -> None:
    """Save a generator as a torch.export program, which runs without advfast."""
    from advfast import transfer

    print(f"wrote {transfer.export(run, out, **options)}")


def import_checkpoint(
    method: Annotated[str, Argument(help="ttp, m3d or cda")],
    file: Annotated[Path, Argument(help="The generator that its authors published.")],
    target: Annotated[str, option(TARGET)],
    surrogate: Annotated[str, option(f"What it was trained against: a {MODEL}.")],
    out: Annotated[Path, option("Folder for the run.")],
) -> None:
    """Turn a published checkpoint into a run."""
    from advfast import transfer

    attack = transfer.import_checkpoint(method, file, target=target, surrogate=surrogate, out=out)
    print(f"saved {attack.method}, target {attack.target} in {out}")
