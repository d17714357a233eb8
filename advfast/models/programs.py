"""Models that are code: in a Python file, in TorchScript, or exported as .pt2."""

import inspect
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from advfast.errors import InputError
from advfast.shapes import Shape
from advfast.trees import leaves, map_leaves
from advfast.user_code import check_may_run, names_object, resolved

_SUFFIXES = (".pt2", ".pt", ".pth", ".ts", ".jit", ".torchscript")


def is_program(name: str) -> bool:
    return names_object(name) or name.strip().lower().endswith(_SUFFIXES)


def load_program(name: str) -> tuple[Any, Shape | None]:
    """A module or a `Classifier`, and the shape of its images if it was saved with one."""
    if names_object(name):
        return _built(resolved(name), name), None
    check_may_run(file := Path(name.strip()))
    try:
        if file.suffix.lower() == ".pt2":
            return _exported(torch.export.load(file))
        with warnings.catch_warnings(action="ignore"):  # torch deprecates TorchScript
            return torch.jit.load(file, map_location="cpu"), None
    except InputError:
        raise
    except Exception as error:  # torch's readers raise many kinds
        raise InputError(
            f"{file} is not a model in TorchScript or .pt2 ({str(error)[:120]}). Give weights"
            f" with their architecture: resnet18={file}, or FILE.py:FUNCTION={file}"
        ) from error


class _Function(nn.Module):
    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, images: Tensor) -> Any:
        return self.function(images)


def _built(found: Any, name: str) -> Any:
    """A class or a function of no arguments makes the model. One of the images is the model."""
    if isinstance(found, nn.Module) or not callable(found):
        return found
    if inspect.isfunction(found):
        try:
            inspect.signature(found).bind()
        except TypeError:
            return _Function(found)
    try:
        return found()
    except Exception as error:  # the user's code may raise anything
        raise InputError(f"{name}() fails: {error!r}") from error


class _FixedBatch(nn.Module):
    """Any number of images, through a program that was exported for `count`."""

    def __init__(self, program: nn.Module, count: int) -> None:
        super().__init__()
        self.program, self.count = program, count

    def forward(self, images: Tensor) -> Any:
        padded = torch.cat([images, images[:1].expand(-len(images) % self.count, -1, -1, -1)])
        results = [self.program(piece) for piece in padded.split(self.count)]
        parts = zip(*map(leaves, results), strict=True)
        return map_leaves(lambda _: torch.cat(next(parts))[: len(images)], results[0])


def _exported(program: torch.export.ExportedProgram) -> tuple[nn.Module, Shape | None]:
    names = program.graph_signature.user_inputs
    inputs = [node.meta["val"] for node in program.graph.nodes if node.name in names]
    if len(inputs) != 1 or inputs[0].dim() != 4:
        raise InputError("an exported model must take one batch of (N, C, H, W) images")
    count, *sides = inputs[0].shape
    module = _FixedBatch(program.module(), count) if isinstance(count, int) else program.module()
    return module, Shape(*sides) if all(isinstance(side, int) for side in sides) else None
