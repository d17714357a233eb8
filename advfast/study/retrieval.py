"""A retrieval study: each attack on each hashing model on each data set."""

from itertools import product
from pathlib import Path
from typing import Any

import torch

from advfast.data.pairs import load_pairs
from advfast.retrieval import crossmodal
from advfast.retrieval.crossmodal.attack_folder import RESULTS
from advfast.storage import digest
from advfast.study.config import RetrievalStudy, located, slug
from advfast.training.progress import announce
from advfast.training.run import WEIGHTS


def run_retrieval(
    config: RetrievalStudy, root: Path, out: Path, device: torch.device, progress: bool
) -> list[Path]:
    # All are read first, so that a mistake shows before any training.
    sets = [(data, load_pairs(root / data.path, split=data.split)) for data in config.data]
    options: dict[str, Any] = config.train.given() | {
        "backbone": located(config.train.backbone, root)
    }
    parts = []
    for (data, pairs), method, seed in product(sets, config.models, config.seeds):
        stem = slug(Path(data.path).stem, method, f"seed{seed}")
        key = digest([pairs.fingerprint(), data.split, config.train.model_dump()])
        model = out / "runs" / f"{stem}-{key[:10]}"
        if not (model / WEIGHTS).exists():
            crossmodal.train(
                method, data=root / data.path, split=data.split, out=model, seed=seed,
                device=device, progress=progress, **options,
            )  # fmt: skip
        parts.append(model)
        for name, attack in config.attacks.items():
            key = digest([digest(model / WEIGHTS), attack.model_dump()])
            run = out / "runs" / f"{stem}-{slug(name)}-{key[:10]}"
            required: dict[str, Any] = {"methods": attack.methods}
            announce(run.name, progress)
            if not (run / RESULTS).exists():
                crossmodal.attack(
                    model=model, data=root / data.path, out=run, seed=seed, device=device,
                    progress=progress, **attack.given() | required,
                )  # fmt: skip
            parts.append(run)
    return parts
