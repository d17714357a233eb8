"""Studies: every combination that one config file names, run to the end."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from advfast.study.config import RetrievalStudy, read_config
from advfast.study.own import Own
from advfast.study.retrieval import run_retrieval
from advfast.study.transfer import run_transfer
from advfast.training import ranks
from advfast.training.hardware import pick_device
from advfast.user_code import only_code

__all__ = ["run_study"]


def run_study(
    config: str | Path,
    *,
    out: str | Path,
    root: str | Path = ".",
    code: str | Path | Iterable[str | Path] = (),
    attacks: Mapping[str, Any] | None = None,
    device: str | torch.device | None = None,
    progress: bool = True,
) -> list[Path]:
    """Do whatever of the study `out` does not hold yet, and return its parts, for `report`.

    `config` is a TOML file or a shipped study's name. Its paths start from `root`. It may use code
    only from the files in `code`. `attacks` are further methods of your own, by name.
    """
    ranks.check_single("a study")
    study, where = read_config(config), pick_device(device)
    files = list(map(Path, [code] if isinstance(code, str | Path) else code))
    with only_code(files):
        if isinstance(study, RetrievalStudy):
            return run_retrieval(study, Path(root), Path(out), where, progress)
        return run_transfer(
            study, Own(files, attacks or {}), Path(root), Path(out), where, progress
        )
