"""ReGeNet's training, as a run."""

from collections.abc import Mapping
from dataclasses import asdict
from itertools import starmap
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from advfast.data.loader import shuffled
from advfast.data.training import TrainingImages
from advfast.errors import InputError
from advfast.ops.seeds import seeded
from advfast.retrieval.crossmodal.budgets import Budget
from advfast.retrieval.crossmodal.fast import FastTraining
from advfast.retrieval.crossmodal.fingerprint import images_fingerprint
from advfast.retrieval.crossmodal.generators import KIND, query_shape
from advfast.retrieval.crossmodal.inputs import MODALITIES
from advfast.retrieval.crossmodal.paper import PaperTraining
from advfast.retrieval.crossmodal.target import Target
from advfast.settings.retrieval import ReGeNetRecipe
from advfast.training.identity import probe
from advfast.training.job import Schedule, training_job
from advfast.training.run import settings_so_far

MAX_CLASSES = 1000  # each has a pattern of a query's size
TRAININGS = {"fast": FastTraining, "paper": PaperTraining}
_ONLY = {"fast": {"tile", "window"}, "paper": {"label_network", "gcn", "depth", "gamma", "phi"}}
_DEFAULTS: dict[str, dict[str, Any]] = {"fast": {}, "paper": {"width": 32}}


def choose_recipe(changes: Mapping[str, Any], out: Path | None = None) -> ReGeNetRecipe:
    """Unless it is named: `paper` for one of that recipe's settings, or to resume such a run."""
    begun = settings_so_far(out).get("settings") if out else None
    paper = changes.keys() & _ONLY["paper"] or (begun and "recipe" not in begun)
    name = changes.get("recipe", "paper" if paper else "fast")
    if foreign := changes.keys() & _ONLY["fast" if name == "paper" else "paper"]:
        raise InputError(f"the recipe {name} has no setting {min(foreign)}")
    return ReGeNetRecipe(**{"recipe": name, **_DEFAULTS[name], **changes})


def _stored(recipe: ReGeNetRecipe) -> dict[str, Any]:
    """The settings that count. A run that names no recipe is `paper`."""
    unused = _ONLY["paper"] if recipe.recipe == "fast" else {"recipe", *_ONLY["fast"]}
    return {key: value for key, value in asdict(recipe).items() if key not in unused}


@torch.inference_mode(False)
def train_regenet(
    target: Target,
    budgets: dict[str, Budget],
    recipe: ReGeNetRecipe,
    schedule: Schedule,
    out: Path,
    seed: int,
    decoder: str = "auto",
    aim: int | None = None,
) -> None:
    """Train on the training rows, for the modalities that have a budget.

    Where `out` holds this training already, it is resumed, or else left as it is.
    """
    pairs, rows = target.pairs, target.pairs.train
    if len(pairs.classes) > MAX_CLASSES:
        raise InputError(f"ReGeNet takes at most {MAX_CLASSES} classes, not {len(pairs.classes)}")
    record = {
        "model": target.name,
        "settings": _stored(recipe),
        "budgets": {m: asdict(budget) for m, budget in budgets.items()},
        "shapes": {m: query_shape(target, m, budget) for m, budget in budgets.items()},
        "classes": pairs.classes,
        "vocabulary": pairs.vocabulary,
        "split": pairs.split,
        "length": asdict(schedule.length),
        "seed": seed,
        "dtype": str(target.dtype).removeprefix("torch."),
        "data": {
            "fingerprint": pairs.fingerprint(),
            "images_fingerprint": images_fingerprint(pairs),
        },
        "encoders": {m: probe(target.exact[m](*target.load(m, [rows[:8]]))) for m in MODALITIES},
    }
    if aim is not None:
        record["target"] = pairs.classes[aim]
    images = None
    if pairs.read_image and "image" in budgets:
        images = TrainingImages(pairs.read_image, rows, target.size, target.device, decoder=decoder)

    def batch(used: list[int], pixels: Tensor | None = None) -> tuple[dict[str, Tensor], Tensor]:
        queries = {
            m: pixels / 255
            if m == "image" and pixels is not None
            else next(target.load(m, [rows[used]]))
            for m in budgets
        }
        return queries, target.labels(rows[used])

    with training_job(out, KIND, record, schedule, ["model", "split"], may_be_finished=True) as job:
        if job.finished:
            return
        order = job.remaining(shuffled(len(rows), recipe.batch_size, seed))
        with seeded(seed, target.device):
            training = TRAININGS[recipe.recipe](target, budgets, recipe, aim)
            job.train(
                training,
                starmap(batch, images.batches(order)) if images else map(batch, order),
                samples=len(rows),
                result=training.model,
                changing=training.changing,
                skipped=images.skipped.copy if images else dict,
            )
