"""A list of calls in the order in which a module makes them."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import nn

from advfast.trees import leaves, map_leaves


class Untraceable(Exception):
    """No graph is known to equal this module. The message says why."""


class Diverged(ValueError):
    """A size is not the one that the module's code branched on."""


def expect(actual: Any, expected: Any) -> None:
    if actual != expected:
        raise Diverged(f"the module branched on {expected}, which is now {actual}")


@dataclass(frozen=True)
class MethodCall:
    """Calls the method of its first argument."""

    name: str

    def __call__(self, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(owner, self.name)(*args, **kwargs)


@dataclass(eq=False)
class Node:
    """The value of `target(*args, **kwargs)`, or an input of the graph if there is no target.

    Nodes point only at earlier ones, so a graph holds no cycle and is freed with its last user.
    """

    target: Any = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)

    @property
    def sources(self) -> list["Node"]:
        return nodes_in((self.args, self.kwargs))

    @property
    def name(self) -> str:
        """Of the function, the method or the layer's class."""
        if isinstance(self.target, MethodCall):
            return self.target.name
        return getattr(self.target, "__name__", type(self.target).__name__)

    @property
    def layer(self) -> Any:
        """The module that it calls on just one node, if it does."""
        plain = len(self.args) == 1 and isinstance(self.args[0], Node) and not self.kwargs
        return self.target if plain and isinstance(self.target, nn.Module) else None

    def run(self, values: dict["Node", Any]) -> Any:
        """In torch, given the values of its sources."""
        target = self.target.forward if isinstance(self.target, nn.Module) else self.target
        kwargs = self.kwargs and substitute(self.kwargs, values)
        return target(*substitute(self.args, values), **kwargs)


def nodes_in(tree: Any) -> list[Node]:
    return [leaf for leaf in leaves(tree) if type(leaf) is Node]


def substitute(tree: Any, values: dict[Node, Any]) -> Any:
    return map_leaves(lambda leaf: values.get(leaf, leaf) if type(leaf) is Node else leaf, tree)


@dataclass(frozen=True, eq=False)
class Graph:
    """Passes make new graphs, and leave the old one as it is."""

    inputs: Sequence[Node]
    nodes: Sequence[Node]
    output: Any  # a tree of nodes and constants

    @cached_property
    def uses(self) -> Counter[Node]:
        """How often each value is read, the output included."""
        return Counter(nodes_in([self.output, *((node.args, node.kwargs) for node in self.nodes)]))

    @cached_property
    def branches(self) -> bool:
        """Whether it holds only for some sizes, and may raise `Diverged`."""
        return any(node.target is expect for node in self.nodes)

    def rewrite(self, rule: Callable[[Node], Node]) -> "Graph":
        """`rule` gets a copy of each node in turn, and returns it, a new node or an earlier one."""
        renamed: dict[Node, Node] = {}
        kept = dict.fromkeys(self.inputs)
        for node in self.nodes:
            renamed[node] = rule(Node(node.target, *substitute((node.args, node.kwargs), renamed)))
            kept.setdefault(renamed[node])
        return Graph(self.inputs, list(kept)[len(self.inputs) :], substitute(self.output, renamed))

    @cached_property
    def last_use(self) -> dict[Node, int]:
        """The index of the last node that makes or reads each value. The output comes after all."""
        last = {x: at for at, node in enumerate(self.nodes) for x in (node, *node.sources)}
        return last | dict.fromkeys(nodes_in(self.output), len(self.nodes))

    @cached_property
    def dead_after(self) -> list[list[Node]]:
        dead: list[list[Node]] = [[] for _ in range(len(self.nodes) + 1)]
        for node, at in self.last_use.items():
            dead[at].append(node)
        return dead

    def __call__(self, *inputs: Any) -> Any:
        values = dict(zip(self.inputs, inputs, strict=True))
        for node, dead in zip(self.nodes, self.dead_after, strict=False):
            values[node] = node.run(values)
            for source in dead:
                del values[source]
        return substitute(self.output, values)
