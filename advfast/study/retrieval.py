"""A retrieval study: each attack on each hashing model on each data set."""

from itertools import product
from pathlib import Path
from typing import Any

import torch

from advfast.data.pairs import Pairs, load_pairs
from advfast.models.classifier import FrozenClassifier
from advfast.models.loading import load_timm
from advfast.retrieval import crossmodal
from advfast.retrieval.crossmodal.attack_folder import RESULTS
from advfast.retrieval.crossmodal.fingerprint import images_fingerprint
from advfast.settings.retrieval import HashingSettings, QuerySettings
from advfast.settings.training import UNITS
from advfast.storage import digest
from advfast.study.config import AttackEntry, RetrievalStudy, located, slug
from advfast.training.progress import announce
from advfast.training.run import WEIGHTS, settings_so_far

# In the digest that names a run whether they are given or not, with the value for "not".
_ALWAYS = dict.fromkeys((*UNITS, "batch_size")) | {"precision": "auto"}
_OF_A_MODEL = ("bits", "backbone", "fine_tune")
_OF_AN_ATTACK = (
    "methods", "eps", "text_eps", "words", "modalities", "query_labels", "iterations",
    "max_queries",
)  # fmt: skip


def decisive(section: HashingSettings | AttackEntry) -> dict[str, Any]:
    """The settings that name a run. Any other counts only where given, so stored names hold."""
    if isinstance(section, AttackEntry):
        always = {"gcn": True, "label_network": True} | section.model_dump(include={*_OF_AN_ATTACK})
    else:
        always = section.model_dump(include={*_OF_A_MODEL})
    given = {k: v for k, v in section.given().items() if k not in ("checkpoint_every", "decoder")}
    return _ALWAYS | always | given


def _content(pairs: Pairs, backbone: str) -> list[str]:
    """Fingerprints of what may change under the same names: images, and a backbone's file."""
    found = [images_fingerprint(pairs)]
    if pairs.read_image and "=" in backbone:
        source: Any = load_timm(backbone)
        source.module.reset_classifier(0)
        model = FrozenClassifier(source, torch.device("cpu"), encoder=True)
        found += [model.fingerprint, model.parameters_fingerprint]
    return found


def _made_from(settings: dict[str, Any], content: list[str]) -> bool:
    images, *weights = content
    stored = settings.get("pretrained", {}).get("fingerprint")
    same_weights = not (stored and weights) or stored in weights
    return same_weights and settings.get("images_fingerprint", images) == images


def run_retrieval(
    config: RetrievalStudy, root: Path, out: Path, device: torch.device, progress: bool
) -> list[Path]:
    # All are read first, so that a mistake shows before any training.
    sets = [(data, load_pairs(root / data.path, split=data.split)) for data in config.data]
    options = config.train.given() | {"backbone": located(config.train.backbone, root)}
    parts = []
    for (data, pairs), method, seed in product(sets, config.models, config.seeds):
        stem = slug(Path(data.path).stem, method, f"seed{seed}")
        key = digest([pairs.fingerprint(), data.split, decisive(config.train)])
        model = out / "runs" / f"{stem}-{key[:10]}"
        content = _content(pairs, options["backbone"])
        if not _made_from(settings_so_far(model), content):
            model = model.with_name(f"{stem}-{digest([key, content])[:10]}")
        if not (model / WEIGHTS).exists():
            crossmodal.train(
                method, data=root / data.path, split=data.split, out=model, seed=seed,
                device=device, progress=progress, **options,
            )  # fmt: skip
        parts.append(model)
        for name, attack in config.attacks.items():
            key = digest([digest(model / WEIGHTS), decisive(attack)])
            run = out / "runs" / f"{stem}-{slug(name)}-{key[:10]}"
            announce(run.name, progress)
            # The papers' tables, and the names of stored runs, are of this recipe.
            recipe = {"recipe": "paper"} if "regenet" in attack.methods else {}
            if not (run / RESULTS).exists():
                crossmodal.attack(
                    attack.methods, model, data=root / data.path, out=run, seed=seed, device=device,
                    progress=progress, **recipe | attack.given(QuerySettings),
                )  # fmt: skip
            parts.append(run)
    return parts
