"""Write adversarial queries as files, without scoring them."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from advfast.errors import InputError
from advfast.ops.seeds import seeded
from advfast.retrieval.crossmodal.evaluate import AttackLike, opened_attacks
from advfast.retrieval.crossmodal.generators import ReGeNet
from advfast.retrieval.crossmodal.inputs import Inputs, text_inputs
from advfast.retrieval.crossmodal.opening import ModelLike, open_pairs
from advfast.retrieval.crossmodal.plan import Plan, make_plan, plan_for
from advfast.retrieval.crossmodal.saving import QueryWriter
from advfast.retrieval.crossmodal.scoring import Trial
from advfast.settings.base import keywords
from advfast.settings.retrieval import GenerateQueriesSettings
from advfast.training import ranks
from advfast.training.progress import progress_bar
from advfast.training.run import check_empty, locked


@keywords(GenerateQueriesSettings)
def generate(attack: AttackLike, model: ModelLike | None = None, **options: Any) -> list[Path]:
    """Write the adversarial queries of a trained ReGeNet or an iterative method; return the files.

    A ReGeNet needs the `model` only to infer labels.
    """
    names, regenet, settings = opened_attacks([attack], GenerateQueriesSettings, options)
    check_empty(settings.out)
    if model is not None:
        plan = make_plan(model, settings, names, regenet)
    elif regenet and settings.query_labels == "given":
        plan = plan_for(_inputs_of(regenet, settings), settings, names, regenet)
    else:
        raise InputError("iterative methods and inferred labels need the model")
    everything = np.arange(len(plan.inputs.pairs)) if settings.all_rows else None
    rows, paths = plan.queries(settings.max_queries, everything), []
    with ranks.together():
        if ranks.is_first():
            with locked(settings.out), seeded(settings.seed, plan.inputs.device):
                check_empty(settings.out)
                for m in plan.budgets:
                    given = [settings.query_labels], [settings.iterations]
                    (trial,) = plan.trials(m, names, *given, regenet)
                    paths += _written(plan, m, trial, rows, settings)
    return list(map(Path, ranks.gather(list(map(str, paths)))[0]))


def _inputs_of(regenet: ReGeNet, settings: GenerateQueriesSettings) -> Inputs:
    """The pairs, with the split and the vocabulary of the training."""
    pairs = open_pairs(settings, regenet.vocabulary, regenet.split)
    if regenet.text_input not in text_inputs(pairs):
        raise InputError(f"{regenet.folder} takes {regenet.text_input}, which these texts are not")
    return Inputs(pairs, regenet.shapes.get("image", [0])[-1], regenet.device, regenet.text_input)


@torch.no_grad()
def _written(
    plan: Plan, modality: str, trial: Trial, rows: np.ndarray, settings: GenerateQueriesSettings
) -> list[Path]:
    inputs, stem = plan.inputs, settings.out / f"{modality}-{trial.name}"
    writer = QueryWriter(stem, inputs.pairs, plan.budgets[modality])
    batches = inputs.batches(modality, rows)
    with progress_bar(f"{modality} queries", settings.progress) as update:
        for done, (own, x) in enumerate(zip(batches, inputs.load(modality, batches), strict=True)):
            inferred = trial.labels == "inferred"
            labels = plan.target.infer_labels(modality, x) if inferred else inputs.labels(own)
            writer.add(own, x, *trial.run(x, labels))
            update((done + 1) / len(batches), f"{len(rows)} queries")
    return writer.close()
