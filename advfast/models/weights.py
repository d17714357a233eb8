"""Checkpoints as training scripts save them. No code in a file is ever run."""

import inspect
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from advfast.errors import InputError

StateDict = dict[str, Tensor]

# Where a checkpoint keeps its weights, first choice first. Averaged weights lead, as in timm.
_ENTRIES = (
    "state_dict_ema", "model_ema", "ema_state_dict", "ema", "state_dict", "model_state_dict",
    "model_state", "model", "net",
)  # fmt: skip
# The parts of a key that DataParallel, DistributedDataParallel and torch.compile add.
_WRAPPERS = {"module", "_orig_mod"}
# AveragedModel's counter and Inception's auxiliary head play no part in a prediction.
_TRAINING_ONLY = {"n_averaged", "AuxLogits"}
_TIMM_FILTERS = ("checkpoint_filter_fn", "_filter_fn", "_filter_torchvision_pretrained")
# torch cannot list the classes in a file from before 1.6. These are the usual ones.
_OLD_CLASSES = (
    "argparse.Namespace", "numpy.dtype", "numpy.ndarray", "numpy.core.multiarray.scalar",
    "numpy.core.multiarray._reconstruct",
)  # fmt: skip


class _Skipped:
    """Stands in for any object that `weights_only` refuses, such as `args` or a NumPy scalar."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


class _AsDict:
    """The same for a subclass of dict, whose items torch only sets on a dict of a known type."""

    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


def read_weights(file: Path) -> StateDict:
    """The state dict in a .safetensors file or a checkpoint, with its keys as they were saved."""
    try:
        stored = load_file(file) if file.suffix.lower() == ".safetensors" else _unpickle(file)
    except OSError as error:
        raise InputError(f"cannot read {file}: {error}") from error
    except Exception as error:  # torch's own text advises turning weights_only off
        raise InputError(f"{file} is damaged, or is not a state dict of plain tensors") from error
    found = list(_state_dicts(stored, ""))
    if not found:
        raise InputError(
            f"{file} is not a state dict of plain tensors: save model.state_dict(), not the model"
        )
    if len(found) > 1:
        names = ", ".join(name for name, _ in found)
        raise InputError(f"{file} holds several state dicts ({names}): save one on its own")
    return {k: x for k, x in found[0][1].items() if _TRAINING_ONLY.isdisjoint(k.split("."))}


def load_weights(module: nn.Module, file: Path, what: str) -> None:
    _load(module, _fitted(module, read_weights(file)), f"{file} does not hold {what}")


def timm_with_weights(name: str, file: Path) -> nn.Module:
    """timm's architecture `name` with the weights in `file`, and their classes and channels."""
    stored, model = read_weights(file), timm.create_model(name)
    state = _fitted(model, stored)
    heads = model.pretrained_cfg.get("classifier")  # type: ignore[union-attr,operator]
    head = state.get(f"{heads if isinstance(heads, str | None) else heads[0]}.weight")
    changes = {}
    if head is not None and len(head) != model.num_classes:
        changes["num_classes"] = len(head)
    first = f"{model.pretrained_cfg.get('first_conv')}.weight"  # type: ignore[union-attr,operator]
    if first in state and state[first].shape[1] != model.get_parameter(first).shape[1]:
        changes["in_chans"] = state[first].shape[1]
    model = timm.create_model(name, **changes) if changes else model  # type: ignore[arg-type]
    _load(model, state, f"{file} does not hold a {name}")
    return model


def _unpickle(file: Path) -> Any:
    serialization = torch.serialization
    zipped = zipfile.is_zipfile(file)
    names = serialization.get_unsafe_globals_in_checkpoint(file) if zipped else _OLD_CLASSES
    stand_ins: list[Any] = [
        (_AsDict if name.lower().endswith(("dict", "cfgnode", "munch")) else _Skipped, name)
        for name in names
    ]
    with serialization.safe_globals(stand_ins):
        return torch.load(file, map_location="cpu", weights_only=True)


def _state_dicts(stored: Any, name: str) -> Iterator[tuple[str, StateDict]]:
    """The state dict under the first of `_ENTRIES` that has one, or else every one in `stored`."""
    if not isinstance(stored, dict) or not stored or name.count(".") > 4:
        return
    tensors = {k: x for k, x in stored.items() if isinstance(k, str) and isinstance(x, Tensor)}
    if len(tensors) == len(stored) or any("." in key for key in tensors):
        yield name[1:], tensors
        return
    below = {key: list(_state_dicts(value, f"{name}.{key}")) for key, value in stored.items()}
    if chosen := next((below[key] for key in _ENTRIES if below.get(key)), None):
        yield from chosen
    else:  # an optimiser's state has whole numbers as keys
        yield from (each for key in below if isinstance(key, str) for each in below[key])


def _fitted(module: nn.Module, stored: StateDict) -> StateDict:
    """`stored` under the module's own keys, as far as they can be told."""
    own = {_unwrapped(key): key for key in module.state_dict()}
    state = {_unwrapped(key): x for key, x in stored.items()}
    if len(state) < len(stored):  # it holds a model twice
        return stored
    # All keys may start with the attribute that held the model, such as Lightning's `model.`.
    levels = zip(*(key.split(".")[:-1] for key in state), strict=False)
    shared = len(list(takewhile(lambda parts: len(set(parts)) == 1, levels)))
    tries = [{k.split(".", n)[n]: x for k, x in state.items()} for n in range(shared + 1)]
    if not any(each.keys() <= own.keys() for each in tries):
        tries += [_timm_filtered(module, each) for each in tries]
    best = max(tries, key=lambda each: (len(each.keys() & own), -len(each)))
    return {own.get(key, key): x for key, x in best.items()}


def _unwrapped(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)


def _timm_filtered(module: nn.Module, state: StateDict) -> StateDict:
    """With the keys of torchvision or of the model's authors turned into timm's."""
    source = inspect.getmodule(type(module))
    convert = next((getattr(source, name) for name in _TIMM_FILTERS if hasattr(source, name)), None)
    if convert is None:
        return state
    takes_model = len(inspect.signature(convert).parameters) > 1
    try:
        converted = convert(dict(state), *[module][:takes_model])
    except (AssertionError, LookupError, RuntimeError, ValueError):  # another model's keys
        return state
    # A filter also resizes position embeddings, which would give another model than the user's.
    resized = {k: x for k, x in state.items() if converted.get(k, x).numel() != x.numel()}
    return {**converted, **resized}


def _load(module: nn.Module, state: StateDict, problem: str) -> None:
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        lines = str(error).splitlines()[1:4] or [str(error)]
        raise InputError(f"{problem}: {'; '.join(line.strip()[:130] for line in lines)}") from error
