"""A network in training, run on the C++ layers."""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from advfast.engine.lower import lower
from advfast.engine.program import Pool
from advfast.engine.trace import hooked, trace
from advfast.ops.dispatch import backend_for, untraced

_GRAPHS: WeakKeyDictionary[nn.Module, tuple[list[int], nn.Module]] = WeakKeyDictionary()


def fused(network: nn.Module, x: Tensor) -> Tensor:
    """`network(x)`, with the same gradients and running statistics. It must be traceable."""
    modules = list(network.modules())
    learns = all(m.training and not hooked(m) for m in modules) and torch.is_grad_enabled()
    if not (learns and backend_for(x) == "cpp" and untraced([x])):
        return network(x)
    layers = list(map(id, modules))
    if network not in _GRAPHS or _GRAPHS[network][0] != layers:
        graph = trace(network)
        lower(graph, Pool(), training=True)
        _GRAPHS[network] = layers, graph
    return _GRAPHS[network][1](x)
