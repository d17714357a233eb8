"""What a graph took for granted, to be checked again at every call."""

import operator
from collections.abc import Callable, Hashable, Iterable
from functools import cached_property, partial
from itertools import repeat
from types import CellType
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from advfast.engine.graph import Untraceable
from advfast.torch_internals import is_write_protected, write_protect

MISSING: Any = object()

# A new token stands for each new content of a storage. The mark alone would not do: one graph
# could put it back before another had seen it gone.
_CONTENTS: WeakKeyDictionary[Any, object] = WeakKeyDictionary()


class Guards:
    """A large model has thousands, so the common kinds are checked without a Python loop."""

    def __init__(self) -> None:
        self._items: dict[Hashable, tuple[dict[Any, Any], Any, Any]] = {}
        self._empty: dict[int, Any] = {}
        self._tests: dict[Hashable, Callable[[], bool]] = {}

    def item(self, table: dict[Any, Any], key: Any) -> Any:
        """`table[key]` or MISSING, which must stay the same object."""
        value = dict.get(table, key, MISSING)
        self._items[id(table), key] = table, key, value
        return value

    def inherited(self, classes: Iterable[type], name: str) -> Any:
        """The attribute of the first of `classes` that has it, or MISSING."""
        for kind in classes:
            if (value := vars(kind).get(name, MISSING)) is not MISSING:
                self._tests[kind, name] = lambda: vars(kind).get(name) is value  # noqa: B023
                return value
        return MISSING

    def cell(self, cell: CellType) -> Any:
        value = cell.cell_contents
        self._tests[id(cell)] = lambda: cell.cell_contents is value
        return value

    def contents(self, container: Any) -> None:
        """A list, set or dict must keep its items and their order."""
        if container:
            self._tests[id(container)] = partial(same_items, container, items_of(container))
        else:
            self._empty[id(container)] = container

    @cached_property
    def _columns(self) -> tuple[Any, ...]:
        return tuple(zip(*self._items.values(), strict=True))

    def hold(self) -> bool:
        """Call it only once all guards are added."""
        tables, keys, values = self._columns
        return (
            all(map(operator.is_, map(dict.get, tables, keys, repeat(MISSING)), values))
            and not any(self._empty.values())
            and all(map(operator.call, self._tests.values()))
        )


class Unwritten:
    """For tensors that a graph holds copies of."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._tensors = list(tensors)
        for tensor in self._tensors:
            if not is_write_protected(tensor) or tensor.untyped_storage() not in _CONTENTS:
                if not write_protect(tensor):
                    raise Untraceable(
                        "a change of its weights could not be noticed in their memory"
                    )
                _CONTENTS[tensor.untyped_storage()] = object()
        self._contents = [_CONTENTS[tensor.untyped_storage()] for tensor in self._tensors]

    def hold(self) -> bool:
        storages = map(Tensor.untyped_storage, self._tensors)
        return all(map(is_write_protected, self._tensors)) and all(
            map(operator.is_, map(_CONTENTS.get, storages), self._contents)
        )


def items_of(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


def same_items(container: Any, before: list[Any]) -> bool:
    now = items_of(container)
    return len(now) == len(before) and all(map(operator.is_, now, before))
