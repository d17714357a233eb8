"""Simplify a frozen graph, and fit what torch runs of it to channels-last."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from advfast.engine import thrifty
from advfast.engine.effects import arguments
from advfast.engine.graph import Graph, MethodCall, Node
from advfast.engine.workarounds import avg_pool2d
from advfast.trees import leaves

_CONV2D = {"input": None, "weight": None, "bias": None, "stride": 1, "padding": 0, "dilation": 1}
_AVG_POOL = (
    "kernel_size", "stride", "padding", "ceil_mode", "count_include_pad", "divisor_override"
)  # fmt: skip
_DO_NOTHING = (nn.Identity, nn.Dropout, nn.Dropout2d)  # in evaluation mode


def _with_layers(graph: Graph) -> Graph:
    """Call layers where the module calls their functions, as subclasses of layers do."""

    def rule(node: Node) -> Node:
        if node.target not in (F.batch_norm, F.conv2d, F.linear) or node.sources != [
            *node.args[:1]
        ]:
            return node
        with torch.device("meta"):
            layer, given = _layer(node)
        if layer is None:
            return node
        for name in ("weight", "bias", "running_mean", "running_var"):
            if name in given:
                tensor = given[name]
                wrap = name in ("weight", "bias") and type(tensor) is Tensor
                setattr(layer, name, nn.Parameter(tensor, False) if wrap else tensor)
        return Node(layer.eval(), node.args[:1])

    return graph.rewrite(rule)


def _layer(node: Node) -> tuple[nn.Module | None, dict[str, Any]]:
    """A layer that is still to get its tensors, and the function's arguments by name."""
    if node.target is F.batch_norm:
        given = arguments(node)
        if given["training"] or given["weight"] is None or given["bias"] is None:
            return None, given
        return _AnyBatchNorm(len(given["weight"]), given["eps"]), given
    given = _CONV2D | dict(zip([*_CONV2D, "groups"], node.args, strict=False)) | node.kwargs
    shape, groups = given["weight"].shape, given.get("groups", 1)
    if node.target is F.linear:
        return (nn.Linear(shape[1], shape[0]) if len(shape) == 2 else None), given
    window = given["stride"], given["padding"], given["dilation"]
    return nn.Conv2d(shape[1] * groups, shape[0], shape[2:], *window, groups), given


class _AnyBatchNorm(nn.BatchNorm2d):
    """Like the function, it takes any number of dimensions."""

    def forward(self, input: Tensor) -> Tensor:
        statistics = self.running_mean, self.running_var
        return F.batch_norm(input, *statistics, self.weight, self.bias, eps=self.eps)


def simplify(graph: Graph) -> Graph:
    """Drop the layers that do nothing, and let a view be a copy where it must."""

    def rule(node: Node) -> Node:
        if type(node.layer) in _DO_NOTHING and not node.layer.training:
            return node.args[0]
        # Channels-last strides allow fewer views.
        if isinstance(node.target, MethodCall) and node.name in ("view", "view_as"):
            sizes = not any(isinstance(x, torch.dtype) for x in leaves(node.args))
            if sizes and not node.kwargs:
                node.target = MethodCall(node.name.replace("view", "reshape"))
        return node

    return graph.rewrite(rule)


def fold(graph: Graph) -> Graph:
    """Fold each batch norm into the convolution before it."""
    graph = _with_layers(graph)
    uses = (graph.uses[node] for node in graph.nodes)
    only_user: set[Node] = set()  # convolutions that have just one

    def merge(node: Node) -> Node:
        alone, norm = next(uses) == 1, node.layer
        if isinstance(norm, nn.BatchNorm2d) and norm.running_mean is not None:
            source = node.args[0]
            if source in only_user:
                transposed = type(source.target) is nn.ConvTranspose2d
                fused = fuse_conv_bn_eval(source.target, norm, transposed)
                source.target = fused.requires_grad_(False)
                only_user.remove(source)
                return source
        kind = type(node.layer)
        foldable = kind is nn.Conv2d or (kind is nn.ConvTranspose2d and node.layer.groups == 1)
        if alone and foldable and not node.layer.training:
            only_user.add(node)
        return node

    return graph.rewrite(merge)


def _named(name: str, function: Callable[..., Tensor], *args: Any) -> Callable[..., Tensor]:
    bound: Any = partial(function, *args)
    bound.__name__ = name
    return bound


def cast(graph: Graph, dtype: torch.dtype) -> Graph:
    """Lay out and cast the weights that torch runs, which autocast would do at every call."""

    def rule(node: Node) -> Node:
        kind = type(node.layer)
        if kind is nn.Conv2d:
            layer = copy.deepcopy(node.layer).to(dtype).to(memory_format=torch.channels_last)
            node.target = _named(node.name, thrifty.convolve, layer)
        elif isinstance(norm := node.layer, nn.BatchNorm2d) and norm.running_var is not None:
            scale = (norm.running_var + norm.eps).rsqrt() * (norm.weight if norm.affine else 1)
            node.target = _named(
                node.name, thrifty.normalise, copy.deepcopy(norm), scale[:, None, None]
            )
        elif kind is nn.Linear and dtype is not torch.float32:
            node.target = copy.deepcopy(node.layer).to(dtype)
        elif kind is nn.AvgPool2d:
            return Node(avg_pool2d, (*node.args, *(getattr(node.layer, x) for x in _AVG_POOL)))
        elif node.target is F.avg_pool2d:
            node.target = avg_pool2d
        return node

    return graph.rewrite(rule)
