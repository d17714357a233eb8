"""The calls of a forward pass and of its backward pass, gathered layer by layer."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from advfast.engine.mixing import Site
from advfast.engine.program import Buffer, Call, Floats, Map, Operand, round_up


class Unsupported(Exception):
    """The C++ layers do not take these shapes. torch either does, or says what is wrong."""


def require(condition: object) -> None:
    if not condition:
        raise Unsupported


class Activation(NamedTuple):
    """One of those in csrc/layers/layers.h."""

    name: str
    leak: float = 0


RELU = Activation("relu")


class Plan:
    """With `training`, weights are read at each run and get gradients. Only such a plan depends on
    its `batch_size`; a frozen one runs on any number of images.

    A gradient is copied as late as it can be. For each buffer, these hold:

    1. Its gradient is in one of three states: none so far, borrowed, or in a buffer of its own.
    2. A borrowed gradient is another map, which is finished and is only ever read through the loan.
       A second term ends the loan: the call that adds it reads the loan and writes its own buffer.
    3. Only a whole buffer borrows. A part of a concatenation first gives the whole its own.
    4. A gradient may be overwritten only if it is neither lent nor the caller's tensor.
    5. An activation's slopes go on the last calls that add to a gradient, as their gate. Those
       calls must cover just that map.
    """

    def __init__(
        self,
        dtype: torch.dtype,
        packed: dict[Hashable, Any],
        *,
        backward: bool,
        training: bool,
        batch_size: int,
        mixing: bool = False,
    ) -> None:
        self.bits, self.backward = 8 * dtype.itemsize, backward
        self.training, self.batch_size = training, batch_size
        self.mixing = mixing
        self.sites: dict[int, Site] = {}  # the layers that a run may mix, by their places
        self.packed = packed  # frozen weights, which plans share
        self.calls: list[Call] = []
        self.parameters: list[Tensor] = []
        self.counters: list[Tensor] = []  # each run adds 1 to them
        self.constant: set[Buffer] = set()  # what needs no gradient
        self._tape: list[tuple[Map, Map | None, Map | None, Callable[[Map], None]]] = []
        self._normalised: dict[Map, Call] = {}
        self._gradients: dict[Buffer, Buffer] = {}
        self._borrowed: dict[Buffer, Map] = {}  # gradients that so far equal another map
        self._last: dict[Buffer, tuple[Map, list[Call]]] = {}

    def new(self, size: Sequence[int], channels: int, bits: int | None = None) -> Map:
        return Map(Buffer(size[0], size[1], round_up(channels, 16), bits or self.bits), channels)

    def external(self, key: Hashable, size: Sequence[int], channels: int) -> Map:
        return Map(Buffer(size[0], size[1], channels, self.bits, key), channels)

    def floats(self, count: int) -> Map:
        """Room that does not grow with the batch, in training."""
        return self.new((1, 1), -(-count // self.batch_size), 32)

    def parameter(self, tensor: Tensor) -> tuple[Floats, Floats]:
        """A tensor that is read at each run, and its gradient."""
        self.parameters.append(tensor)
        index = len(self.parameters) - 1
        return Floats(("parameter", index)), Floats(("parameter gradient", index))

    def emit(self, kind: str, settings: dict[str, Any] | None = None, **operands: Operand) -> Call:
        self.calls.append(Call(kind, operands, settings or {}))
        return self.calls[-1]

    @contextmanager
    def only(self, key: Hashable, given: bool = True) -> Iterator[None]:
        """The block's calls are for the runs that are given this tensor, or for the others."""
        start = len(self.calls)
        yield
        for call in self.calls[start:]:
            call.when = call.when or (key, given)

    def finish(
        self,
        out: Map,
        calls: Sequence[Call],
        backward: Callable[[Map], None],
        add: Map | None = None,
        activation: Activation | None = None,
    ) -> Map:
        """Have `calls` write activation(their result + add) to `out`.

        `backward` will get the gradient of their result.
        """
        slopes, settings = None, {}
        if activation:
            settings = {"activation": activation.name, "leak": activation.leak}
            if self.backward:
                slopes = self.new(out.size, out.channels, 1 if activation == RELU else None)
        for call in calls:
            call.operands |= {"out": out, "add": add, "slopes": slopes}
            call.settings = call.settings | settings
            if call.kind == "normalise" and add is None:
                self._normalised[out] = call
        self._tape.append((out, add, slopes, backward))
        return out

    def copy(self, x: Map) -> Map:
        call = self.emit("scale", source=x)
        return self.finish(self.new(x.size, x.channels), [call], lambda grad: self.send(x, grad))

    def concatenate(self, parts: Sequence[Map]) -> Map:
        """Places the parts side by side, so that most are never copied."""
        group, channels = parts[0].placed.buffer, 0
        for part in parts:
            if part.placed != Map(group, part.channels, channels):
                break
            channels += part.channels
        else:
            return Map(group, channels)
        # As in a DenseNet, the first parts may already fill a concatenation, which then grows.
        if channels != group.channels or not any(part.buffer.within for part in parts[:1]):
            group, channels = Buffer(*parts[0].size, 0, self.bits), 0
        for part in parts:
            if channels > 0:
                channels -= part.channels
                continue
            written = any(out == part for out, *_ in self._tape)
            if part.buffer.within or part.buffer in self.constant or not written:
                part = self.copy(part)
            part.buffer.within = (group, group.channels)
            group.channels += part.channels
        return Map(group, group.channels)

    def again(self, x: Map) -> Map:
        """`x` for the backward pass. A batch norm's input is kept anyway, so its output is not."""
        call = self._normalised.get(x)
        if call is None or x.buffer.within or x.buffer.external:
            return x
        out = self.new(x.size, x.channels)
        kept = {name: call.operands[name] for name in ("source", "weight", "bias", "moments")}
        self.emit("normalise", call.settings, out=out, **kept)
        return out

    def wants(self, x: Map) -> bool:
        return x.buffer not in self.constant

    def _own(self, x: Map) -> Map:
        root = x.placed.buffer
        if root not in self._gradients:
            self._gradients[root] = replace(root, external=None)
        return replace(x.placed, buffer=self._gradients[root])

    def accumulate(self, x: Map, emit: Callable[[], Sequence[Call]]) -> None:
        """Add the result of the calls that `emit` makes to the gradient of `x`."""
        if not self.wants(x):
            return
        root = x.placed.buffer
        add = self._own(x) if root in self._gradients else self._borrowed.pop(root, None)
        if root not in self._gradients and not x.whole:
            self.emit("scale", source=add, out=self._own(Map(root, root.channels)))
            add = self._own(x)
        calls = list(emit())
        for call in calls:
            call.operands |= {"out": self._own(x), "add": add}
        self._last[root] = (x.placed, calls)

    def send(self, x: Map, grad: Map) -> None:
        """Add `grad` to the gradient of `x`."""
        root = x.placed.buffer
        first = root not in self._gradients and root not in self._borrowed
        if first and x.whole and self.wants(x):
            self._borrowed[root] = grad
        else:
            self.accumulate(x, lambda: [self.emit("scale", source=grad)])

    def may_overwrite(self, grad: Map) -> bool:
        """Whether no one else will read the gradient that a layer's `backward` is given."""
        lent = (other.placed.buffer for other in self._borrowed.values())
        return not grad.placed.buffer.external and grad.placed.buffer not in lent

    def gradient(self, x: Map, gate: Map | None = None, own: bool = False) -> Map:
        """The finished gradient of `x`, times `gate`. With `own`, in its own buffer."""
        root = x.placed.buffer
        if root in self._borrowed and x.whole and not (gate or own):
            return self._borrowed[root]
        if root not in self._gradients or (gate and self._last[root][0] != x.placed):
            self.accumulate(x, lambda: [self.emit("scale")])
        if gate:  # the last call that adds to it applies the gate, for free
            for call in self._last[root][1]:
                call.operands["gate"] = gate
                call.settings = call.settings | {"bit_gate": gate.buffer.bits == 1}
        return self._own(x)

    def go_back(self) -> None:
        """Emit every layer's backward calls, once the outputs' gradients are sent."""
        for out, add, slopes, backward in reversed(self._tape):
            grad = self.gradient(out, slopes)
            if add:
                self.send(add, grad)
            backward(grad)

    def close(self) -> None:
        """The tape points back at the plan, and that cycle would keep the weights alive."""
        self._tape.clear()
