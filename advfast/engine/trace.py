"""Run a module's Python in a sandbox, to get its graph and the proof that the graph equals it.

The code gets symbols for tensors and stand-ins for every other object: `self`, its globals and
its closures. A stand-in can be read, which adds a guard, and called, if it is known to be pure or
is Python that can run in the sandbox too. All else is refused. So code that gets through has
changed nothing, and has depended on nothing but its inputs and the guards.
"""

import builtins
import dis
import functools
import itertools
import operator
import sys
import traceback
from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import lru_cache, partial, partialmethod
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from advfast.engine.effects import check_frozen, check_writes, writes_in_place
from advfast.engine.graph import Graph, Node, Untraceable
from advfast.engine.guards import MISSING, Guards, items_of, same_items
from advfast.engine.layers import cropped
from advfast.engine.symbols import Recorder, Symbol, is_constant, is_instance, is_op
from advfast.engine.verify import aside, made_up
from advfast.torch_internals import hook_tables, member_tables, traced_assert
from advfast.trees import leaves, map_leaves

_NUMERIC = (len, int, float, abs, min, max, round, pow, divmod)  # recorded, if given a symbol
_PURE = (
    *_NUMERIC, all, any, bool, dict, enumerate, filter, getattr, hasattr, iter, list, map, next,
    range, reversed, set, slice, sorted, str, sum, tuple, zip, OrderedDict, functools.reduce,
    itertools.chain, itertools.islice, operator.index, operator.add, operator.mul,
)  # fmt: skip
# What these answer whenever a graph runs, by their package and name.
_ANSWERS = {
    ("torch", "is_tracing"): False,
    ("torch", "is_compiling"): False,
    ("torch", "is_in_onnx_export"): False,
    ("torchvision", "_log_api_usage_once"): None,
}
# Their `try` blocks catch only the KeyError of a real dict.
_TRUSTED = (Mapping.get, Mapping.__contains__)
_REFUSED_BYTECODE = {
    "STORE_GLOBAL": "sets a global",
    "DELETE_GLOBAL": "deletes a global",
    "IMPORT_NAME": "imports",
    "LOAD_BUILD_CLASS": "defines a class",
    "PUSH_EXC_INFO": "has a `with` or `try` block",
    **dict.fromkeys(("MATCH_CLASS", "MATCH_MAPPING", "MATCH_SEQUENCE"), "has a `match` block"),
}


def trace(module: nn.Module, args: Any, kwargs: Any) -> tuple[Graph, Guards]:
    """The graph of `module(*args, **kwargs)`, with an input for each tensor among them.

    Raises `Untraceable`. The module is left as it was either way.
    """
    inputs: list[Node] = []
    given = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    sandbox = _Sandbox(Recorder(partial(_example, inputs, given, {})))

    def argument(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        inputs.append(Node())
        return Symbol(sandbox.recorder, inputs[-1], True)

    try:
        args, kwargs = map_leaves(argument, (args, kwargs))
        sandbox.keep_unchanged((args, kwargs))
        sandbox.require_no_hooks(None)
        result = sandbox.run_module(module, args, kwargs)
        if not all(same_items(*pair) for pair in sandbox.containers):
            raise Untraceable("it changes a list, set or dict that outlives the call")
        graph = Graph(inputs, sandbox.recorder.nodes, sandbox.recorder.resolved(result))
        return graph, sandbox.guards
    except Exception as error:  # the module's own code may raise anything at a stand-in
        reason = _explained(error)
    finally:
        vars(sandbox).clear()  # stand-ins point back at it, and a cycle would hold the weights
    raise Untraceable(reason)


def _example(
    inputs: list[Node], given: list[Tensor], values: dict[Node, Any], nodes: list[Node]
) -> Any:
    """Runs the nodes that `values` lacks, on made-up inputs, and gives the last one's value."""
    if not values:
        values.update(zip(inputs, map(torch.clone, made_up(given)), strict=True))
    new = nodes[len(values) - len(inputs) :]
    check_frozen(Graph(inputs, new, None))
    if any(map(writes_in_place, new)) or any("out" in node.kwargs for node in new):
        check_writes(Graph(inputs, nodes, None))
    with aside(given[0].device), torch.no_grad():
        for node in new:
            values[node] = node.run(values)
    return values[nodes[-1]]


def _explained(error: Exception) -> str:
    reason = str(error) if isinstance(error, Untraceable) else f"tracing it raised {error!r:.200}"
    frames = traceback.walk_tb(error.__traceback__)
    places = [(f.f_code, line) for f, line in frames if isinstance(f.f_globals, _Globals)]
    return reason + "".join(f" ({code.co_qualname}, line {line})" for code, line in places[-1:])


@lru_cache(maxsize=1024)
def _bytecode_fault(code: CodeType, outer: frozenset[str], functions: frozenset[str]) -> str | None:
    """What no stand-in would notice.

    `outer` names the variables of enclosing functions, and `functions` those that hold a function.
    """
    for before, step in itertools.pairwise(dis.get_instructions(code)):
        if step.opname in _REFUSED_BYTECODE:
            return _REFUSED_BYTECODE[step.opname]
        if step.opname in ("STORE_DEREF", "DELETE_DEREF") and step.argval in outer:
            return "sets a nonlocal"
        no_symbol = (before.opname, before.argval) == ("LOAD_CONST", None) or (
            before.opname == "LOAD_DEREF" and before.argval in functions
        )
        if step.opname == "IS_OP" and not no_symbol:
            return "compares with `is`"
    inner = (
        _bytecode_fault(x, outer, frozenset()) for x in code.co_consts if isinstance(x, CodeType)
    )
    return next(filter(None, inner), None)


def _is_torch_op(function: Any) -> bool:
    module = getattr(function, "__module__", None) or ""
    if isinstance(function, BuiltinFunctionType):
        return module.partition(".")[0] == "torch" and is_op(function.__name__)
    return module in ("torch.nn.functional", "torch.functional") or function is traced_assert


def _is_torch_layer(module: nn.Module) -> bool:
    containers = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
    return (
        getattr(nn, type(module).__name__, None) is type(module)
        and not isinstance(module, containers)
        and (next(module.children(), None) is None or type(module) is nn.MultiheadAttention)
        and "forward" not in vars(module)
    )


def _title(value: Any) -> str:
    return getattr(value, "__qualname__", None) or type(value).__name__


class _Sandbox:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.guards = recorder, Guards()
        self.containers: list[tuple[Any, list[Any]]] = []  # with the items that they must keep
        self._admitted: dict[int, tuple[Any, Any]] = {}

    def admit(self, value: Any) -> Any:
        """What the code gets in place of `value`."""
        if is_constant(value):
            return value
        if id(value) not in self._admitted:
            self._admitted[id(value)] = value, self._stand_in(value)
        return self._admitted[id(value)][1]

    def _stand_in(self, value: Any) -> Any:
        kind = type(value)
        if kind in (Tensor, nn.Parameter):
            return Symbol(self.recorder, value, True)
        if kind is tuple:
            return tuple(map(self.admit, value))
        if kind is slice:
            return map_leaves(self.admit, value)
        if kind in (dict, OrderedDict):
            twin: Any = kind((self.admit(key), self.admit(item)) for key, item in value.items())
        elif kind in (list, set):
            twin = kind(map(self.admit, value))
        else:
            return _StandIn(self, value)
        self.guards.contents(value)
        self.containers.append((twin, items_of(twin)))
        return twin

    def keep_unchanged(self, tree: Any) -> None:
        if type(tree) in (tuple, list, dict):
            self.containers.append((tree, items_of(tree)))
            for item in items_of(tree):
                self.keep_unchanged(item)

    def require_no_hooks(self, module: nn.Module | None) -> None:
        for table in hook_tables(module):
            if table:
                raise Untraceable(f"{_title(module) if module else 'every module'} has a hook")
            self.guards.contents(table)

    def attribute(self, owner: Any, name: str) -> Any:
        """`getattr`, by Python's rules, but running no code outside the sandbox."""
        own = self.guards.inherited(type(owner).__mro__, "__getattribute__")
        if isinstance(own, FunctionType):
            if hasattr(type(owner), "__getattr__"):
                raise Untraceable(f"{_title(owner)} has its own __getattribute__")
            return self.call(own, (self.admit(owner), name), {})
        return self._plain_attribute(owner, name)

    def _plain_attribute(self, owner: Any, name: str) -> Any:
        if name == "__class__":
            return self.admit(type(owner))
        if name == "__dict__" and not isinstance(owner, type | ModuleType):
            return self.admit(vars(owner))
        if isinstance(owner, ModuleType):
            getattr(owner, name)  # which may import it
            return self.admit(self.guards.item(vars(owner), name))
        classes = (owner if isinstance(owner, type) else type(owner)).__mro__
        found = self.guards.inherited(classes, name)
        if isinstance(owner, type) and found is not MISSING:
            return self.bind(found, None, owner)
        if not hasattr(type(found), "__set__"):
            own = self.guards.item(vars(owner), name) if hasattr(owner, "__dict__") else MISSING
            if own is not MISSING:
                return self.admit(own)
        if found is not MISSING:
            return self.bind(found, owner, type(owner))
        fallback = self.guards.inherited(classes, "__getattr__")
        if fallback is nn.Module.__getattr__:
            for table in member_tables(owner):
                if (member := self.guards.item(table, name)) is not MISSING:
                    return self.admit(member)
        elif fallback is not MISSING or hasattr(owner, name):
            raise Untraceable(f"{_title(owner)} has its own __getattr__")
        raise AttributeError(name)

    def bind(self, found: Any, instance: Any, kind: type) -> Any:
        """An attribute of the class `kind`, as `instance` has it."""
        if found is object.__getattribute__ and instance is not None:
            return partial(self._plain_attribute, instance)
        if isinstance(found, staticmethod):
            return self.admit(found.__func__)
        if isinstance(found, classmethod):
            return MethodType(self.admit(found.__func__), self.admit(kind))
        if instance is None or not hasattr(type(found), "__get__"):
            return self.admit(found)
        if isinstance(found, FunctionType):
            return MethodType(self.admit(found), self.admit(instance))
        if isinstance(found, property):
            return self.call(found.fget, (self.admit(instance),), {})
        raise Untraceable(f"it uses {_title(found)}")

    def special(self, owner: Any, name: str) -> Any:
        """A method such as `__len__`, or None."""
        found = self.guards.inherited(type(owner).__mro__[:-1], name)
        return None if found is MISSING else self.bind(found, owner, type(owner))

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if isinstance(function, nn.Module):
            if type(function).__call__ is not nn.Module.__call__:
                raise Untraceable(f"{_title(function)} has its own __call__")
            return self.run_module(function, args, kwargs)
        if isinstance(function, MethodType):
            return self.call(function.__func__, (self.admit(function.__self__), *args), kwargs)
        if type(function) is partial:
            kwargs = self.admit(function.keywords) | kwargs
            return self.call(function.func, (*self.admit(function.args), *args), kwargs)
        if not isinstance(function, FunctionType | BuiltinFunctionType | type):
            if method := self.special(function, "__call__"):
                return method(*args, **kwargs)
        elif (
            key := ((function.__module__ or "").partition(".")[0], function.__name__)
        ) in _ANSWERS:
            return _ANSWERS[key]
        elif _is_torch_op(function) or function is cropped:
            return self.recorder.record(function, *args, **kwargs)
        elif isinstance(function, FunctionType):
            return self._sandboxed(function)(*args, **kwargs)
        else:
            return self._call_builtin(function, args, kwargs)
        raise Untraceable(f"it calls {_title(function)}")

    def _call_builtin(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        symbolic = any(type(arg) is Symbol for arg in args)
        if function is isinstance:
            value, classes = map_leaves(_real, args[0]), map_leaves(_real, args[1])
            return is_instance(value, classes) if symbolic else isinstance(value, classes)
        if function is type and len(args) == 1 and type(args[0]) is _StandIn:
            return self.admit(type(_real(args[0])))
        if function is callable and not symbolic:
            return callable(_real(args[0]))
        if function in (nn.Sequential, nn.ModuleList):  # a slice of one
            given = (dict(x) if isinstance(x, dict) else x for x in args)
            members = [map_leaves(_real, x) for x in given]
            return self.admit(
                function(*(OrderedDict(x) if type(x) is dict else x for x in members))
            )
        numeric = function in _NUMERIC or function.__module__ == "math"
        if numeric and symbolic:
            return self.recorder.record(function, *args, **kwargs)
        if (numeric or function in _PURE) and not (symbolic and function in (getattr, hasattr)):
            return function(*args, **kwargs)
        raise Untraceable(f"it calls {_title(function)}")

    def run_module(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.require_no_hooks(module)
        if not _is_torch_layer(module):
            return self.attribute(module, "forward")(*args, **kwargs)
        self.guards.inherited([type(module)], "forward")
        self.guards.item(vars(module), "forward")
        for name, value in vars(module).items():
            if all(map(is_constant, leaves(value))) and not name.startswith("_"):
                self.guards.item(vars(module), name)
        for table in member_tables(module):
            for name in table:
                self.guards.item(table, name)
        return self.recorder.record(module, *args, **kwargs)

    def _sandboxed(self, function: FunctionType) -> Callable[..., Any]:
        code = function.__code__
        held = zip(code.co_freevars, function.__closure__ or (), strict=True)
        functions = frozenset(name for name, x in held if type(x.cell_contents) is FunctionType)
        fault = _bytecode_fault(code, frozenset(code.co_freevars), functions)
        if fault and function not in _TRUSTED:
            raise Untraceable(f"{code.co_qualname} {fault}")
        cells = tuple(CellType(self.admit(self.guards.cell(x))) for x in function.__closure__ or ())
        names = _Globals(self, function.__globals__)
        twin = FunctionType(code, names, None, self.admit(function.__defaults__), cells)
        twin.__kwdefaults__ = self.admit(function.__kwdefaults__)
        return twin

    def super(self, *given: Any) -> Any:
        """The builtin would look past the stand-ins."""
        if not given:
            frame = sys._getframe(1)
            given = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
        return _Super(self, *map(_real, given))


class _Globals(dict[str, Any]):
    def __init__(self, sandbox: _Sandbox, real: dict[str, Any]) -> None:
        super().__init__(__builtins__={})  # so that a lookup past `__getitem__` finds nothing
        self.sandbox, self.real = sandbox, real

    def __getitem__(self, name: str) -> Any:
        value = self.sandbox.guards.item(self.real, name)
        value = vars(builtins)[name] if value is MISSING else value
        return self.sandbox.super if value is super else self.sandbox.admit(value)


def _state(stand_in: Any) -> Any:
    return object.__getattribute__(stand_in, "state")


def _real(value: Any) -> Any:
    return _state(value)[1] if type(value) is _StandIn else value


class _Super:
    def __init__(self, sandbox: _Sandbox, kind: type, instance: Any) -> None:
        self.state = sandbox, kind, instance

    def __getattribute__(self, name: str) -> Any:
        sandbox, kind, instance = _state(self)
        classes = type(instance).__mro__
        found = sandbox.guards.inherited(classes[classes.index(kind) + 1 :], name)
        if found is MISSING:
            raise AttributeError(name)
        return sandbox.bind(found, instance, type(instance))


class _StandIn:
    """For any object but a tensor, a constant or a builtin container."""

    def __init__(self, sandbox: _Sandbox, real: Any) -> None:
        object.__setattr__(self, "state", (sandbox, real))

    def __getattribute__(self, name: str) -> Any:
        sandbox, real = _state(self)
        return sandbox.attribute(real, name)

    def __setattr__(self, name: str, value: Any = None) -> NoReturn:
        raise Untraceable(f"it sets {_title(_real(self))}.{name}")

    __delattr__ = __setattr__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        sandbox, real = _state(self)
        return sandbox.call(real, args, kwargs)

    def _special(self, name: str, default: Callable[..., Any] | None, *args: Any) -> Any:
        sandbox, real = _state(self)
        if method := sandbox.special(real, name):
            return method(*args)
        if default is None:
            raise Untraceable(f"it uses {name} of {_title(real)}")
        return default(self, *args)

    def _nonempty(self) -> bool:
        sandbox, real = _state(self)
        length = sandbox.special(real, "__len__")
        return length is None or length() > 0

    __bool__ = partialmethod(_special, "__bool__", _nonempty)
    __eq__ = partialmethod(_special, "__eq__", object.__eq__)
    __hash__ = partialmethod(_special, "__hash__", id)
    __repr__ = partialmethod(_special, "__repr__", None)
    __str__ = partialmethod(_special, "__str__", None)
    __len__ = partialmethod(_special, "__len__", None)
    __iter__ = partialmethod(_special, "__iter__", None)
    __getitem__ = partialmethod(_special, "__getitem__", None)
    __contains__ = partialmethod(_special, "__contains__", None)
