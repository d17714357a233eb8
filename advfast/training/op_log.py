"""Tell whether a step does the same work every time, and all of it on its device.

A CUDA graph repeats the kernels of one step, with the same arguments and addresses. A surrogate
can be any module, and one that draws in Python or reads a value would be repeated wrongly.
"""

from collections.abc import Callable
from itertools import zip_longest
from typing import Any, TypeVar

import torch
from torch import Tensor

from advfast.ops.draws import host_random_state
from advfast.torch_internals import DispatchMode, mutates, storage_id
from advfast.trees import leaves

_T = TypeVar("_T")
_INDEXING = ("aten.index", "aten.index_put", "aten.index_put_", "aten._index_put_impl_")
_COPYING = ("aten._to_copy", "aten.copy_", *_INDEXING)


class OpLog(DispatchMode):
    """The ops of one call. `fault` says what the first that cannot be replayed does."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.fault: str | None = None
        self.calls: list[tuple[Any, list[Any]]] = []
        self._made: set[int] = set()

    def run(self, function: Callable[[], _T]) -> _T:
        if DispatchMode is object:
            self.fault = "this version of torch does not show its ops"
            return function()
        before = host_random_state(with_torch=self.device.type != "cpu")
        with self:
            result = function()
        if host_random_state(with_torch=self.device.type != "cpu") != before:
            self.fault = self.fault or "it draws random numbers on the host"
        return result

    def verdict(self, earlier: "OpLog") -> str | None:
        """Why this call and the one before it cannot both be one graph, if so."""
        pairs = zip_longest(earlier.calls, self.calls)
        changed = next(((first or second)[0] for first, second in pairs if first != second), None)
        return earlier.fault or self.fault or (changed and f"{changed} changes from step to step")

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op.namespace in ("profiler", "prim", "c10d"):
            return result
        inputs = leaves((args, kwargs))
        self.calls.append((op, [self._described(x) for x in inputs]))
        given, made = ([x for x in leaves(xs) if isinstance(x, Tensor)] for xs in (inputs, result))
        self._made |= set(map(storage_id, made)) - set(map(storage_id, given))
        if not self.fault and (reason := self._reason(op, args, inputs, [*given, *made])):
            self.fault = f"{op} {reason}"
        return result

    def _described(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return repr(value)
        lasting = value.device == self.device and storage_id(value) not in self._made
        return value.shape, value.stride(), value.dtype, lasting and storage_id(value)

    def _reason(self, op: Any, args: Any, inputs: list[Any], tensors: list[Tensor]) -> str | None:
        elsewhere = [x for x in tensors if x.device != self.device]
        if elsewhere and len(elsewhere) == len(tensors) and all(x.numel() <= 1 for x in tensors):
            # The host's own arithmetic, as on an attention kernel's seed, is fine unless it lasts.
            lasts = mutates(op) and storage_id(tensors[0]) not in self._made
            return "changes a tensor on the host" if lasts else None
        if (name := str(op.overloadpacket)) in _INDEXING:
            reads = any(x is not None and x.dtype in (torch.bool, torch.uint8) for x in args[1])
        else:
            reads = bool(
                {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*op.tags}
            )
        if reads:
            return "waits for a tensor's values"
        if name == "aten.lift_fresh" or any(name in _COPYING or x.numel() > 1 for x in elsewhere):
            return "takes a tensor from or to the host"
        if any(isinstance(x, torch.Generator) for x in inputs):
            return "draws from a generator of its own"
        return None
