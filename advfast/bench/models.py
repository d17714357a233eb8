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
    compiled,
    uncompiled,
)
from advfast.engine import frozen
from advfast.models.classifier import Classifier, ClassifierLike, FrozenClassifier, load_classifier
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
    narrow = pick_dtype(where)

    def make(dtype: torch.dtype, compiler: Compiler | None = None, tuned: bool = False) -> Work:
        """Without a compiler, it is advfast's."""
        loaded = FrozenClassifier(classifier(model, size), where)
        if compiler:
            function = compiler(plain.network(loaded.source, dtype, tuned))
        else:
            function = frozen.freeze(loaded.source, dtype=dtype)
        x = torch.rand(batch, *loaded.shape, device=where, requires_grad=gradient)
        if gradient:
            return lambda: torch.autograd.grad(function(x)[:, 0].sum(), x)
        return partial(function, x)

    contenders: Contenders = {
        "advfast": partial(make, narrow),
        "advfast fp32": partial(make, torch.float32),
        "eager": partial(make, torch.float32, uncompiled),
        "autocast": partial(make, narrow, uncompiled, tuned=True),
        **compiled(where, partial(make, narrow, tuned=True)),
    }
    passes = "with the gradient" if gradient else "forward"
    return Case(f"freeze {name_of(model, size)}, batch {batch}, {passes}", where, contenders)
