"""Classifiers from timm, transformers, local weights or the user's code, by their names."""

import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import timm
from torch import nn

from advfast.errors import InputError
from advfast.models.hugging_face import load_transformers, loading
from advfast.models.preprocessing import (
    Statistic,
    split_options,
)
from advfast.models.programs import is_program, load_program
from advfast.models.weights import load_weights, timm_with_weights
from advfast.shapes import Size


@dataclass(frozen=True)
class Classifier:
    """A module from images to logits, with what it expects.

    `size` is a side or (height, width). Unset, it is that of the tensors that it is given, or else
    of the timm, torchvision or transformers model within it, or else 224. Such a model also gives
    `mean` and `std`; other modules take images in [0, 1]. `channels` are found by trying.
    """

    module: nn.Module
    size: Size | None = None
    mean: Statistic | None = None
    std: Statistic | None = None
    name: str | None = None
    channels: int | None = None


ClassifierLike = str | nn.Module | Classifier


def load_classifier(spec: str) -> Classifier:
    """A name with a slash, such as `google/vit-base-patch16-224` or `./mine`, is transformers'."""
    name, options = split_options(spec)
    head, _, file = name.partition("=")
    if is_program(head):
        return replace(_own_code(head, file.strip()), name=spec.strip(), **options)
    if "/" not in head or ":" in head or head.startswith("timm/"):
        return load_timm(spec.strip().removeprefix("timm/"))
    with loading(name):
        return replace(Classifier(*load_transformers(name), name=spec.strip()), **options)


def names_program(spec: str) -> bool:
    return is_program(split_options(spec)[0].partition("=")[0])


def _own_code(name: str, weights: str) -> Classifier:
    found, shape = load_program(name)
    if not isinstance(found, nn.Module | Classifier):
        raise InputError(
            f"{name} must give an nn.Module or a Classifier, not {type(found).__name__}"
        )
    model = as_classifier(found)
    if weights:
        model = replace(model, module=copy.deepcopy(model.module))  # the file's own may be shared
        load_weights(model.module, Path(weights), f"the weights of {name}")
    return replace(model, size=shape.size, channels=shape.channels) if shape else model


def load_timm(spec: str) -> Classifier:
    """`NAME` with weights from the hub, or `NAME=FILE` with local ones; then any `@size=`."""
    named, options = split_options(spec)
    name, _, file = named.partition("=")
    if ":" not in name:  # timm's own `hf-hub:` and `local-dir:` names pass through
        name = _full_name(name.lower())
    try:
        if file:
            model = timm_with_weights(name, Path(file))
        else:
            model = timm.create_model(name, pretrained=True, **_sized(name, options.get("size")))
    except Exception as error:  # the hub, safetensors and torch each raise their own kinds
        reason = " ".join(str(error).split())[:300]
        hint = "" if file else f"; a local file can be given as {name}=FILE"
        raise InputError(f"cannot load the weights of {spec}: {reason}{hint}") from error
    return Classifier(model, name=spec.strip(), **options)


def _full_name(name: str) -> str:
    if not timm.is_model(name):
        raise InputError(
            f"unknown model {name!r}: give a timm name, or NAME=FILE for local weights"
        )
    # The papers use torchvision's V1 weights; timm's defaults give very different rates.
    return f"{name}.tv_in1k" if timm.list_pretrained(f"{name}.tv_in1k") else name


def _sized(name: str, size: Size | None) -> dict[str, Any]:
    """timm's keywords for the stated size, where the architecture is built for one."""
    config = timm.get_pretrained_cfg(name) if size and ":" not in name else None
    return {"img_size": size} if config and config.fixed_input_size else {}


def as_classifier(source: ClassifierLike) -> Classifier:
    if isinstance(source, str | Path):
        return load_classifier(str(source))
    classifier = source if isinstance(source, Classifier) else Classifier(source)
    if not isinstance(classifier.module, nn.Module):
        kind = type(classifier.module).__name__
        raise InputError(f"a model is a name, an nn.Module or a Classifier of one, not a {kind}")
    return classifier
