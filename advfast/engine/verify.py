"""Run a module and its graph side by side, since a kernel of ours or of torch's may be at fault.

The module is pure, or it would have no graph, so the extra calls leave no trace. The input is made
up, so that the verdict does not depend on which batch came first.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from advfast.engine.graph import Untraceable
from advfast.engine.mixing import mixing
from advfast.ops.precision import autocast, ieee_fp32
from advfast.trees import leaves

# In relative norm. Round-off flips a few ReLUs, which moves a gradient far more than an output.
_OUTPUT_TOLERANCE, _GRADIENT_TOLERANCE = 1e-3, 5e-2

Function = Callable[..., Any]


def verify(
    module: Function, graph: Function, inputs: Sequence[Tensor], gradient: bool
) -> list[Any]:
    """The module's outputs, flat, for contiguous inputs like these. Raises `Untraceable`."""
    device = inputs[0].device
    with (
        aside(device),
        torch.set_grad_enabled(gradient),
        saved_tensors_hooks(Tensor.detach, lambda x: x),  # or a checkpoint around us would count
    ):
        probes = made_up(inputs)
        before = _random_state(device)
        expected, expected_grads = _results(module, probes)
        if not torch.equal(before, _random_state(device)):
            raise Untraceable("it draws random numbers, and another layout would change them")
        actual, grads = _results(graph, probes)
    if not all(_close(*pair, _OUTPUT_TOLERANCE) for pair in zip(actual, expected, strict=True)):
        raise Untraceable("the tuned kernels gave other outputs")
    if not all(
        _close(*pair, _GRADIENT_TOLERANCE) for pair in zip(grads, expected_grads, strict=True)
    ):
        raise Untraceable("the tuned kernels gave another gradient")
    return expected


@contextmanager
def aside(device: torch.device) -> Iterator[None]:
    """For a run in fp32 that leaves the random state, and any mixer, as it was."""
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus), autocast(device, torch.float32), ieee_fp32(), mixing(None):
        yield


def made_up(inputs: Sequence[Tensor]) -> list[Tensor]:
    """Like the first two rows of `inputs`."""
    draws = torch.Generator().manual_seed(0)
    return [_probe(x, inputs[0].shape[:1], draws) for x in inputs]


def _probe(x: Tensor, batch: torch.Size, draws: torch.Generator) -> Tensor:
    x = x.detach()[:2] if x.dim() > 1 and x.shape[:1] == batch else x.detach()
    if not x.is_floating_point():
        return x
    return torch.rand(x.shape, generator=draws, dtype=torch.float32, device="cpu").to(x.device)


def _random_state(device: torch.device) -> Tensor:
    gpu = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return torch.cat([torch.get_rng_state(), *gpu])


def _results(function: Function, probes: list[Tensor]) -> tuple[list[Any], Sequence[Tensor]]:
    wanted = [x.requires_grad_() for x in probes if x.is_floating_point()]
    try:
        outputs = leaves(function(*(x.clone() for x in probes)))  # it may work in place
        ends = [y for y in outputs if isinstance(y, Tensor) and y.requires_grad]
        if not ends:
            return outputs, [torch.zeros_like(x) for x in wanted]
        draws = torch.Generator().manual_seed(0)
        outer = [torch.randn(y.shape, generator=draws, device="cpu").to(y) for y in ends]
        return outputs, torch.autograd.grad(ends, wanted, outer, materialize_grads=True)
    except (RuntimeError, ValueError, TypeError, LookupError, AssertionError) as error:
        raise Untraceable(f"checking it on two rows raised {error!r:.200}") from None


def _close(actual: Any, expected: Any, tolerance: float) -> bool:
    if not isinstance(expected, Tensor):
        return type(actual) is type(expected)  # a size or a constant, or a tuple of torch's own
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    a, b = (x.detach().float().nan_to_num(0, 0, 0) for x in (actual, expected))
    return bool((a - b).norm() <= tolerance * b.norm())
