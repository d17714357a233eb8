"""Values that are not known while tracing. What is done with them is recorded, or refused."""

import dis
import operator
import sys
from collections.abc import Callable, Iterator
from enum import Enum
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from advfast.engine.graph import MethodCall, Node, Untraceable, expect
from advfast.torch_internals import traced_assert
from advfast.trees import leaves, map_leaves

_CONSTANTS = frozenset(
    map(type, (None, ..., True, 0, 0.0, 0j, "", b"", range(0), torch.Size(), torch.float32))
) | {torch.device, torch.memory_format, torch.layout}
_METADATA = ("shape", "ndim", "dtype", "device", "size", "dim", "numel")
_PROPERTIES = ("shape", "ndim", "dtype", "device", "T", "mT")
_METHODS_WITHOUT_AN_OP = ("float", "double", "half", "bfloat16", "int", "long", "bool", "type")
# These read the layout, which a graph changes, or the autograd graph, which it shortens.
_REFUSED_OPS = (
    "stride", "storage_offset", "is_contiguous", "as_strided", "as_strided_", "is_set_to",
    "backward", "retain_grad", "requires_grad_",
)  # fmt: skip
_BINARY = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift".split()  # noqa: SIM905
_OTHER = "neg pos abs invert eq ne lt le gt ge getitem setitem".split()  # noqa: SIM905
_UNKNOWN_TEXT = "?"


def is_constant(value: Any) -> bool:
    """Whether it can never change, and so may stand in a graph."""
    return type(value) in _CONSTANTS or isinstance(value, Enum | np.number | np.bool_)


def is_op(name: str) -> bool:
    return name not in _REFUSED_OPS and not name.startswith("_") and hasattr(torch.ops.aten, name)


def unpack(values: Any, count: int) -> tuple[Any, ...]:
    if len(values) != count:
        raise ValueError(f"cannot unpack {len(values)} values into {count} names")
    return tuple(values)


class Recorder:
    """`example(nodes)` is the value of the last of these nodes, for the input at hand."""

    def __init__(self, example: Callable[[list[Node]], Any]) -> None:
        self.nodes: list[Node] = []
        self._example = example
        self._formatted = False  # a symbol is in some text, which is fit only for a message

    def record(self, target: Any, *args: Any, **kwargs: Any) -> "Symbol":
        if target is traced_assert:
            self._formatted = False
        symbols = [leaf for leaf in leaves((args, kwargs)) if type(leaf) is Symbol]
        self.nodes.append(node := Node(target, *self.resolved((args, kwargs))))
        return Symbol(self, node, _gives_tensor(node, [symbol._is_tensor for symbol in symbols]))

    def decide(self, question: Callable[[Any], Any], symbol: "Symbol") -> Any:
        """The answer about a size or a type, which the graph will check at every call."""
        if symbol._is_tensor is not False and question is not torch.is_tensor:
            raise Untraceable("it branches on a value")
        asked = self.record(question, symbol)
        answer = self._example(self.nodes)
        self.record(expect, asked, answer)
        return answer

    def resolved(self, tree: Any) -> Any:
        """With nodes and the module's tensors in place of symbols."""
        if self._formatted:
            raise Untraceable("it puts a tensor or a size into text")
        return map_leaves(_resolved, tree)


def _resolved(leaf: Any) -> Any:
    if type(leaf) is Symbol:
        return leaf._value
    if not is_constant(leaf):
        raise Untraceable("it hands on an object that is neither a tensor nor a constant")
    return leaf


def _gives_tensor(node: Node, arguments: list[bool | None]) -> bool | None:
    """None where that is not known."""
    if (node.args[1] if node.target is getattr else node.name) in _METADATA:
        return False
    module = getattr(node.target, "__module__", None)
    if module in ("_operator", "builtins", "math", __name__) and set(arguments) == {False}:
        return False
    return True if type(node.layer) in (nn.Conv2d, nn.BatchNorm2d, nn.Linear) else None


class Symbol:
    """Stands for a tensor, a size or whatever else an op returns."""

    __slots__ = ("_is_tensor", "_recorder", "_value")
    __array_ufunc__ = None  # so that NumPy's scalars leave arithmetic to us
    _is_tensor: bool | None
    _recorder: Recorder
    _value: Node | Tensor

    def __init__(self, recorder: Recorder, value: Node | Tensor, is_tensor: bool | None) -> None:
        for name, given in zip(self.__slots__, (is_tensor, recorder, value), strict=True):
            object.__setattr__(self, name, given)

    def __getattr__(self, name: str) -> Any:
        if name in _PROPERTIES:
            return self._recorder.record(getattr, self, name)
        if callable(getattr(Tensor, name, None)) and (
            is_op(name) or name in _METHODS_WITHOUT_AN_OP
        ):
            return partial(self._recorder.record, MethodCall(name), self)
        raise Untraceable(f"it reads a tensor's .{name}")

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise Untraceable(f"it sets a tensor's .{name}")

    def __iter__(self) -> Iterator["Symbol"]:
        """For `a, b = symbol`, the bytecode tells how many items there must be."""
        frame = sys._getframe(1)
        step = next(
            (i for i in dis.get_instructions(frame.f_code) if i.offset == frame.f_lasti), None
        )
        if step is None or step.opname != "UNPACK_SEQUENCE":
            return iter([self[index] for index in range(self.__len__())])  # type: ignore[index]
        items: Any = self._recorder.record(unpack, self, step.argval)
        return iter([items[index] for index in range(step.argval)])

    def __format__(self, spec: str) -> str:
        self._recorder._formatted = True
        return _UNKNOWN_TEXT

    def __bool__(self) -> bool:
        return self._recorder.decide(bool, self)

    def __index__(self) -> int:
        return self._recorder.decide(operator.index, self)

    def __len__(self) -> int:
        return self._recorder.decide(len, self)

    def _refuse(self, *_: Any) -> NoReturn:
        raise Untraceable("it branches on a value or a size")

    __int__ = __float__ = __contains__ = __hash__ = __str__ = __repr__ = _refuse


def _operator(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Symbol]:
    def method(self: Symbol, *others: Any) -> Symbol:
        return self._recorder.record(function, *((*others, self) if reflected else (self, *others)))

    return method


for _name in (*_BINARY, *(f"i{name}" for name in _BINARY), *_OTHER):
    setattr(Symbol, f"__{_name}__", _operator(getattr(operator, f"__{_name}__")))
for _name in _BINARY:
    setattr(Symbol, f"__r{_name}__", _operator(getattr(operator, f"__{_name}__"), reflected=True))


def is_instance(symbol: Symbol, classes: Any) -> bool:
    """`isinstance`, where the answer is known."""
    named = set(leaves(classes))
    if (
        symbol._is_tensor is not False
        and named <= {Tensor, tuple, list, dict}
        and (symbol._is_tensor or symbol._recorder.decide(torch.is_tensor, symbol))
    ):
        return Tensor in named
    if symbol._is_tensor is False and named == {Tensor}:
        return False
    raise Untraceable("it branches on the type of a value or a size")
