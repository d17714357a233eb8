"""A user's loss and generator network, checked before a training starts."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from advfast.engine.frozen import frozen_copy
from advfast.engine.snapshot import isolated_copy
from advfast.errors import InputError
from advfast.ops.seeds import seeded
from advfast.shapes import Shape
from advfast.training.identity import probe, probe_images
from advfast.transfer.generator.model import Generator
from advfast.user_code import code_digest, name_of, resolved

_CPU = torch.device("cpu")


def install(
    code: dict[str, Any], generator: Generator, classes: int, device: torch.device
) -> dict[str, Any]:
    """Check the user's code, give `generator` any network in it, and return what identifies it."""
    record: dict[str, Any] = {
        f"{key}_fingerprint": code_digest(code[key]) for key in ("method", "loss") if key in code
    }
    if "loss" in code:
        _check_loss(code["loss"], classes, device)
    if "generator" in code:
        generator.network = own_network(code["generator"])
        if not any(weight.requires_grad for weight in generator.network.parameters()):
            raise InputError("the generator has no weights to train")
        record["generator"] = probed_network(generator.network, generator.inputs, generator.shape)
    return record


@torch.enable_grad()
def _check_loss(
    loss: Callable[[Tensor, Tensor], Tensor], classes: int, device: torch.device
) -> None:
    with seeded(0, device):
        logits = torch.randn(6, classes, device=device, requires_grad=True)
        value = loss(logits, torch.arange(6, device=device) % classes)
    if not (isinstance(value, Tensor) and value.numel() in (1, 6) and value.requires_grad):
        raise InputError(
            f"{name_of(loss)}(logits, targets) must return a tensor with a gradient: one value, or"
            " one for each image"
        )


def own_network(given: Any) -> nn.Module:
    """A copy of a module, or what a class or a function of no arguments makes."""
    given = resolved(given)
    network = given() if callable(given) and not isinstance(given, nn.Module) else given
    if not isinstance(network, nn.Module):
        raise InputError(f"a generator is an nn.Module, unlike {name_of(network)}")
    return isolated_copy(network, {})


@torch.no_grad()
def probed_network(network: nn.Module, inputs: int, shape: Shape) -> dict[str, Any]:
    """Its output under fixed weights, which tells its code whatever it has learned."""
    twin, draws = frozen_copy(network).cpu(), np.random.RandomState(0)
    for weight in twin.parameters():
        values = draws.standard_normal(weight.shape) / weight.shape[1:].numel() ** 0.5
        weight.copy_(torch.as_tensor(values))
    for buffer in twin.buffers():
        if buffer.is_floating_point():
            buffer.fill_(1)
    images, wanted = probe_images(shape._replace(channels=inputs), _CPU), (2, *shape)
    problem = f"the generator must map {tuple(images.shape)} images to a tensor of {wanted}"
    try:
        with seeded(0, _CPU):
            output = twin(images)
    except Exception as error:  # the user's code may raise anything
        raise InputError(f"{problem}, but fails: {error}") from error
    if getattr(output, "shape", None) != wanted:
        raise InputError(f"{problem}, not {getattr(output, 'shape', type(output).__name__)}")
    return probe(output)
