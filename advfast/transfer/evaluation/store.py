"""Evaluations as JSON files, for reports and for studies to pick up."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from advfast.storage import digest, read_versioned, write_whole
from advfast.transfer.evaluation.results import Evaluation

FORMAT_VERSION, FOLDER = 1, "evaluations"


def write_evaluations(path: Path, results: Sequence[Evaluation]) -> None:
    """The file appears whole or not at all."""
    stored = {"format_version": FORMAT_VERSION, "evaluations": list(map(asdict, results))}
    write_whole(path, json.dumps(stored).encode())


def store(folder: Path, result: Evaluation) -> None:
    """Keep `result` below `folder`, in place of the same measurement from before."""
    setting = [
        result.run, result.recipe, result.surrogate, result.target, result.seed, result.eps,
        result.images, result.precision, result.defence, result.adapted, bool(result.quality),
        [victim.name for victim in result.victims],
    ]  # fmt: skip
    write_evaluations(folder / FOLDER / f"{digest(setting)}.json", [result])


def read_evaluations(path: Path) -> list[Evaluation]:
    from pydantic import TypeAdapter  # only reports need it

    validate = TypeAdapter(list[Evaluation]).validate_python
    return read_versioned(path, FORMAT_VERSION, lambda stored: validate(stored["evaluations"]))
