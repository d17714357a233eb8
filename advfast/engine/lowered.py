"""A graph that runs as regions of C++ layers, with torch between them."""

import threading
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from advfast.engine.attention import Scores
from advfast.engine.builder import Builder
from advfast.engine.effects import writes_in_place
from advfast.engine.graph import Graph, Node, substitute
from advfast.engine.lower import Lowering, Seen, holds
from advfast.engine.program import Arena
from advfast.engine.region import Region, has_layers, unobserved
from advfast.engine.steps import fuse, needed
from advfast.engine.views import Count, Repeated, Sizes, View
from advfast.native import extension
from advfast.ops.dispatch import backend_for
from advfast.trees import leaves, map_leaves

_BRANCHES = 64  # sizes of input that are remembered at one place in a graph


@dataclass(eq=False)
class _Stage:
    """The nodes from `start` to `end`, for values that fit `seen`."""

    start: int
    end: int
    seen: dict[Node, Seen] = field(default_factory=dict)
    known: dict[Node, Any] = field(default_factory=dict)  # sizes and constants, for later stages
    region: Region | None = None
    inputs: list[Node] = field(default_factory=list)
    outputs: dict[Node, Any] = field(default_factory=dict)  # trees of types
    sizes: dict[Node, Any] = field(default_factory=dict)
    in_torch: list[Node] = field(default_factory=list)  # after the region
    reported: list[Node] = field(default_factory=list)  # those that do more than view a result
    dead: list[Node] = field(default_factory=list)
    next: list["_Stage"] = field(default_factory=list)


@dataclass
class _Tuning:
    """For one type and SIMD level."""

    first: _Stage = field(default_factory=lambda: _Stage(0, 0))
    fixed: dict[Node, Any] = field(default_factory=dict)
    packed: dict[Hashable, Any] = field(default_factory=dict)


def _resolved(value: Any, batch: int) -> Any:
    if type(value) is Sizes:
        return torch.Size([_resolved(size, batch) for size in value])
    return int(value.ratio * batch) if type(value) is Count else value


class Lowered:
    """Each stage is lowered when a call first reaches it with new sizes. The batch's is left open.

    It computes in autocast's type. Unless `training`, the weights must never change.
    """

    def __init__(self, graph: Graph, arena: Arena, training: bool = False) -> None:
        self._graph, self._arena, self._training = graph, arena, training
        self._tunings: dict[Hashable, _Tuning] = defaultdict(_Tuning)
        self._lock = threading.Lock()
        self._path: list[_Stage] = []

    def last_run(self) -> tuple[int, list[Node]]:
        """How many layers ran in C++, and the nodes that torch ran."""
        path = self._path or [_Stage(0, 0, reported=list(self._graph.nodes))]
        layers = sum(stage.region.layers for stage in path if stage.region)
        return layers, [node for stage in path for node in stage.reported]

    def __call__(self, *inputs: Tensor) -> Any:
        graph, autocast = self._graph, torch.is_autocast_enabled("cpu")
        dtype = torch.get_autocast_dtype("cpu") if autocast else torch.float32
        if not (unobserved(inputs) and has_layers(dtype) and backend_for(inputs[0]) == "cpp"):
            self._path = []
            return graph(*inputs)
        tuning = self._tunings[dtype, extension.level()]
        values: dict[Node, Any] = dict(zip(graph.inputs, inputs, strict=True))
        batch, stage, path = max(sum(inputs[0].shape[:1]), 1), tuning.first, []
        while stage.end < len(graph.nodes):
            stage = self._after(stage, values, batch, dtype, tuning)
            self._run(stage, values, batch)
            path.append(stage)
        self._path = path
        return substitute(graph.output, values)

    def _run(self, stage: _Stage, values: dict[Node, Any], batch: int) -> None:
        in_torch = stage.in_torch
        results = stage.region(*[values[node] for node in stage.inputs]) if stage.region else ()
        if results is None:
            in_torch = list(self._graph.nodes[stage.start : stage.end])
        else:
            given = iter(results)
            for node, tree in stage.outputs.items():
                values[node] = map_leaves(lambda x: x and next(given).to(x), tree)
            for node, tree in stage.sizes.items():
                values[node] = map_leaves(lambda x: _resolved(x, batch), tree)
        for node in in_torch:
            values[node] = node.run(values)
        for node in stage.dead:
            values.pop(node, None)

    def _after(
        self, last: _Stage, values: dict[Node, Any], batch: int, dtype: torch.dtype, tuning: _Tuning
    ) -> _Stage:
        for stage in last.next:
            if all(seen.fits(values[node], batch) for node, seen in stage.seen.items()):
                return stage
        with self._lock, torch.inference_mode(False), torch.no_grad():
            builder, end = Builder(dtype, self._training), last.end
            lowering = Lowering(self._graph, builder, values, batch, last.known, tuning.fixed)
            while end < len(self._graph.nodes) and lowering.take(end):
                end += 1
            stage = _Stage(last.end, max(end, last.end + 1), lowering.seen)
            self._complete(stage, lowering, builder, tuning, covered=end > last.end)
            if len(last.next) >= _BRANCHES:
                tuning.packed.clear()  # for weights that depend on the size; programs keep theirs
            last.next = [stage, *last.next[: _BRANCHES - 1]]
        return stage

    def _complete(
        self, stage: _Stage, lowering: Lowering, builder: Builder, tuning: _Tuning, covered: bool
    ) -> None:
        graph, values = self._graph, lowering.values
        nodes = graph.nodes[stage.start : stage.end]
        live = {node for node in values if graph.last_use[node] >= stage.end}
        # Torch may change its own copy of a constant.
        changes = not covered and writes_in_place(nodes[0])
        opaque = (View, Scores, Tensor, Repeated) if changes else (View, Scores)
        stage.known = {node: values[node] for node in live if not holds(values[node], opaque)}
        dead = [node for at in range(stage.start, stage.end) for node in graph.dead_after[at]]
        if not covered:
            stage.in_torch, stage.reported, stage.dead = [*nodes], [*nodes], dead
            return

        for node in reversed(nodes):
            if node not in live:
                continue
            if node in lowering.computed:
                stage.outputs[node] = values[node]
            elif holds(values[node], (View, Scores, Tensor, Repeated)):
                stage.in_torch.insert(0, node)
                live.update(node.sources)
            else:
                stage.sizes[node] = values[node]
        stage.reported = [node for node in stage.in_torch if isinstance(values[node], Scores)]
        inside = set(nodes)
        stage.dead = [node for node in dead if node in live or node not in inside]
        ends = [builder.output(x) for x in leaves(stage.outputs) if x]
        if ends:
            outputs = [step for step, _ in ends]
            # A batch norm in training counts even if nothing reads it.
            steps = builder.steps if self._training else needed(builder.steps, outputs)
            steps = fuse(steps, outputs, self._training)
            inputs = {step: builder.inputs[step] for step in steps if step.layer is None}
            stage.inputs = [node for node, _ in inputs.values()]
            ports = [(step, port) for step, (_, port) in inputs.items()]
            stage.region = Region(
                steps, ports, ends, builder.dtype, tuning.packed, self._arena, self._training
            )
        stage.outputs = map_leaves(lambda x: x and x.dtype, stage.outputs)
