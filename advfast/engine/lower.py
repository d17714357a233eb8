"""Go through a graph's nodes for as far as the C++ layers cover them, at known sizes.

Sizes and constants are worked out here. A computed node is the result of a step. Any other, such as
a view, is deferred: it has no step, and if torch needs its value then torch runs it.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from advfast.engine.attention import Scores
from advfast.engine.builder import Builder
from advfast.engine.convolution import Convolution
from advfast.engine.effects import writes_in_place
from advfast.engine.graph import Graph, MethodCall, Node, expect
from advfast.engine.mixing import MIXABLE
from advfast.engine.plan import Unsupported, require
from advfast.engine.rules import LAYER_RULES, RULES
from advfast.engine.symbols import is_constant, unpack
from advfast.engine.views import (
    COPIES,
    MOVES,
    Count,
    Outside,
    Repeated,
    Sizes,
    View,
    flat,
    transpose,
)
from advfast.torch_internals import traced_assert
from advfast.trees import leaves, map_leaves

# What a rule raises at arguments that it does not know, or that torch will refuse in its own words.
_MISFITS = (
    Unsupported,
    TypeError,
    ValueError,
    LookupError,
    AttributeError,
    ArithmeticError,
    RuntimeError,
    AssertionError,
)
_PYTHON = ("_operator", "builtins", "math")
_FACTORIES = ("arange", "linspace", "zeros", "ones", "full", "eye")
_ON_COUNTS = (unpack, len, operator.getitem, operator.add, operator.mul, operator.floordiv)


def _size(x: Any, dim: int | None = None) -> Any:
    return x.shape if dim is None else x.shape[dim]


_PROPERTIES: dict[str, Callable[..., Any]] = {
    "shape": lambda x: x.shape,
    "size": _size,
    "is_tensor": lambda x: True,
    "ndim": lambda x: len(x.shape),
    "dim": lambda x: len(x.shape),
    "numel": lambda x: math.prod(x.shape),
    "len": lambda x: x.shape[0],
    "dtype": lambda x: x.dtype,
    "device": lambda x: torch.device("cpu"),
}
_TENSORS = (View, Outside, Scores, Repeated)


class Seen(NamedTuple):
    """What lowering took for granted about a tensor of torch's."""

    sizes: torch.Size  # all but the first
    dtype: torch.dtype
    ratio: Fraction | None  # of the first size to the batch's, if that mattered

    def fits(self, x: Any, batch: int) -> bool:
        sizes, dtype, ratio = self
        if not (_is_plain(x) and x.shape[1:] == sizes and x.dtype is dtype):
            return False
        return ratio is None or x.shape[0] * ratio.denominator == batch * ratio.numerator


def _is_plain(x: Any) -> bool:
    plain = type(x) in (Tensor, nn.Parameter) and x.is_cpu and x.layout is torch.strided
    return plain and x.dim() > 0 and x.numel() > 0


def holds(value: Any, kinds: Any) -> bool:
    return any(isinstance(leaf, kinds) for leaf in leaves(value))


class Lowering:
    """`actual` has torch's values so far, and `known` those of them that are sizes or constants.

    `fixed` has the constants that no size affects, so that all sizes share their packed weights.
    """

    def __init__(
        self,
        graph: Graph,
        builder: Builder,
        actual: dict[Node, Any],
        batch: int,
        known: dict[Node, Any],
        fixed: dict[Node, Any],
    ) -> None:
        self._graph, self._builder, self._actual, self._batch = graph, builder, actual, batch
        self._fixed = fixed
        self.values = dict(known)
        self.seen: dict[Node, Seen] = {}
        self.computed: set[Node] = set()
        self._outside: dict[Node, Outside] = {}
        self._aliases: dict[Node, list[Node]] = {}  # the nodes that may share a node's memory

    def take(self, at: int) -> bool:
        """Whether the node at this index is covered."""
        node, unit = self._graph.nodes[at], self._builder.unit
        try:
            args, kwargs = map_leaves(self._value, (node.args, node.kwargs))
            if holds((args, kwargs), _TENSORS):
                self.values[node] = self._on_tensors(node, at, args, kwargs)
            elif node in self._fixed:
                self.values[node] = self._fixed[node]
            else:
                self.values[node] = self._on_constants(node, args, kwargs)
                if all(source in self._fixed for source in node.sources):
                    self._fixed[node] = self.values[node]
        except _MISFITS:
            self._builder.unit = unit
            return False
        for source in node.sources:
            if x := self._outside.get(source):
                self.seen[source] = self.seen[source]._replace(ratio=x.shape[0].ratio)
        return True

    def _value(self, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            require(not self._builder.training)
        if type(leaf) is not Node or leaf in self.values:
            return self.values[leaf] if type(leaf) is Node else leaf
        if leaf not in self._outside:
            require(_is_plain(x := self._actual[leaf]))
            self.seen[leaf] = Seen(x.shape[1:], x.dtype, None)
            shape = Sizes((Count(Fraction(len(x), self._batch)), *x.shape[1:]))
            self._outside[leaf] = Outside(leaf, shape, x.dtype)
        return self._outside[leaf]

    def _on_constants(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        target, given = node.target, (args, kwargs)
        if holds(given, (Count, Sizes)):
            return self._on_counts(node, args, kwargs)
        if holds(given, Tensor):
            require(not (writes_in_place(node) or self._builder.training))
        else:
            in_python = getattr(target, "__module__", None) in _PYTHON
            pure = (
                in_python
                or target in (unpack, expect, traced_assert)
                or isinstance(target, MethodCall)
            )
            require(pure or node.name in _FACTORIES)
            require(not (writes_in_place(node) and type(args[0]) is list))
        result = Node(target, args, kwargs).run({})
        require(all(isinstance(x, Tensor) or is_constant(x) for x in leaves(result)))
        return result

    def _on_counts(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if node.name in ("expand", "repeat") and not kwargs:
            tensor, (count, *rest) = args[0], flat(args[1:])
            require(isinstance(tensor, Tensor) and isinstance(count, Count))
            require(tensor.dim() <= len(rest) or len(tensor) == 1)
            return Repeated(node.target(tensor, 1, *rest), count)
        require(node.target in _ON_COUNTS and not holds(args, Tensor))
        require(node.target is not operator.getitem or not holds(args[1], (Count, Sizes)))
        result = node.target(*args)
        is_size = isinstance(args[0], Sizes | torch.Size) and node.target is not unpack
        if not is_size or type(result) is not tuple:
            return result
        return Sizes(result) if holds(result, Count) else torch.Size(result)

    def _on_tensors(
        self, node: Node, at: int, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        name, layer = node.name, node.target if isinstance(node.target, nn.Module) else None
        if node.target is getattr:
            name, args = args[1], args[:1]
        x: Any = args[0] if args else None
        if name in _PROPERTIES and isinstance(x, View | Outside | Scores):
            return _PROPERTIES[name](*args, **kwargs)
        kinds = (torch.float32, self._builder.dtype)
        require(all(y.dtype in kinds for y in leaves((args, kwargs)) if isinstance(y, Outside)))

        if (moved := self._moved(node, name, args, kwargs)) is not NotImplemented:
            self._aliases[node] = self._aliases[node.sources[0]]
            self._aliases[node].append(node)
            return moved

        if in_place := writes_in_place(node):  # which the steps do on a copy
            last_use = self._graph.last_use
            require(all(last_use[alias] <= at for alias in self._aliases[node.args[0]]))
        if layer is None:
            result = RULES[name](self._builder, *args, **kwargs)
        else:
            result = LAYER_RULES[type(layer)](self._builder, layer, *args, **kwargs)
        if name.lower() in MIXABLE and isinstance(result.step.layer, Convolution):
            result.step.layer.place = at
        if in_place:
            require(isinstance(x, View | Scores) and result.shape == x.shape)
            result = replace(
                self._builder.view(result) if type(x) is View else result, dtype=x.dtype
            )
        if not isinstance(result, Scores) and all(
            y is None or y.factor == 1 for y in leaves(result)
        ):
            self.computed.add(node)
        self._aliases[node] = [node]
        return result

    def _moved(self, node: Node, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result of an op that computes nothing, or else NotImplemented."""
        x = args[0] if args else None
        if type(x) is tuple and node.target in (unpack, operator.getitem):
            require(not holds(x, (Outside, Repeated)) and isinstance(node.args[0], Node))
            return node.target(*args)
        if isinstance(x, Scores) and name == "reshape":
            return x.reshaped(*args[1:], **kwargs)
        if isinstance(x, Scores) and x.softmax and name in ("to", "type_as"):
            (to,) = (*args[1:], *kwargs.values())
            require((dtype := getattr(to, "dtype", to)) in (torch.float32, self._builder.dtype))
            return replace(x, dtype=dtype)
        if type(node.target) is nn.Flatten:
            name, args = "flatten", (x, node.target.start_dim, node.target.end_dim)
        if name == "mT":
            return transpose(args[0], -2, -1)
        if name in (COPIES if isinstance(x, Scores) else MOVES):
            require(isinstance(x, View | Scores))
            return MOVES[name](*args, **kwargs)
        return NotImplemented
