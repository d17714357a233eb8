"""Replace each run of a graph's nodes that the C++ layers cover with one fused region."""

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from advfast.engine import layers
from advfast.engine.plan import Unsupported, require
from advfast.engine.program import Pool
from advfast.engine.region import Region, Step
from advfast.engine.trace import call_instead, called, in_place

MAP_LAYERS: dict[type, Callable[[Any], layers.Layer]] = {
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
_RELUS = (F.relu, F.relu_, torch.relu, "relu", "relu_")


def cropped(x: Any, like: Any) -> Any:
    """The top left of `x`: odd sizes come back from a stride-2 round trip a little larger."""
    if isinstance(x, fx.Proxy):  # a trace keeps it as one node
        return x.tracer.create_proxy("call_function", cropped, (x, like), {})
    return x if x.shape[2:] == like.shape[2:] else x[:, :, : like.shape[2], : like.shape[3]]


class _Run:
    """Neighbouring nodes, and the steps that they come to."""

    def __init__(self, traced: fx.GraphModule) -> None:
        self.traced = traced
        self.nodes: list[fx.Node] = []
        self.steps: dict[fx.Node, Step] = {}

    def take(self, node: fx.Node) -> None:
        step = self._step(node)
        require(all(isinstance(source, fx.Node) for source in step.sources))
        step.name, self.steps[node] = node, step
        self.nodes.append(node)

    def _open(self, node: Any) -> Step | None:
        """The step that makes `node`, if its one user can be merged into its end."""
        step = self.steps.get(node)
        if step is None or len(node.users) > 1 or step.relu:
            return None
        return None if step.layer is None or isinstance(step.layer, layers.Crop) else step

    def _step(self, node: Any) -> Step:
        module, args = called(self.traced, node), node.args
        function = node.target if node.op in ("call_function", "call_method") else None
        if type(module) in MAP_LAYERS:
            return Step(node, MAP_LAYERS[type(module)](module), args)

        # The rest may be anything but feature maps, unless they follow one of those.
        require(args and any(source in self.steps for source in node.all_input_nodes))
        if type(module) in (nn.MaxPool2d, nn.AvgPool2d):
            return Step(node, layers.Pool(type(module) is nn.AvgPool2d, vars(module)), args)
        if function in _POOLS:
            require(len(node.all_input_nodes) == 1)
            given = dict(zip(_POOLS[function], args, strict=False)) | node.kwargs
            return Step(node, layers.Pool(function is F.avg_pool2d, given), args[:1])
        if function is cropped:
            return Step(node, layers.Crop(), args)
        if function in (torch.cat, torch.concat):
            require(isinstance(args[0], list | tuple))
            require((args[1:], node.kwargs) in (((1,), {}), ((), {"dim": 1})))
            return Step(node, None, args[0])
        if type(module) is nn.ReLU or function in _RELUS:
            return self._relu(node, module)
        if function is in_place and args[2] == "iadd":
            self._require_unshared(args[0])
            function, args = operator.add, args[:2]
        require(function in (operator.add, torch.add) and len(args) == 2 and not node.kwargs)
        require(all(isinstance(arg, fx.Node) and arg.op != "get_attr" for arg in args))
        for source, other in (args, args[::-1]):
            step = self._open(source)
            if step and step.add is None and source is not other:
                del self.steps[source]  # it moves to the end, after `other`
                step.add = other
                return step
        return Step(node, layers.Same(), args[:1], add=args[1])

    def _require_unshared(self, node: fx.Node) -> None:
        """For a change in place, which the steps make on a copy."""
        require(node in self.steps and len(node.users) == 1)
        require(not isinstance(self.steps[node].layer, layers.Crop))

    def _relu(self, node: Any, module: nn.Module | None) -> Step:
        source = node.args[0]
        if self._open(source):
            step = self.steps.pop(source)
            step.relu = True
            return step
        inplace = getattr(module, "inplace", node.kwargs.get("inplace") or any(node.args[1:]))
        if inplace or node.target in (F.relu_, "relu_"):
            self._require_unshared(source)
        return Step(node, layers.Same(), [source], relu=True)

    def replace(self, pool: Pool, training: bool) -> None:
        graph, inside = self.traced.graph, set(self.nodes)
        sources = (source for node in self.nodes for source in node.all_input_nodes)
        inputs = [source for source in dict.fromkeys(sources) if source not in inside]
        outputs = [node for node in self.nodes if not inside.issuperset(node.users)]
        if not outputs:
            return
        plain = fx.Graph()
        copies = {source: plain.placeholder(f"x{index}") for index, source in enumerate(inputs)}
        for node in self.nodes:
            copies[node] = plain.node_copy(node, copies.__getitem__)
        plain.output(tuple(copies[node] for node in outputs))
        reference = fx.GraphModule(self.traced, plain)
        region = Region(list(self.steps.values()), inputs, outputs, reference, pool, training)
        with graph.inserting_before(self.nodes[-1].next):
            call = graph.create_node(
                "call_module", self.nodes[0].name, tuple(inputs), name="region"
            )
            call_instead(self.traced, call, region)
            for index, node in enumerate(outputs):
                node.replace_all_uses_with(graph.call_function(operator.getitem, (call, index)))
        for node in reversed(self.nodes):
            graph.erase_node(node)


class _Linear(nn.Module):
    """A linear layer, as a convolution of images of one pixel."""

    def __init__(self, linear: nn.Linear, pool: Pool) -> None:
        super().__init__()
        self.linear = linear
        step = Step("y", layers.Convolution(linear), ["x"])
        self.region = Region([step], ["x"], ["y"], _OnPixels(linear), pool)

    def forward(self, x: Tensor) -> Tensor:
        if x.dim() == 0 or x.numel() == 0:
            return self.linear(x)
        (y,) = self.region(x.reshape(-1, x.shape[-1], 1, 1))
        return y.view(*x.shape[:-1], -1)


class _OnPixels(nn.Sequential):
    def forward(self, input: Tensor) -> tuple[Tensor]:
        return (self[0](input.flatten(1)),)


def lower(traced: fx.GraphModule, pool: Pool, training: bool = False) -> None:
    """Rewrite `traced` in place. With `training`, its weights get gradients and may change."""
    run = _Run(traced)
    for node in list(traced.graph.nodes):
        try:
            run.take(node)
        except Unsupported:
            run.replace(pool, training)
            run, module = _Run(traced), called(traced, node)
            if type(module) is nn.Linear and not training:
                call_instead(traced, node, _Linear(module, pool))
    traced.graph.lint()
    traced.recompile()
