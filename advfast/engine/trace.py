"""A module's graph, where a trace can be trusted, with its batch norms folded."""

import operator
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partialmethod
from typing import Any

import numpy as np
import torch
from timm.layers import BatchNormAct2d
from torch import fx, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from advfast.ops.draws import host_random_state

_TRACING = threading.RLock()  # fx patches nn.Module itself while it traces


def hooked(module: nn.Module) -> bool:
    forward = module._forward_hooks or module._forward_pre_hooks
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)


def _modes() -> tuple[bool, ...]:
    return torch.is_grad_enabled(), *map(torch.is_autocast_enabled, ("cpu", "cuda"))


def _random_states() -> list[bytes]:
    gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return [host_random_state(), *(state.numpy().tobytes() for state in gpus)]


@contextmanager
def draws_undone(device: torch.device) -> Iterator[None]:
    """Give torch, NumPy and Python their random states back after the block."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def in_place(target: Any, other: Any, name: str) -> Any:
    """`target += other` and its kin, which fx would record as leaving `target` unchanged."""
    return getattr(operator, name)(target, other)


class _Proxy(fx.Proxy):
    def _in_place(self, other: Any, name: str) -> fx.Proxy:
        return self.tracer.create_proxy("call_function", in_place, (self, other, name), {})

    __iadd__ = partialmethod(_in_place, name="iadd")
    __isub__ = partialmethod(_in_place, name="isub")
    __imul__ = partialmethod(_in_place, name="imul")
    __itruediv__ = partialmethod(_in_place, name="itruediv")


class _Tracer(fx.Tracer):
    def __init__(self) -> None:
        super().__init__()
        self.thread, self.modes = threading.get_ident(), _modes()

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        if hooked(module) or type(module) is BatchNormAct2d:
            return True
        return super().is_leaf_module(module, name)

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        if _modes() != self.modes:
            raise fx.proxy.TraceError("a graph cannot hold no_grad or autocast")
        return super().create_node(*args, **kwargs)

    # Modules that other threads run meanwhile are none of this trace's business.
    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if threading.get_ident() != self.thread:
            return forward(*args, **kwargs)
        return super().call_module(m, forward, args, kwargs)

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: Any) -> Any:
        if threading.get_ident() != self.thread:
            return attr_val
        return super().getattr(attr, attr_val, parameter_proxy_cache)


class _OneArgument(nn.Module):
    """Keeps optional arguments at their defaults, where fx would make them inputs."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, x: Any) -> Any:
        return self.module(x)


def trace(module: nn.Module) -> fx.GraphModule:
    """The graph of `module.forward(x)`, which shares its layers. Raises anything if it has none."""
    # A twin without hooks, and a `forward` of its own, so that the graph can stand in for that.
    twin = object.__new__(type(module))
    vars(twin).update(vars(module) | {name: {} for name in vars(module) if name.endswith("_hooks")})
    root = _OneArgument(twin)
    with _TRACING, torch.enable_grad():
        before = _random_states()
        graph = _Tracer().trace(root)
        if _random_states() != before:
            raise fx.proxy.TraceError("a graph would repeat one random draw for ever")
        return fx.GraphModule(root, graph)


def called(traced: fx.GraphModule, node: Any) -> Any:
    """The module that `node` calls on one value, unless it has hooks or a changed `forward`."""
    if not isinstance(node, fx.Node) or node.op != "call_module":
        return None
    module = traced.get_submodule(str(node.target))
    plain = len(node.args) == len(node.all_input_nodes) == 1 and not node.kwargs
    return module if plain and not hooked(module) and "forward" not in vars(module) else None


def call_instead(traced: fx.GraphModule, node: fx.Node, module: nn.Module) -> None:
    """Under a new name, since the old module may have other callers."""
    node.target = f"{node.name}_{len(traced._modules)}"
    traced.add_module(node.target, module)


def fold(traced: fx.GraphModule) -> None:
    """Simplify a graph in evaluation mode. The modules that it shares are left as they are."""
    graph = traced.graph
    for node in list(graph.nodes):
        module = called(traced, node)
        if type(module) is BatchNormAct2d and not any(map(hooked, module.children())):
            for part in (module.act, module.drop):
                with graph.inserting_after(node):
                    after = graph.create_node("call_module", node.target, (node,))
                node.replace_all_uses_with(after, lambda user, after=after: user is not after)
                call_instead(traced, after, part)
            norm = object.__new__(nn.BatchNorm2d)
            vars(norm).update(vars(module) | {"_modules": {}})
            call_instead(traced, node, norm)
        elif node.op == "call_method" and node.target == "view":
            node.target = "reshape"  # which channels-last strides allow

    for node in list(graph.nodes):
        module = called(traced, node)
        if module is None or module.training:
            continue
        source: Any = node.args[0]
        conv = called(traced, source)
        if (
            type(module) is nn.BatchNorm2d
            and module.running_mean is not None
            and type(conv) in (nn.Conv2d, nn.ConvTranspose2d)
            and (type(conv) is nn.Conv2d or conv.groups == 1)
            and len(source.users) == 1
        ):
            fused = fuse_conv_bn_eval(conv, module, transpose=type(conv) is nn.ConvTranspose2d)
            call_instead(traced, source, fused.requires_grad_(False))
        elif type(module) not in (nn.Identity, nn.Dropout, nn.Dropout2d):
            continue
        node.replace_all_uses_with(source)
        graph.erase_node(node)
    traced.recompile()
