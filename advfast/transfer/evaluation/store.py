"""Where evaluations are kept, for reports and for studies to pick up."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from advfast.results import read_result, write_result
from advfast.storage import digest
from advfast.training import ranks
from advfast.training.run import WEIGHTS
from advfast.transfer.evaluation.results import Evaluation

FOLDER = "evaluations"


@dataclass(frozen=True)
class _File:
    evaluations: list[Evaluation]


def write_evaluations(path: Path, results: Sequence[Evaluation]) -> None:
    write_result(path, _File(list(results)))


def read_evaluations(path: Path) -> list[Evaluation]:
    return read_result(path, _File).evaluations


def store(folder: Path, result: Evaluation) -> None:
    """Keep `result` below `folder`, in place of the same measurement from before."""
    setting = [
        result.run, result.recipe, result.surrogate, result.target, result.seed, result.eps,
        result.images, result.precision, result.defence, result.adapted, bool(result.quality),
        [victim.name for victim in result.victims],
    ]  # fmt: skip
    if ranks.is_first():
        write_evaluations(folder / FOLDER / f"{digest(setting)}.json", [result])


def store_with_runs(runs: Sequence[Path], results: Sequence[Evaluation]) -> None:
    """Keep each result with its own run, or else with the first trained one."""
    trained = [run for run in runs if (run / WEIGHTS).exists()]
    try:
        for result in results if trained else ():
            store(Path(result.run) if Path(result.run) in trained else trained[0], result)
    except OSError as error:  # a run may be read-only
        warnings.warn(f"the results are not kept for a report: {error}", stacklevel=1)
