"""One module's graph for one kind of call, from the trace to the checked result."""

import operator
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from advfast.engine.effects import check_frozen, check_writes
from advfast.engine.fold import cast, fold, simplify
from advfast.engine.graph import Graph, Untraceable
from advfast.engine.guards import Unwritten
from advfast.engine.lowered import Lowered
from advfast.engine.program import Arena
from advfast.engine.region import has_layers
from advfast.engine.trace import trace
from advfast.engine.verify import verify
from advfast.trees import leaves, map_leaves

_WORTHWHILE = ("Conv2d", "ConvTranspose2d", "Linear", "MultiheadAttention", "conv2d", "linear")


class Compiled:
    """It may run only once it is `verified`, and while its `guards` and `weights` hold.

    Raises `Untraceable`.
    """

    def __init__(
        self,
        module: nn.Module,
        call: tuple[Any, Any],
        device: torch.device,
        dtype: torch.dtype,
        arena: Arena,
    ) -> None:
        traced, self.guards = trace(module, *call)
        check_writes(traced)
        if not any(node.name in _WORTHWHILE for node in traced.nodes):
            raise Untraceable("it has no convolution or linear layer to speed up")
        self._simple, self._dtype, self._arena = simplify(traced), dtype, arena
        self.branches = traced.branches
        self._lowers = device.type == "cpu" and has_layers(dtype)
        self.verified: set[bool] = set()  # with a gradient, and without
        self._orders: list[tuple[int, ...] | None] = []
        self.renew()

    def renew(self) -> None:
        """Take the present values of the weights. The trace and its check do not depend on them."""
        weights = _weights(self._simple)
        if any(x.is_floating_point() and x.dtype is not torch.float32 for x in weights):
            raise Untraceable("its weights are not fp32")
        check_frozen(self._simple)
        graph = self._tuned(self._dtype)
        copied = weights - _weights(graph) if isinstance(graph, Graph) else weights
        self.graph, self.weights = graph, Unwritten(x for x in copied if x.numel())

    def _tuned(self, dtype: torch.dtype) -> Graph | Lowered:
        return (
            Lowered(self._simple, self._arena) if self._lowers else cast(fold(self._simple), dtype)
        )

    def verify(self, module: Callable[..., Any], inputs: Sequence[Tensor], gradient: bool) -> None:
        # Always in fp32: the round-off of bf16 would hide a wrong gradient.
        graph = self.graph if self._dtype is torch.float32 else self._tuned(torch.float32)
        self._orders = list(map(_order, verify(module, graph, inputs, gradient)))
        self.verified |= {False, gradient}

    def __call__(self, *inputs: Tensor) -> Any:
        """Outputs and gradients are laid out as the module's would be, so that `.view` works."""
        output = self.graph(*map(_with_plain_gradient, inputs))
        if any(map(is_channels_last, inputs)):
            return output
        orders = iter(self._orders)
        return map_leaves(lambda y: _in_order(y, next(orders)), output)

    def describe(self) -> str:
        graph = self.graph
        fused, nodes = graph.last_run() if isinstance(graph, Lowered) else (0, graph.nodes)
        in_torch = Counter(x.name for x in nodes if x.target not in (operator.getitem, getattr))
        rest = ", ".join(f"{name} ({count})" for name, count in in_torch.most_common())
        return f"{fused} fused layers in C++; in torch: {rest or 'nothing'}"


def _weights(graph: Graph) -> Counter[Tensor]:
    """The module's tensors that the graph's own nodes read, and how often."""
    found: list[Any] = []
    for node in graph.nodes:
        found += leaves((node.args, node.kwargs))
        if isinstance(layer := node.target, nn.Module):
            found += [*layer.parameters(), *layer.buffers(), *vars(layer).values()]
    return Counter(x for x in found if isinstance(x, Tensor))


def is_channels_last(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dim() == 4 and x.stride(1) == 1 and not x.is_contiguous()


def _with_plain_gradient(x: Tensor) -> Tensor:
    if x.requires_grad and x.dim() == 4 and x.is_contiguous() and torch.is_grad_enabled():
        x = x.view_as(x)
        x.register_hook(lambda grad: grad if grad is None else grad.contiguous())
    return x


def _order(y: Any) -> tuple[int, ...] | None:
    """Its dimensions, outermost first."""
    if not isinstance(y, Tensor):
        return None
    return tuple(range(y.dim())) if y.is_contiguous() else y.dim_order()


def _in_order(y: Any, order: tuple[int, ...] | None) -> Any:
    if order is None or y.dim() != len(order) or (moved := y.permute(order)).is_contiguous():
        return y
    if sorted(order, key=lambda axis: -y.stride(axis)) == list(order):  # such as a slice
        return y
    return moved.contiguous().permute([order.index(axis) for axis in range(len(order))])
