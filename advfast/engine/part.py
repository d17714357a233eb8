"""At each call of a module, choose between a graph and the module's own code."""

import threading
import weakref
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from advfast.engine.compiled import Compiled, is_channels_last
from advfast.engine.graph import Diverged, Untraceable
from advfast.engine.guards import same_items
from advfast.engine.mixing import rewinder
from advfast.engine.program import Arena
from advfast.engine.region import has_layers
from advfast.engine.symbols import is_constant
from advfast.engine.trace import trace
from advfast.ops.dispatch import untraced
from advfast.torch_internals import call_plainly, hook_tables, intercept_calls
from advfast.trees import leaves, map_leaves

_SIGNATURES = 8  # kinds of call that one module gets graphs for
_PATIENCE = 3  # calls in a row that find their graph outdated, before own code is the faster way
_RESTLESS = "its weights or settings change from call to call"

_verifying = ContextVar("verifying", default=False)


class Decision(NamedTuple):
    accelerated: bool
    detail: str  # what runs where, or why the module keeps its own code


class Part:
    """Takes the calls of `module` for as long as it lives. The module does not keep it alive."""

    def __init__(self, name: str, module: nn.Module, arena: Arena) -> None:
        self.name, self.module, self._arena = name, module, arena
        self._lock = threading.Lock()
        self._choices: dict[Hashable, Compiled | str] = {}  # or why there is no graph
        self._outdated = 0
        self._branches = False  # whether each size of input needs its own graph
        self._children: list[nn.Module] = []
        self._stretches: list[nn.Module | Part] = []
        self.whole = False  # whether the last call ran as one graph
        intercept_calls(module, partial(_call, weakref.ref(self), weakref.ref(module)))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if not inputs or not all(x.numel() for x in inputs):
            return call_plainly(self.module, *args, **kwargs)
        device = inputs[0].device
        autocast = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(
            device.type
        )
        dtype = torch.get_autocast_dtype(device.type) if autocast else torch.float32
        signature = repr(map_leaves(_described, (args, kwargs))), dtype, has_layers(dtype)
        reason, rewind = "", rewinder()
        try:
            with self._lock:
                compiled = self._choose(signature, (args, kwargs), inputs, dtype)
            if compiled:
                self.whole = True
                return compiled(*inputs)
        except Untraceable as error:
            reason = str(error)
        except Diverged:
            reason = "it branches on the batch's size, on a type, or on a size that values decide"
        self.whole = False
        rewind()
        result = self._own_code(args, kwargs)
        if reason:  # only now, as the fault may have been this one input's
            self._choices[self._key(signature, inputs)] = reason
        return result

    def _key(self, signature: Hashable, inputs: list[Tensor]) -> Hashable:
        return signature, self._branches and tuple(x.shape[1:] for x in inputs)

    def _choose(
        self, signature: Hashable, call: Any, inputs: list[Tensor], dtype: torch.dtype
    ) -> Compiled | None:
        choice = self._choices.get(self._key(signature, inputs))
        if isinstance(choice, str) or (choice is None and len(self._choices) >= _SIGNATURES):
            return None
        gradient = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
        traced = choice is not None and choice.guards.hold()
        current = choice is not None and traced and choice.weights.hold()
        if choice and current and gradient in choice.verified:
            self._outdated = 0
            return choice
        if not untraced(inputs) or inputs[0].is_meta:  # making a graph runs ops of its own
            return None
        if not all(isinstance(leaf, Tensor) or is_constant(leaf) for leaf in leaves(call)):
            raise Untraceable("it takes an object that is neither a tensor nor a constant")
        self._outdated += choice is not None and not current
        if self._outdated > _PATIENCE:
            raise Untraceable(_RESTLESS)
        with torch.inference_mode(False):
            if not (choice and traced):
                choice = Compiled(self.module, call, inputs[0].device, dtype, self._arena)
            elif not current:
                choice.renew()
            if gradient not in choice.verified:
                choice.verify(partial(self._reference, call), inputs, gradient)
        self._branches |= choice.branches
        self._choices[self._key(signature, inputs)] = choice
        return choice

    def _reference(self, call: Any, *inputs: Tensor) -> Any:
        given, token = iter(inputs), _verifying.set(True)
        args, kwargs = map_leaves(lambda x: next(given) if isinstance(x, Tensor) else x, call)
        try:
            return call_plainly(self.module, *args, **kwargs)
        finally:
            _verifying.reset(token)

    def _own_code(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module = self.module
        if not self.name:  # the whole model: its code may `.view`, which channels-last forbids
            args = tuple(x.contiguous() if is_channels_last(x) else x for x in args)
        chain = getattr(module.forward, "__func__", None) is nn.Sequential.forward
        if not chain or len(args) != 1 or kwargs or any(hook_tables(module) + hook_tables(None)):
            return call_plainly(module, *args, **kwargs)
        children = list(module)  # type: ignore[call-overload]
        if not same_items(children, self._children):
            self._stretches, self._children = self._split(children), children
        (x,) = args
        for stretch in self._stretches:
            x = stretch(x)
        return x

    def _split(self, children: list[nn.Module]) -> list["nn.Module | Part"]:
        """A Sequential's layers, with each pure stretch of them as one part."""
        stretches: list[nn.Module | Part] = []
        for pure, group in groupby(enumerate(children), lambda item: _traceable(item[1])):
            places, members = zip(*group, strict=True)
            if pure and 1 < len(members) < len(children):
                name = f"{self.name}[{places[0]}:{places[-1] + 1}]"
                stretches.append(Part(name, nn.Sequential(*members), self._arena))
            else:
                stretches += members
        return stretches

    def retry(self) -> None:
        """Try again, if it gave up on changing weights."""
        with self._lock:
            self._choices = {key: x for key, x in self._choices.items() if x != _RESTLESS}
            self._outdated = 0
        for stretch in self._stretches:
            if isinstance(stretch, Part):
                stretch.retry()

    def decisions(self) -> dict[str, Decision]:
        """For the latest kind of call, if it has had one."""
        found = {}
        for x in list(self._choices.values())[-1:]:
            refused = isinstance(x, str)
            found[self.name] = Decision(not refused, x if isinstance(x, str) else x.describe())
        for stretch in self._stretches:
            found |= stretch.decisions() if isinstance(stretch, Part) else {}
        return found


def _call(part: Callable[[], Any], module: Callable[[], Any], /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or _verifying.get() or (chooser := part()) is None:
        return call_plainly(module(), *args, **kwargs)
    return chooser(*args, **kwargs)


def _described(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.dim(), leaf.dtype, leaf.device, leaf.layout
    return leaf if is_constant(leaf) else type(leaf)


def _traceable(module: nn.Module) -> bool:
    try:
        trace(module, (torch.empty(0),), {})
    except Untraceable:
        return False
    return True
