"""Tell whether a step does the same work every time, and all of it on its device.

A CUDA graph repeats the kernels of one step, with the same arguments and addresses. A surrogate
can be any module, and one that draws in Python or reads a value would be repeated wrongly.
"""

from collections.abc import Callable
from itertools import zip_longest
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from advfast.ops.draws import host_random_state

_T = TypeVar("_T")
_aten = torch.ops.aten
_INDEXING = (_aten.index, _aten.index_put, _aten.index_put_, _aten._index_put_impl_)


class Audit(TorchDispatchMode):
    """The ops of one call. `fault` says what the first that cannot be replayed does."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.fault: str | None = None
        self.calls: list[tuple[Any, list[Any]]] = []
        self._made: set[int] = set()

    def run(self, function: Callable[[], _T]) -> _T:
        before = host_random_state(with_torch=self.device.type != "cpu")
        with self:
            result = function()
        if host_random_state(with_torch=self.device.type != "cpu") != before:
            self.fault = self.fault or "it draws random numbers on the host"
        return result

    def verdict(self, earlier: "Audit") -> str | None:
        """Why this call and the one before it cannot both be one graph, if so."""
        pairs = zip_longest(earlier.calls, self.calls)
        changed = next(((first or second)[0] for first, second in pairs if first != second), None)
        return earlier.fault or self.fault or (changed and f"{changed} changes from step to step")

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op.namespace in ("profiler", "prim", "c10d"):
            return result
        inputs = tree_leaves((args, kwargs))
        self.calls.append((op, [self._described(x) for x in inputs]))
        given, made = (
            [x for x in leaves if isinstance(x, Tensor)] for leaves in (inputs, tree_leaves(result))
        )
        self._made |= set(map(_memory, made)) - set(map(_memory, given))
        if not self.fault and (reason := self._reason(op, args, inputs, [*given, *made])):
            self.fault = f"{op} {reason}"
        return result

    def _described(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return repr(value)
        lasting = value.device == self.device and _memory(value) not in self._made
        return value.shape, value.stride(), value.dtype, lasting and _memory(value)

    def _reason(self, op: Any, args: Any, inputs: list[Any], tensors: list[Tensor]) -> str | None:
        elsewhere = [x for x in tensors if x.device != self.device]
        if elsewhere and len(elsewhere) == len(tensors) and all(x.numel() <= 1 for x in tensors):
            # The host's own arithmetic, as on an attention kernel's seed, is fine unless it lasts.
            lasts = op._schema.is_mutable and _memory(tensors[0]) not in self._made
            return "changes a tensor on the host" if lasts else None
        if op.overloadpacket in _INDEXING:
            reads = any(x is not None and x.dtype in (torch.bool, torch.uint8) for x in args[1])
        else:
            reads = bool(
                {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*op.tags}
            )
        if reads:
            return "waits for a tensor's values"
        copies = op.overloadpacket in (_aten._to_copy, _aten.copy_, *_INDEXING)
        if op.overloadpacket is _aten.lift_fresh or any(copies or x.numel() > 1 for x in elsewhere):
            return "takes a tensor from or to the host"
        if any(isinstance(x, torch.Generator) for x in inputs):
            return "draws from a generator of its own"
        return None


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata
