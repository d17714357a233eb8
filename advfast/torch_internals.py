"""Every use of torch's private API.

Each is looked up with a fallback that is slower and still right, so a torch that has dropped one
costs speed and raises no error.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn


def _find(module: str, name: str, fallback: Any = None) -> Any:
    try:
        return getattr(import_module(module), name, fallback)
    except ImportError:
        return fallback


_dispatch_modes = _find("torch._C", "_len_torch_dispatch_stack", lambda: True)
_in_func_transform = _find("torch._C", "_are_functorch_transforms_active", lambda: True)
_is_tracing = _find("torch._C", "_is_tracing", torch.jit.is_tracing)
_lazy_clone = _find("torch", "_lazy_clone")

is_write_protected: Callable[[Tensor], bool] = _find("torch._C", "_is_cow_tensor", lambda _: False)
DispatchMode: Any = _find("torch.utils._python_dispatch", "TorchDispatchMode", object)
end_graph_allocations = _find("torch._C", "_cuda_endAllocateToPool", lambda *_: None)
runtime_assert: Callable[[Tensor, str], None] = _find("torch", "_assert_async", lambda *_: None)
traced_assert: Callable[[Any, str], None] | None = _find("torch", "_assert")


def sets_grad_mode(function: Any) -> bool:
    """Whether a function mode is being shown the start or the end of `no_grad` or the like."""
    return getattr(function, "__name__", "") == "_set_grad_enabled"


def ops_are_watched() -> bool:
    """Whether a dispatch mode, `torch.jit.trace` or `torch.func` needs to see each op."""
    return bool(_dispatch_modes() or _is_tracing() or _in_func_transform())


def write_protect(tensor: Tensor) -> bool:
    """Mark its memory copy-on-write, if that can be done. Any write removes the mark.

    Unlike the version counter, that includes writes through `.data`. The clone is dropped at once,
    so a write takes the memory back and nothing is copied.
    """
    if _lazy_clone is None:
        return False
    try:
        _lazy_clone(tensor.detach())
    except RuntimeError:  # memory that torch does not own, such as a mapped file's
        return False
    return is_write_protected(tensor)


def storage_id(tensor: Tensor) -> int:
    """Tells memory apart even for fake tensors, which have no address."""
    storage = tensor.untyped_storage()
    return getattr(storage, "_cdata", None) or storage.data_ptr()


def mutates(op: Any) -> bool:
    return op._schema.is_mutable if hasattr(op, "_schema") else True


def _tables(holder: Any, *endings: str) -> list[dict[Any, Any]]:
    return [x for name, x in vars(holder).items() if name.endswith(endings) and isinstance(x, dict)]


def hook_tables(module: nn.Module | None) -> list[dict[Any, Any]]:
    """The dicts of hooks that run when `module` is called; for None, when any module is."""
    endings = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
    return _tables(nn.modules.module if module is None else module, *endings)


_MEMBERS = ("_parameters", "_buffers", "_modules")


def member_tables(module: nn.Module) -> list[dict[str, Any]]:
    """Where `nn.Module.__getattr__` looks."""
    return [vars(module)[name] for name in _MEMBERS]


def intercept_calls(module: nn.Module, function: Callable[..., Any]) -> None:
    """Have `module(...)` call `function`, as `module.compile()` does. Copies go without it."""
    vars(module)["_compiled_call_impl"] = function


def call_plainly(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Its hooks and `forward`, past `intercept_calls`."""
    return module._call_impl(*args, **kwargs)


class ModuleAlias(nn.Module):
    """A module with another's parameters, buffers and children, under the same names."""

    _module: nn.Module

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.__setstate__({"_module": module})

    def own_state(self) -> dict[str, Any]:
        state = nn.Module.__getstate__(self)
        return {name: value for name, value in state.items() if name not in _MEMBERS}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(zip(_MEMBERS, member_tables(state["_module"]), strict=True), **state)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._module.state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._module._load_from_state_dict(*args, **kwargs)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._module._apply(*args, **kwargs)
        return self
