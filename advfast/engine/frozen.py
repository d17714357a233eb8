"""A model's frozen form, for inference and input gradients."""

import threading
from collections.abc import Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn

from advfast.engine.compiled import is_channels_last
from advfast.engine.part import Decision, Part
from advfast.engine.program import Arena
from advfast.engine.snapshot import isolated_copy, snapshot
from advfast.engine.workarounds import UnderCompile
from advfast.errors import InputError
from advfast.ops.precision import autocast
from advfast.torch_internals import ModuleAlias

_STARTING = threading.Lock()


def freeze(model: nn.Module, *, dtype: torch.dtype = torch.float32) -> "Frozen":
    """A fast copy of `model` in evaluation mode, for outputs and input gradients.

    It is a snapshot: later changes to `model` do not reach it, and its weights get no gradients.
    With `dtype=torch.bfloat16` it computes as under autocast. Only parts that are proven pure are
    accelerated; `explain` says which.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"freeze takes an nn.Module, not {type(model).__name__}")
    if dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise InputError(f"dtype must be torch.float32, bfloat16 or float16, not {dtype!r}")
    return Frozen(model, dtype, share_parameters=False)


def frozen_copy(model: nn.Module) -> nn.Module:
    """A plain fp32 copy in evaluation mode, which leaves `model` as it was."""
    return snapshot(_unwrapped(model)).float()


def _unwrapped(model: nn.Module) -> nn.Module:
    return model._module if isinstance(model, Frozen) else model


class Frozen(ModuleAlias):
    """It has the attributes, children and state dict of the model that it copies.

    `share_parameters` saves their memory, for a `model` that is already a `frozen_copy`.
    """

    dtype: torch.dtype
    _parts: list[Part]

    def __init__(self, model: nn.Module, dtype: torch.dtype, share_parameters: bool = True) -> None:
        super().__init__(snapshot(_unwrapped(model), share_parameters=share_parameters))
        vars(self).update(dtype=dtype, training=False, _parts=[])

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        given = (x for x in (*args, *kwargs.values()) if isinstance(x, Tensor))
        with autocast(next((x.device for x in given), torch.device("cpu")), self.dtype):
            if torch.compiler.is_compiling():
                return self._under_compile(args, kwargs)
            if not self._parts:
                self._start()
            return self._module(*args, **kwargs)

    def _start(self) -> None:
        with _STARTING:
            arena = Arena()
            self._parts[:] = self._parts or [Part(*x, arena) for x in _candidates("", self._module)]

    def _under_compile(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The module's own code, for which the compiler has guards of its own."""
        pure = len(self._parts) > 0 and self._parts[0].whole
        if not pure:
            args = tuple(x.contiguous() if is_channels_last(x) else x for x in args)
        with UnderCompile(channels_last=pure):
            y = self._module(*args, **kwargs)
        return y.contiguous() if is_channels_last(y) and not any(map(is_channels_last, args)) else y

    def explain(self) -> dict[str, Decision]:
        """What the calls so far accelerated, and why the rest was not, by submodule.

        The name of the whole model is "". Nothing within an accelerated module is listed.
        """
        return {name: x for part in self._parts for name, x in part.decisions().items()}

    def train(self, mode: bool = True) -> Self:
        """It stays in evaluation mode."""
        return self

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        for part in self._parts:
            part.retry()
        return self._module.load_state_dict(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_module" not in self.__dict__:
            raise AttributeError(name)
        return getattr(self._module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._module, name, value)

    def __getstate__(self) -> dict[str, Any]:
        return self.own_state() | {"_parts": []}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Frozen":
        memo[id(self)] = twin = object.__new__(Frozen)
        twin.__setstate__(isolated_copy(self.__getstate__(), memo))
        return twin


def _candidates(name: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The whole model, and each module in it that has the weights of a convolution or the like."""
    yield name, module
    # A replica on another GPU would call the original's part.
    replicated = isinstance(module, nn.DataParallel) and len(module.device_ids) > 1
    if not (replicated or isinstance(module, torch.jit.ScriptModule)):
        for key, child in module.named_children():
            if not isinstance(child, Frozen) and any(x.dim() > 1 for x in child.parameters()):
                yield from _candidates(f"{name}.{key}".lstrip("."), child)
