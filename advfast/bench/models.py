"""A frozen classifier, with or without the input gradient."""

from dataclasses import replace
from functools import partial

import timm
import torch
from torch import nn

from advfast.bench import plain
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
from advfast.engine import frozen
from advfast.models.classifier import Classifier, ClassifierLike, FrozenClassifier
from advfast.models.loading import load_classifier
from advfast.training.hardware import pick_device, pick_dtype


def classifier(model: ClassifierLike, size: int | None) -> Classifier:
    """A timm name gets random weights, which take as long as trained ones."""
    if isinstance(model, str):
        name = model.strip().lower()
        random = timm.is_model(name) and "=" not in name
        model = timm.create_model(name) if random else load_classifier(model)
    model = model if isinstance(model, Classifier) else Classifier(model)
    return replace(model, size=size or model.size)


def name_of(model: ClassifierLike, size: int | None = None) -> str:
    if isinstance(model, Classifier):
        return name_of(model.name or model.module, size)
    name = type(model).__name__ if isinstance(model, nn.Module) else model
    return f"{name} at {size} px" if size else name


def freeze(
    device: Device = None,
    *,
    model: ClassifierLike = "resnet50",
    batch: int = 8,
    size: int | None = None,
    gradient: bool = True,
) -> Case:
    check_counts(batch=batch, size=size)
    where = pick_device(device)

    def make(compiler: Compiler | None, form: Form) -> Work:
        """Without a compiler, it is advfast's."""
        loaded = FrozenClassifier(classifier(model, size), where)
        if compiler:
            function = compiler(plain.network(loaded.source, form))
        else:
            function = frozen.freeze(loaded.source, dtype=form.dtype)
        x = torch.rand(batch, *loaded.shape, device=where, requires_grad=gradient)
        if gradient:
            return lambda: torch.autograd.grad(function(x)[:, 0].sum(), x)
        return torch.no_grad()(partial(function, x))

    contenders: Contenders = {
        "advfast": partial(make, None, Form(pick_dtype(where))),
        "advfast fp32": partial(make, None, Form()),
        **network_baselines(where, make),
    }
    passes = "with the gradient" if gradient else "forward"
    return Case(f"freeze {name_of(model, size)}, batch {batch}, {passes}", where, contenders)
