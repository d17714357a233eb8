"""One batch of image queries: ReGeNet's forward pass beside 500 iterations on ResNet-18."""

import numpy as np
import pytest
import timm
import torch

from advfast.data.pairs import Pairs
from advfast.retrieval.crossmodal import Encoders, ReGeNet, Target
from advfast.retrieval.crossmodal.budgets import make_budget
from advfast.retrieval.crossmodal.iterative import iterate
from advfast.retrieval.crossmodal.regenet import train_regenet
from advfast.retrieval.crossmodal.target import batch_size_for
from advfast.settings.retrieval import ReGeNetRecipe
from advfast.settings.training import Length, LoopSettings
from advfast.training.job import Schedule

ITERATIONS = 500


@pytest.fixture(scope="module")
def target():
    """Timings need neither trained weights nor real pairs."""
    random = np.random.default_rng(0)
    images = random.integers(0, 256, (128, 224, 224, 3), dtype=np.uint8)
    pairs = Pairs.from_arrays(images, random.random((128, 100)), np.arange(128) % 20, split="64,64")
    encoders = Encoders(timm.create_model("resnet18", num_classes=32), torch.nn.Linear(100, 32))
    return Target(encoders, pairs, progress=False)


@pytest.mark.parametrize("name", ["advfast", "with inferred labels", f"{ITERATIONS} PGD steps"])
def test_image_queries(measure, target, tmp_path, name):
    rows = target.pairs.query[: batch_size_for(target.pairs, "image", target.device)]
    (x,), y = target.load("image", [rows]), target.labels(rows)
    budget = make_budget(target.pairs, "image", 8 / 255)
    train_regenet(
        target,
        {"image": budget},
        ReGeNetRecipe(),
        Schedule(Length(steps=1), ReGeNetRecipe.batch_size, LoopSettings(), progress=False),
        tmp_path,
        0,
    )
    regenet, group = ReGeNet(tmp_path), f"ReGeNet, {len(rows)} image queries"
    if name == "advfast":
        measure(group, name, lambda: regenet("image", x, y))
    elif name == "with inferred labels":
        measure(group, name, lambda: regenet("image", x, target.infer_labels("image", x)))
    else:
        steps = ("pgd", target, "image", budget, [ITERATIONS], x, y)
        measure(group, name, lambda: list(iterate(*steps)), rounds=1, warm=False)
