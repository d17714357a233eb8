"""The preprocessing of timm's, torchvision's and transformers' models, however they are wrapped."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from advfast.errors import InputError
from advfast.models.hugging_face import read_processor
from advfast.models.preprocessing import (
    DEFAULT_SIZE,
    IMAGENET,
    UNNORMALISED,
    Preprocessing,
    Statistics,
    unnormalised,
)
from advfast.ops.uploads import per_channel
from advfast.shapes import Shape, Size, parse_size

_LIBRARIES = ("timm", "torchvision", "transformers")
# Its blocks lie in the same modules as its whole models.
_TORCHVISION = {
    "AlexNet", "ConvNeXt", "DenseNet", "EfficientNet", "GoogLeNet", "Inception3", "MaxVit",
    "MNASNet", "MobileNetV2", "MobileNetV3", "RegNet", "ResNet", "ShuffleNetV2", "SqueezeNet",
    "SwinTransformer", "VGG", "VisionTransformer",
}  # fmt: skip
_GREYS = (0.25, 0.75)  # every usual normalisation moves one of them by more than _DRIFT
_DRIFT = 0.15


def unwrapped(module: nn.Module) -> nn.Module:
    """The model within DataParallel, torch.compile and like wrappers."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    compiled = dict(module.named_children()).get("_orig_mod")
    return module if compiled is None else unwrapped(compiled)


def unwrap_parts(module: nn.Module) -> None:
    """The same for the parts of a copy, in place."""
    for name, child in module.named_children():
        if (inner := unwrapped(child)) is not child:
            setattr(module, name, inner)
        unwrap_parts(inner)


def _library(module: nn.Module) -> str | None:
    """The library that defines this whole model, if any."""
    if getattr(module, "pretrained_cfg", None):
        return "timm"
    for kind in type(module).__mro__:
        package = kind.__module__.partition(".")[0]
        names = {"torchvision": _TORCHVISION, "transformers": {"PreTrainedModel"}}
        if kind.__name__ in names.get(package, ()):
            return package
    return None


def _library_models(module: nn.Module) -> Iterator[nn.Module]:
    if _library(module):
        yield module
    else:
        for child in module.children():
            yield from _library_models(child)


def _is_unchanged(model: nn.Module) -> bool:
    """Whether it is the library's own class: a user's subclass may normalise for itself."""
    return type(model).__module__.partition(".")[0] in _LIBRARIES


@dataclass(frozen=True)
class _Wanted:
    preprocessing: Preprocessing
    bgr: bool = False
    unknown: str = ""  # why its mean and std cannot be had


def _wanted(model: Any) -> _Wanted:
    if _library(model) == "timm":
        config = model.pretrained_cfg
        size: Any = parse_size(config.get("input_size", [DEFAULT_SIZE])[-2:])
        mean, std = config.get("mean", UNNORMALISED[0]), config.get("std", UNNORMALISED[1])
        return _Wanted(Preprocessing(size, tuple(mean), tuple(std)))
    if _library(model) == "torchvision":
        return _Wanted(_of_torchvision(model))
    try:
        size, mean, std, bgr = read_processor(model.name_or_path)
    except (OSError, ValueError):
        size = getattr(model.config, "image_size", DEFAULT_SIZE)
        reason = f"no image processor is saved with this {type(model).__name__}"
        return _Wanted(Preprocessing(size, *UNNORMALISED), unknown=reason)
    return _Wanted(Preprocessing(size, tuple(mean), tuple(std)), bgr)


def _of_torchvision(model: nn.Module) -> Preprocessing:
    """torchvision's preprocessing for the variant that has this many parameters."""
    from torchvision import models

    count = sum(parameter.numel() for parameter in model.parameters())
    for name in models.list_models(models):
        for weights in models.get_model_weights(name):
            if weights.meta["num_params"] == count:
                steps = weights.transforms()
                size: Any = getattr(model, "image_size", steps.crop_size[0])
                return Preprocessing(size, tuple(steps.mean), tuple(steps.std))
    size = 299 if isinstance(model, models.Inception3) else DEFAULT_SIZE
    return Preprocessing(getattr(model, "image_size", size), *IMAGENET)


def _images_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    given = (*args, *kwargs.values())
    return next((x for x in given if isinstance(x, Tensor) and x.dim() == 4), None)


@torch.no_grad()
def _arrivals(
    model: nn.Module, parts: list[nn.Module], images: Tensor
) -> dict[nn.Module, tuple[nn.Module, Tensor]]:
    """For each of `parts`, the module at which the images enter it, and what they are by then."""
    seen: dict[nn.Module, tuple[nn.Module, Tensor]] = {}

    def note(part: nn.Module, entry: nn.Module, args: Any, kwargs: Any) -> None:
        if (x := _images_in(args, kwargs)) is not None:
            seen.setdefault(part, (entry, x.clone()))

    hooks = []
    for part in parts:  # a wrapper may also call a part's layers itself
        stems = [m for m in part.modules() if isinstance(m, nn.Conv2d) and m.in_channels == 3]
        for entry in [part] * _is_unchanged(part) + stems:
            hooks.append(entry.register_forward_pre_hook(partial(note, part), with_kwargs=True))
    try:
        model(images.clone())
    finally:
        for hook in hooks:
            hook.remove()
    return seen


def _normalise_input(wanted: _Wanted, _: nn.Module, args: Any, kwargs: Any) -> Any:
    images = _images_in(args, kwargs)
    assert images is not None
    mean, std = wanted.preprocessing.mean, wanted.preprocessing.std
    x = (images - per_channel(mean, images)) / per_channel(std, images)
    x = x.flip(1) if wanted.bgr else x
    args = tuple(x if value is images else value for value in args)
    return args, {key: x if value is images else value for key, value in kwargs.items()}


def library_size(model: nn.Module) -> Size:
    part = next(_library_models(model), None)
    return DEFAULT_SIZE if part is None else _wanted(part).preprocessing.size


def library_statistics(model: nn.Module, channels: int) -> Statistics:
    """The library's mean and std, to complete those that a user states."""
    own = _wanted(model).preprocessing if _library(model) else None
    return (own.mean, own.std) if own and len(own.mean) == channels else unnormalised(channels)


def fit_preprocessing(
    model: nn.Module, shape: Shape, device: torch.device
) -> tuple[Preprocessing, bool]:
    """The preprocessing that `model` needs, and whether this copy now applies it internally.

    A library's model needs nothing if the code around it has normalised its images. Where that
    code works on images in [0, 1], as a defence does, the normalisation has to come after it.
    """
    nothing = Preprocessing(shape.size, *unnormalised(shape.channels))
    parts = list(_library_models(model))
    greys = torch.tensor(_GREYS, device=device)
    images = greys[:, None, None, None].repeat(1, *shape)
    images[:, 0, ::4, ::5] += 0.01  # which a defence would not pass unchanged
    if parts == [model] and _is_unchanged(model):
        seen = {model: (model, images)}
    else:
        seen = _arrivals(model, parts, images) if parts else {}
    raw = {}
    for part, (entry, x) in seen.items():
        levels = x.flatten(2).float().median(2).values
        if (torch.stack(levels.aminmax(dim=0), 1) - greys).abs().max() >= _DRIFT:
            continue
        # A model that was rebuilt for other channels keeps statistics that no longer apply.
        if len((own := _wanted(part)).preprocessing.mean) == x.shape[1]:
            raw[entry] = own
    if not raw:
        return nothing, False
    first = next(iter(raw.values()))
    found = Preprocessing(shape.size, first.preprocessing.mean, first.preprocessing.std)
    if unknown := next((wanted.unknown for wanted in raw.values() if wanted.unknown), None):
        raise InputError(f"{unknown}: state its preprocessing with Classifier(module, mean=, std=)")
    untouched = all(torch.equal(x, images) for _, x in seen.values())
    if untouched and set(raw.values()) == {first} and not first.bgr:
        return found, False
    for entry, wanted in raw.items():
        entry.register_forward_pre_hook(partial(_normalise_input, wanted), with_kwargs=True)
    return found, True
