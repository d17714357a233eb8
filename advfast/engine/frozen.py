"""A model's frozen form, for inference and input gradients."""

import copy
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, fx, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._pytree import tree_flatten

from advfast.engine.frozen_conv import FrozenConv
from advfast.engine.lower import MAP_LAYERS, lower
from advfast.engine.program import Pool
from advfast.engine.trace import call_instead, called, draws_undone, fold, trace
from advfast.errors import InputError
from advfast.native import extension
from advfast.ops.dispatch import untraced
from advfast.ops.precision import autocast


def freeze(model: nn.Module, *, dtype: torch.dtype = torch.float32) -> "Frozen":
    """A fast copy of `model` in evaluation mode, for outputs and input gradients.

    It is a snapshot: later changes to `model` do not reach it, and its weights get no gradients.
    With `dtype=torch.bfloat16` it computes as under autocast. Parts that cannot be traced, or
    that the trace gets wrong, run unchanged.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"freeze takes an nn.Module, not {type(model).__name__}")
    if dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise InputError(f"dtype must be torch.float32, bfloat16 or float16, not {dtype!r}")
    return Frozen(_snapshot(model.model if isinstance(model, Frozen) else model), dtype)


def frozen_copy(model: nn.Module) -> nn.Module:
    """An fp32 copy in evaluation mode, which leaves `model` as it was."""
    return _snapshot(model).float()


@torch.inference_mode(False)
def _snapshot(model: nn.Module) -> nn.Module:
    # Computed tensors, such as weight norm's weights, cannot be deep-copied.
    held = (value for module in model.modules() for value in vars(module).values())
    memo = {id(x): x.detach().clone() for x in held if isinstance(x, Tensor) and not x.is_leaf}
    model = copy.deepcopy(model, memo)
    model.eval()
    return model.requires_grad_(False)


class Frozen(nn.Module):
    """A snapshot of a model's weights. Its first call works out how to run them fast."""

    _fast: Callable[..., Any] | None
    _traceable: bool  # whether `_fast` is made of torch's own ops
    _lock: threading.Lock

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self.dtype, self.training = model, dtype, False
        self._forget()

    def _forget(self) -> None:
        vars(self).update(_fast=None, _traceable=False, _lock=threading.Lock())

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        given = (x for x in (*args, *kwargs.values()) if isinstance(x, Tensor))
        device = next((x.device for x in given), torch.device("cpu"))
        function: Callable[..., Any] = self.model
        if _one_tensor(args, kwargs) and untraced(args) and args[0].numel():
            with self._lock:
                function = self._fast or _accelerated(self.model, args[0], self.dtype)
                # Not as submodules.
                vars(self).update(_fast=function, _traceable=not _lowers(args[0], self.dtype))
        elif _one_tensor(args, kwargs) and self._traceable and args[0].numel():
            assert self._fast is not None
            function = self._fast  # so torch.compile gets the folded weights too
        with autocast(device, self.dtype):
            return function(*args, **kwargs)

    def train(self, mode: bool = True) -> Self:
        """It stays in evaluation mode."""
        return self

    # What was worked out holds for one set of weights on one device, and is never copied.
    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        self._forget()
        return super()._apply(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._forget()
        super()._load_from_state_dict(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_fast": None, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._forget()


def _one_tensor(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return len(args) == 1 and not kwargs and isinstance(args[0], Tensor)


def _lowers(x: Tensor, dtype: torch.dtype) -> bool:
    return x.is_cpu and extension.has_layers(dtype is not torch.float32)


def _in_layout(function: Callable[..., Any], layout: torch.memory_format, x: Tensor) -> Any:
    """Calls it on images in `layout`. A caller with plain strides gets them back."""
    y = function(x.contiguous(memory_format=layout) if x.dim() == 4 else x)
    return y.contiguous() if isinstance(y, Tensor) and y.dim() == 4 and x.is_contiguous() else y


@torch.inference_mode(False)
def _accelerated(model: nn.Module, x: Tensor, dtype: torch.dtype) -> Callable[..., Any]:
    tensors = [*model.parameters(), *model.buffers()]
    if any(t.is_floating_point() and t.dtype is not torch.float32 for t in tensors):
        return model
    example = (x[:2] if x.dim() > 1 else x).detach().clone()
    example = example.float() if example.dtype is dtype else example
    # Tracing and probing run the model's own code, which may raise anything.
    for layout in (torch.channels_last, torch.contiguous_format):
        with suppress(Exception), autocast(x.device, torch.float32):
            twin = copy.deepcopy(model, {id(tensor): tensor for tensor in tensors})
            laid_out = example.contiguous(memory_format=layout) if x.dim() == 4 else example
            pool = Pool()
            for traced in list(_graphs(twin, laid_out)):
                if _lowers(x, dtype):
                    lower(traced, pool)
                _cast(traced, dtype)
            return partial(_in_layout, twin, layout)
    return model


def _never_saved(_: None) -> Tensor:
    raise fx.proxy.TraceError("the model takes gradients of its own")


def _probe(function: Callable[..., Any], x: Tensor) -> Any:
    """Its result on a copy of `x`, from a random state that the next probe gets too."""
    with (
        draws_undone(x.device),
        torch.enable_grad(),
        saved_tensors_hooks(lambda _: None, _never_saved),  # only the shape of its graph matters
    ):
        return function(x.detach().requires_grad_(x.is_floating_point()).clone())


def _graphs(module: nn.Module, x: Tensor, whole: bool = True) -> Iterator[fx.GraphModule]:
    """Have the largest parts of `module` that can be traced run as folded graphs, and list them."""
    inputs: dict[nn.Module, Tensor] = {}

    def note(part: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if _one_tensor(args, kwargs):
            inputs.setdefault(part, args[0].detach().clone())

    expected = _probe(module.forward, x)
    traced = None
    with suppress(Exception), draws_undone(x.device):
        if not _custom_gradient(expected):
            graph = trace(module)
            fold(graph)
            on_maps = any(type(part) in MAP_LAYERS for part in graph.modules())
            fast = partial(_in_layout, graph, torch.channels_last) if on_maps else graph
            traced = graph if _agrees(_probe(fast, x), expected) else None
    if traced is not None:
        vars(module)["forward"] = partial(_either, fast, module.forward)
        yield traced
        return

    hooks = [m.register_forward_pre_hook(note, with_kwargs=True) for m in module.modules()]
    _probe(module.forward, x)
    for hook in hooks:
        hook.remove()
    yield from _parts(module, inputs)
    if whole and not _agrees(_probe(module.forward, x), expected):
        raise fx.proxy.TraceError("the parts depend on one another in ways that their graphs miss")


def _parts(module: nn.Module, inputs: dict[nn.Module, Tensor]) -> Iterator[fx.GraphModule]:
    for child in module.children():
        if "forward" in vars(child) or next(child.parameters(), None) is None:
            continue
        if child in inputs:
            yield from _graphs(child, inputs[child], whole=False)
        else:
            yield from _parts(child, inputs)


def _either(fast: Callable[..., Any], own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return (fast if _one_tensor(args, kwargs) else own)(*args, **kwargs)


def _custom_gradient(result: Any) -> bool:
    """Whether an autograd.Function made it: a trace would keep only the forward half."""
    stack, seen = [x.grad_fn for x in tree_flatten(result)[0] if isinstance(x, Tensor)], set()
    while stack:
        node = stack.pop()
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            return True
        if node is not None and node not in seen:
            seen.add(node)
            stack.extend(earlier for earlier, _ in node.next_functions)
    return False


def _agrees(actual: Any, expected: Any) -> bool:
    (leaves, structure), (wanted, wanted_structure) = tree_flatten(actual), tree_flatten(expected)
    if structure != wanted_structure:
        return False
    for a, b in zip(leaves, wanted, strict=True):
        if isinstance(b, Tensor):
            if (a.shape, a.dtype, a.requires_grad) != (b.shape, b.dtype, b.requires_grad):
                return False
            tolerance = 1e-3 if b.is_cpu else 1e-2  # a GPU's convolutions may use TF32
            if not (a.float() - b.float()).norm() <= tolerance * b.float().norm():
                return False
        elif a != b:
            return False
    return True


def _cast(traced: fx.GraphModule, dtype: torch.dtype) -> None:
    """Lay out and cast the weights that torch runs, which autocast would do at every call."""
    for node in traced.graph.nodes:
        module = called(traced, node)
        if type(module) is nn.Conv2d:
            cast = copy.deepcopy(module).to(dtype).to(memory_format=torch.channels_last)
            call_instead(traced, node, FrozenConv(cast) if FrozenConv.takes(cast) else cast)
        elif type(module) is nn.Linear and dtype is not torch.float32:
            call_instead(traced, node, copy.deepcopy(module).to(dtype))
    traced.recompile()
