"""A copy of a model that does not reach back into it.

`copy.deepcopy` gets two things wrong. It leaves functions as they are, so a lambda over `self`
runs the original. And it copies the owners of hooks, so what they record never reaches the user.
"""

import copy
import weakref
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from advfast.engine.symbols import is_constant
from advfast.torch_internals import hook_tables

_T = TypeVar("_T")
_LINKS = (FunctionType, MethodType, BuiltinMethodType, weakref.ref)
Memo = dict[int, Any]


@torch.inference_mode(False)
def snapshot(model: nn.Module, *, share_parameters: bool = False) -> nn.Module:
    """In evaluation mode, with weights that need no gradient."""
    memo: Memo = {id(x): x for x in model.parameters()} if share_parameters else {}
    twin = isolated_copy(model, memo)
    with suppress(NotImplementedError):  # an exported program is fixed in its mode
        twin.eval()
    for parameter in twin.parameters():
        parameter.requires_grad_(False)
    return twin


@torch.no_grad()
def isolated_copy(original: _T, memo: Memo) -> _T:
    known = set(memo)
    for value in _owned(original):
        if isinstance(value, nn.Module):
            memo.update({id(table): table.copy() for table in hook_tables(value)})
        elif isinstance(value, Tensor):
            if not value.is_leaf:  # such as weight norm's weights, which deepcopy refuses
                memo[id(value)] = value.detach().clone()
        elif not _copyable(value):
            memo[id(value)] = value
    twin = copy.deepcopy(original, memo)
    relinker = _Relinker(memo)
    for value in [memo[key] for key in memo.keys() - known - {id(memo)}]:
        if memo.get(id(value)) is not value:  # or it is shared with the original
            relinker.relink(value)
    return twin


def _members(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, tuple | list | set):
        return list(value)
    if isinstance(value, (Tensor, type, ModuleType, *_LINKS)):
        return []
    return list(getattr(value, "__dict__", {}).values())


def _owned(root: Any) -> Iterator[Any]:
    """What deepcopy will meet, less the hooks."""
    stack, seen = [root], set()
    while stack:
        value = stack.pop()
        if id(value) not in seen and not is_constant(value):
            seen.add(id(value))
            yield value
            seen.update(map(id, hook_tables(value) if isinstance(value, nn.Module) else ()))
            stack += _members(value) if _copyable(value) else []


def _copyable(value: Any) -> bool:
    """Not a lock, an open file, a generator or a Python module, which the copy then shares."""
    if isinstance(value, (dict, tuple, list, set, nn.Module, type, *_LINKS)):
        return True
    try:
        return hasattr(value, "__deepcopy__") or bool(value.__reduce_ex__(4))
    except TypeError:
        return False


def _names(code: CodeType) -> set[str]:
    """The globals and attributes that it mentions."""
    return set(code.co_names).union(*(_names(x) for x in code.co_consts if type(x) is CodeType))


def _home(value: Any) -> str | None:
    return value.__globals__.get("__name__") if isinstance(value, FunctionType) else None


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not yet assigned
        return None


class _Relinker:
    """Points the copy's functions at the copy. What leads to no part of the model stays shared."""

    def __init__(self, memo: Memo) -> None:
        self._copies = dict(memo)
        self._replaced: list[Any] = []  # kept alive, so that their ids stay theirs

    def relink(self, twin: Any) -> None:
        """In place, for one of the objects that deepcopy made."""
        table = twin if isinstance(twin, dict | list) else getattr(twin, "__dict__", None)
        if isinstance(table, dict | list):
            for key, value in list(table.items() if isinstance(table, dict) else enumerate(table)):
                if (callable(value) or type(value) is tuple) and not isinstance(value, nn.Module):
                    table[key] = self._twin(value, set())
        if isinstance(twin, nn.Module):  # its methods may name the model as a global
            for name, method in self._own_methods(type(twin)).items():
                vars(twin).setdefault(name, MethodType(method, twin))

    def _own_methods(self, kind: type) -> dict[str, Any]:
        if id(kind.__mro__) not in self._copies:
            classes = [x for x in reversed(kind.__mro__) if x not in (nn.Module, object)]
            found = {name: value for x in classes for name, value in vars(x).items()}
            self._copies[id(kind.__mro__)] = {
                name: twin
                for name, value in found.items()
                if type(value) is FunctionType and not name.startswith("__")
                if (twin := self._twin(value, set())) is not value
            }
        return self._copies[id(kind.__mro__)]

    def _edges(self, value: Any, names: set[str]) -> tuple[dict[Any, Any], set[str]]:
        """What `value` leads to, for code that mentions `names`; and what is mentioned there."""
        if isinstance(value, FunctionType):
            names, scope = _names(value.__code__), value.__globals__
            edges = {name: scope[name] for name in names if name in scope}
            # Another module's functions cannot name this one's model.
            edges = {name: x for name, x in edges.items() if _home(x) in (None, _home(value))}
            edges |= dict(enumerate(map(_contents, value.__closure__ or ())))  # type: ignore[arg-type]
            return edges | {
                "__defaults__": value.__defaults__,
                "__kwdefaults__": value.__kwdefaults__,
            }, names
        if isinstance(value, MethodType):
            edges = {"function": value.__func__, "owner": value.__self__}
            return edges, {getattr(value, "__name__", "")}
        if isinstance(value, BuiltinMethodType | weakref.ref):
            return {"owner": value() if isinstance(value, weakref.ref) else value.__self__}, set()
        if type(value) is partial:
            code = getattr(value.func, "__code__", None)
            edges = {"function": value.func, "args": value.args, "keywords": value.keywords}
            return edges, _names(code) if code else names
        if isinstance(value, dict):
            return value, names
        if type(value) in (tuple, list):
            return dict(enumerate(value)), names
        if isinstance(value, Tensor | type | ModuleType) or not hasattr(value, "__dict__"):
            return {}, names
        if isinstance(value, nn.Module):
            return vars(value), names
        # A recorder may hold the model and never use it. Then it is the user's to read.
        names, todo = set(names), [*names, "__call__"]
        while todo:
            code = getattr(getattr(type(value), todo.pop(), None), "__code__", None)
            todo += (new := _names(code) - names if code else set())
            names |= new
        return {name: x for name, x in vars(value).items() if name in names}, names

    def _reaches_model(self, root: Any, names: set[str]) -> bool:
        stack, seen = [(root, names)], set()
        while stack:
            value, names = stack.pop()
            if self._copies.get(id(value), value) is not value:
                return True
            if id(value) not in seen and not is_constant(value):
                seen.add(id(value))
                edges, names = self._edges(value, names)
                stack += [(x, names) for x in edges.values()]
        return False

    def _twin(self, value: Any, names: set[str]) -> Any:
        if id(value) in self._copies or not self._reaches_model(value, names):
            return self._copies.get(id(value), value)
        self._replaced.append(value)
        edges, names = self._edges(value, names)
        twin: Any = None
        # What can hold itself is made first, and filled afterwards.
        if isinstance(value, FunctionType):
            own = [self._reaches_model(_contents(cell), names) for cell in value.__closure__ or ()]
            cells = zip(value.__closure__ or (), own, strict=True)
            closure = tuple(CellType() if new else cell for cell, new in cells)
            scope = value.__globals__
            if any(self._reaches_model(edges[name], names) for name in names & edges.keys()):
                scope = dict(scope)
            twin = FunctionType(value.__code__, scope, value.__name__, None, closure)
            vars(twin).update(vars(value))
        elif not isinstance(value, (tuple, partial, *_LINKS)):
            twin = copy.copy(value)
        if twin is not None:
            self._copies[id(value)] = twin
        parts = {key: self._twin(x, names) for key, x in edges.items()}
        return _assembled(value, twin, parts)


def _assembled(value: Any, twin: Any, parts: dict[Any, Any]) -> Any:
    """`value` with these `parts` in place of its edges."""
    if isinstance(value, MethodType):
        return MethodType(parts["function"], parts["owner"])
    if isinstance(value, BuiltinMethodType):
        return getattr(parts["owner"], value.__name__)
    if isinstance(value, weakref.ref):
        return weakref.ref(parts["owner"])
    if isinstance(value, partial):
        return partial(parts["function"], *parts["args"], **parts["keywords"])
    if isinstance(value, tuple):
        return tuple(parts.values())
    for key, part in parts.items():
        if not isinstance(value, FunctionType):
            (twin if isinstance(twin, dict | list) else vars(twin))[key] = part
        elif isinstance(key, int):
            if twin.__closure__[key] is not value.__closure__[key]:  # type: ignore[index]
                twin.__closure__[key].cell_contents = part
        elif key in ("__defaults__", "__kwdefaults__"):
            setattr(twin, key, part)
        else:
            twin.__globals__[key] = part
    return twin
