"""ReGeNet against a hashing model with an image backbone: its queries, and its training step."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import timm
import torch
from torch import nn

from advfast.bench.case import (
    Case,
    Compiler,
    Contenders,
    Device,
    Work,
    check_counts,
    network_baselines,
)
from advfast.bench.plain import Form
from advfast.bench.training import fastest_step, reference_step, unfreeze
from advfast.data.pairs import Pairs
from advfast.errors import InputError
from advfast.retrieval.crossmodal import Encoders, ReGeNet, Target
from advfast.retrieval.crossmodal.budgets import Budget, make_budget
from advfast.retrieval.crossmodal.fast import FastTraining
from advfast.retrieval.crossmodal.inputs import MODALITIES
from advfast.retrieval.crossmodal.iterative import iterate
from advfast.retrieval.crossmodal.regenet import train_regenet
from advfast.settings.retrieval import ReGeNetRecipe
from advfast.settings.training import Length, LoopSettings
from advfast.training.hardware import pick_device
from advfast.training.job import Schedule

_ROWS, _CLASSES, _WORDS, _BITS = 20, 10, 100, 32  # the rows are those of the database


def _check(model: str, **counts: int) -> None:
    check_counts(**counts)
    if not timm.is_model(model):
        raise InputError(f"regenet takes a timm name as its backbone, not {model!r}")


def _attacked(
    model: str, batch: int, size: int, device: torch.device, precision: str = "auto"
) -> tuple[Target, dict[str, Budget]]:
    random, rows = np.random.default_rng(0), batch + _ROWS
    images = random.integers(0, 256, (rows, size, size, 3), np.uint8)
    texts, labels = random.random((rows, _WORDS)), np.arange(rows) % _CLASSES
    pairs = Pairs.from_arrays(images, texts, labels, split=batch * ["query"] + _ROWS * ["train"])
    encoders = Encoders(timm.create_model(model, num_classes=_BITS), nn.Linear(_WORDS, _BITS), size)
    target = Target(encoders, pairs, device=device, precision=precision, progress=False)
    return target, {m: make_budget(pairs, m, 8 / 255) for m in MODALITIES}


def regenet_queries(
    device: Device = None, *, model: str = "resnet18", batch: int = 8, size: int = 224
) -> Case:
    """Beside advfast's own PGD, since the paper's claim is about the methods."""
    _check(model, batch=batch, size=size)
    where = pick_device(device)

    def make(steps: int = 0, inferred: bool = False) -> Work:
        target, budgets = _attacked(model, batch, size, where)
        (x,), y = target.load("image", [target.pairs.query]), target.labels(target.pairs.query)
        if steps:
            return lambda: list(iterate("pgd", target, "image", budgets["image"], [steps], x, y))
        recipe = ReGeNetRecipe()
        schedule = Schedule(Length(steps=1), recipe.batch_size, LoopSettings(), progress=False)
        with tempfile.TemporaryDirectory() as folder:
            train_regenet(target, budgets, recipe, schedule, Path(folder), 0)
            regenet = ReGeNet(folder, where)
        return lambda: regenet("image", x, target.infer_labels("image", x) if inferred else y)

    contenders: Contenders = {
        "advfast": make,
        "inferred labels": partial(make, inferred=True),
        "1 PGD step": partial(make, 1),
        "10 PGD steps": partial(make, 10),
    }
    return Case(f"ReGeNet on {model} at {size} px, {batch} image queries", where, contenders)


def regenet_step(
    device: Device = None, *, model: str = "resnet18", batch: int = 8, size: int = 224
) -> Case:
    _check(model, batch=batch, size=size)
    where = pick_device(device)

    def make(compiler: Compiler | None = None, form: Form | None = None) -> Work:
        """Without a compiler, it is advfast's."""
        precision = "fp32" if form and form.dtype is torch.float32 else "auto"
        target, budgets = _attacked(model, batch, size, where, precision)
        method, rows = FastTraining(target, budgets, ReGeNetRecipe()), target.pairs.query
        inputs = {m: next(target.load(m, [rows])) for m in MODALITIES}, target.labels(rows)
        if not (compiler and form):
            return fastest_step(method, inputs)
        unfreeze(method.encoders["image"], compiler, form)
        network = method.model.generators["image"]
        vars(network)["forward"] = compiler(network.forward)
        return reference_step(method, inputs)

    contenders: Contenders = {"advfast": make, **network_baselines(where, make)}
    return Case(f"ReGeNet step on {model} at {size} px, batch {batch}", where, contenders)
