"""Replace each run of a graph's nodes that the C++ layers cover with one fused region."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advfast.engine import layers
from advfast.engine.effects import writes_in_place
from advfast.engine.graph import Graph, MethodCall, Node, substitute
from advfast.engine.plan import Unsupported, require
from advfast.engine.program import Arena
from advfast.engine.region import Region, Step

_MAP_LAYERS: dict[type, Callable[[Any], layers.Layer]] = {
    nn.Conv2d: layers.Convolution,
    nn.ConvTranspose2d: layers.Convolution,
    nn.BatchNorm2d: layers.Norm,
    nn.ReflectionPad2d: layers.Reflect,
}
_POOL = ("input", "kernel_size", "stride", "padding")
_POOLS = {
    F.max_pool2d: (*_POOL, "dilation", "ceil_mode", "return_indices"),
    F.avg_pool2d: (*_POOL, "ceil_mode", "count_include_pad", "divisor_override"),
}
_RELUS = (F.relu, F.relu_, torch.relu, MethodCall("relu"), MethodCall("relu_"))


class _Run:
    """Neighbouring nodes, and the steps that they come to."""

    def __init__(self, graph: Graph) -> None:
        self.uses = graph.uses
        self.nodes: list[Node] = []
        self.steps: dict[Node, Step] = {}

    def take(self, node: Node) -> None:
        step = self._step(node)
        require(all(isinstance(source, Node) for source in step.sources))
        step.name, self.steps[node] = node, step
        self.nodes.append(node)

    def _open(self, node: Any) -> Step | None:
        """The step that makes `node`, if its one user can be merged into its end."""
        step = self.steps.get(node)
        if step is None or self.uses[node] > 1 or step.relu:
            return None
        return None if step.layer is None or isinstance(step.layer, layers.Crop) else step

    def _step(self, node: Node) -> Step:
        layer, function, args = node.layer, node.target, node.args
        for kind, lowered in _MAP_LAYERS.items():
            if isinstance(layer, kind):
                return Step(node, lowered(layer), args)

        # The rest may be anything but feature maps, unless they follow one of those.
        require(args and any(source in self.steps for source in node.sources))
        if type(layer) in (nn.MaxPool2d, nn.AvgPool2d):
            return Step(node, layers.Pool(type(layer) is nn.AvgPool2d, vars(layer)), args)
        if function in _POOLS:
            require(len(node.sources) == 1)
            given = dict(zip(_POOLS[function], args, strict=False)) | node.kwargs
            return Step(node, layers.Pool(function is F.avg_pool2d, given), args[:1])
        if function is layers.cropped:
            return Step(node, layers.Crop(), args)
        if function in (torch.cat, torch.concat):
            require(isinstance(args[0], list | tuple))
            require((args[1:], node.kwargs) in (((1,), {}), ((), {"dim": 1})))
            return Step(node, None, args[0])
        if type(layer) is nn.ReLU or function in _RELUS:
            return self._relu(node)
        if function is operator.iadd:
            self._require_unshared(args[0])
        require(function in (operator.add, operator.iadd, torch.add) and not node.kwargs)
        require(len(args) == 2 and all(isinstance(arg, Node) for arg in args))
        for source, other in (args, args[::-1]):
            step = self._open(source)
            if step and step.add is None:
                del self.steps[source]  # it moves to the end, after `other`
                step.add = other
                return step
        return Step(node, layers.Same(), args[:1], add=args[1])

    def _require_unshared(self, node: Node) -> None:
        """For a change in place, which the steps make on a copy."""
        require(node in self.steps and self.uses[node] == 1)
        require(not isinstance(self.steps[node].layer, layers.Crop))

    def _relu(self, node: Node) -> Step:
        source = node.args[0]
        if self._open(source):
            step = self.steps.pop(source)
            step.relu = True
            return step
        if writes_in_place(node):
            self._require_unshared(source)
        return Step(node, layers.Same(), [source], relu=True)

    def region(self, arena: Arena, training: bool) -> Region | None:
        """None if nothing reads its results."""
        inside, own = set(self.nodes), Graph((), self.nodes, None).uses
        inputs = [source for source in own if source not in inside]
        outputs = [node for node in self.nodes if self.uses[node] > own[node]]
        reference = Graph(inputs, self.nodes, tuple(outputs))
        steps = list(self.steps.values())
        return Region(steps, inputs, outputs, reference, arena, training) if outputs else None


class Linear:
    """A linear layer, as a convolution of images of one pixel."""

    def __init__(self, linear: nn.Linear, arena: Arena) -> None:
        self.forward = forward = linear.forward
        step = Step("y", layers.Convolution(linear), ["x"])
        self.region = Region([step], ["x"], ["y"], lambda x: (forward(x.flatten(1)),), arena)

    def __call__(self, x: Tensor) -> Tensor:
        if x.dim() == 0 or x.numel() == 0:
            return self.forward(x)
        (y,) = self.region(x.reshape(-1, x.shape[-1], 1, 1))
        return y.view(*x.shape[:-1], -1)


def _runs(graph: Graph) -> Iterator[_Run | Node]:
    run = _Run(graph)
    for node in graph.nodes:
        try:
            run.take(node)
        except Unsupported:
            yield from (run, node)
            run = _Run(graph)
    yield run


def lower(graph: Graph, arena: Arena, training: bool = False) -> Graph:
    """With `training`, its weights get gradients and may change."""
    nodes: list[Node] = []
    renamed: dict[Node, Node] = {}

    def add(target: Any, args: Any, kwargs: Any) -> Node:
        nodes.append(Node(target, *substitute((tuple(args), kwargs), renamed)))
        return nodes[-1]

    for item in _runs(graph):
        if isinstance(item, Node):
            fused = type(item.layer) is nn.Linear and not training
            target = Linear(item.layer, arena) if fused else item.target
            renamed[item] = add(target, item.args, item.kwargs)
        elif region := item.region(arena, training):
            call = add(region, region.inputs, {})
            for index, output in enumerate(region.outputs):
                renamed[output] = add(operator.getitem, (call, index), {})  # type: ignore[index]
    return Graph(graph.inputs, nodes, substitute(graph.output, renamed))
