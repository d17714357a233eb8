"""Refuse the graphs whose changes in place would make them differ once they are rewritten."""

import inspect
import operator
from types import FunctionType
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from advfast.engine.graph import Graph, Node, Untraceable
from advfast.trees import leaves

# Whether these return their input's memory depends on its layout or type, which a graph changes.
_VIEW_OR_COPY = frozenset(
    "view view_as reshape reshape_as flatten Flatten ravel contiguous"  # noqa: SIM905
    " to type type_as float half bfloat16".split()
)
# These always return new memory. Any other op is taken to return its first argument's.
_NEW_MEMORY = frozenset(
    "Conv2d ConvTranspose2d Linear BatchNorm2d LayerNorm GroupNorm conv2d linear batch_norm"  # noqa: SIM905
    " layer_norm group_norm add sub mul truediv matmul cat clone size new_zeros zeros".split()
)


def arguments(node: Node) -> dict[str, Any]:
    """Those of a call to a function written in Python, by name and with their defaults."""
    bound = inspect.signature(node.target).bind(*node.args, **node.kwargs)
    bound.apply_defaults()
    return bound.arguments


def writes_in_place(node: Node) -> bool:
    """To its first argument."""
    target = node.target
    if isinstance(target, nn.Module):
        idle = node.name.startswith("Dropout") and not target.training
        return getattr(target, "inplace", False) and not idle
    if getattr(operator, node.name, None) is target:
        return node.name == "setitem" or (node.name.startswith("i") and node.name != "invert")
    named = arguments(node) if isinstance(target, FunctionType) else {}
    return node.name.endswith("_") or bool(named.get("inplace"))


def check_writes(graph: Graph) -> None:
    memory: dict[Node, Any] = {}  # the node or the module's tensor whose memory it may be
    uncertain: set[Any] = set()
    for node in graph.nodes:
        if node.kwargs.get("out") is not None:
            raise Untraceable(f"it calls {node.name} with `out`")
        first: Any = next((x for x in leaves((node.args, node.kwargs)) if _is_value(x)), node)
        owner = memory.get(first, first)
        if writes_in_place(node):
            if isinstance(owner, Tensor):
                raise Untraceable(f"{node.name} changes a tensor that outlives the call")
            if owner in graph.inputs and graph.branches:  # its own code may have to start again
                raise Untraceable(f"it branches on a size, and {node.name} changes its input")
            if owner in uncertain:
                raise Untraceable(f"{node.name} works in place on what may be a view or a copy")
        if node.name in _VIEW_OR_COPY:
            uncertain.add(owner)
        memory[node] = node if node.name in _NEW_MEMORY else owner


def _is_value(leaf: Any) -> bool:
    return isinstance(leaf, Node | Tensor)


def check_frozen(graph: Graph) -> None:
    """Its weights must need no gradient, and its statistics must stay as they are."""
    for node in graph.nodes:
        layer = node.target if isinstance(node.target, nn.Module) else None
        held = [*vars(layer).values(), *layer.parameters()] if layer else leaves(node.args)
        if any(isinstance(x, Tensor) and x.requires_grad for x in held):
            raise Untraceable(f"a weight of {node.name} needs a gradient")
        if layer:
            learns = layer.training and next(layer.buffers(), None) is not None
        else:
            named = arguments(node) if node.target in (F.batch_norm, F.instance_norm) else {}
            by_batch = named.get("training") or named.get("use_input_stats")
            learns = bool(by_batch) and named["running_mean"] is not None
        if learns:
            raise Untraceable(f"{node.name} updates its statistics")
