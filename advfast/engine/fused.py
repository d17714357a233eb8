"""A network in training, run on the C++ layers."""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from advfast.engine.effects import check_writes
from advfast.engine.fold import simplify
from advfast.engine.graph import Untraceable
from advfast.engine.guards import Guards
from advfast.engine.lowered import Lowered
from advfast.engine.program import Arena
from advfast.engine.trace import trace
from advfast.ops.dispatch import backend_for, untraced

_GRAPHS: WeakKeyDictionary[nn.Module, tuple[Lowered, Guards]] = WeakKeyDictionary()


def fused(network: nn.Module, x: Tensor) -> Tensor:
    """`network(x)`, with the same gradients and running statistics."""
    learns = all(module.training for module in network.modules()) and torch.is_grad_enabled()
    if not (learns and backend_for(x) == "cpp" and untraced([x])):
        return network(x)
    if network not in _GRAPHS or not _GRAPHS[network][1].hold():
        try:
            graph, guards = trace(network, (x,), {})
            check_writes(graph)
        except Untraceable:  # such as for a hook, which may be gone by the next step
            return network(x)
        if graph.branches:  # it could not start again, having updated its statistics
            return network(x)
        _GRAPHS[network] = Lowered(simplify(graph), Arena(), training=True), guards
    return _GRAPHS[network][0](x)
