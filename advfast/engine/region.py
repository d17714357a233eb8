"""A run of layers as one differentiable call into C++."""

import threading
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from advfast.engine import mixing
from advfast.engine.convolution import Convolution
from advfast.engine.layers import Concatenation, Constant
from advfast.engine.plan import Plan, Unsupported
from advfast.engine.program import SAVED, Arena, Map, Program, buffers, lay_out
from advfast.engine.steps import Step
from advfast.native import extension
from advfast.ops.dispatch import refuse_second_derivative, untraced

_PLANS = 64  # batch sizes that a region in training remembers


def has_layers(dtype: torch.dtype) -> bool:
    """Whether the C++ layers compute in this type on this CPU."""
    return dtype in (torch.float32, torch.bfloat16) and extension.has_layers(
        dtype is torch.bfloat16
    )


def unobserved(inputs: Sequence[Tensor]) -> bool:
    """Whether neither a tracer nor forward-mode autograd needs to see torch's own ops."""
    return untraced(inputs) and all(unpack_dual(x).tangent is None for x in inputs)


class Port(NamedTuple):
    """How a tensor that enters or leaves a region lies in memory. `shape` is for one image."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    axis: int  # along which one image follows another

    def fresh(self, images: int, dtype: torch.dtype) -> Tensor:
        shape = list(self.shape)
        shape[self.axis] *= images
        tensor = torch.empty_strided(shape, self.strides, dtype=dtype, device="cpu")
        extension.use_huge_pages(tensor.data_ptr(), tensor.nbytes)
        return tensor

    def dense(self, x: Tensor, images: int, dtype: torch.dtype) -> Tensor:
        sides = zip(x.shape, x.stride(), self.strides, strict=True)
        if x.dtype is dtype and all(size == 1 or has == needs for size, has, needs in sides):
            return x
        return self.fresh(images, dtype).copy_(x)


Ports = Sequence[tuple[Step, Port]]


class _Passes:
    """The forward and backward programs of a region."""

    def __init__(self, region: "Region", plan: Plan, wanted: bool) -> None:
        self.plan, self.arena, self.dtype = plan, region.arena, region.dtype
        self.inputs = [port for _, port in region.inputs]
        self.outputs = [port for _, port in region.outputs]
        sides = {step: 1 if plan.training else region.patch(step) for step, _ in region.inputs}
        maps = {
            step: self._read(("input", index), step, side)
            for index, (step, side) in enumerate(sides.items())
        }
        if not wanted:
            plan.constant = {x.buffer for x in maps.values()}
        for step in region.steps:
            sources, layer = [maps[source] for source in step.sources], step.layer
            if isinstance(layer, Constant):
                maps[step] = layer.place(plan)
            elif isinstance(layer, Concatenation):
                maps[step] = plan.concatenate(sources)
            elif layer:
                if isinstance(layer, Convolution) and sides.get(step.sources[0], 1) > 1:
                    emitted = layer.on_patches(plan, sources[0], step.sources[0].size)
                else:
                    emitted = layer.emit(plan, *sources)
                add = maps[step.add] if step.add else None
                maps[step] = plan.finish(*emitted, add, step.activation)
        for index, (step, _) in enumerate(region.outputs):
            self._write(("output", index), step, maps[step])

        forward, plan.calls = plan.calls, []
        if plan.backward:
            for index, (step, _) in enumerate(region.outputs):
                plan.send(maps[step], self._read(("output gradient", index), step))
            plan.go_back()
            for index, (step, side) in enumerate(sides.items() if wanted else ()):
                grad = plan.gradient(maps[step], own=True)
                self._write(("input gradient", index), step, grad, side)

        later, bf16, whole = set(buffers(plan.calls)), plan.bits == 16, plan.training
        saved, self.saved_bytes = lay_out(
            b for b in buffers(forward) if b in later and not b.external
        )
        self.forward = Program(forward, saved, bf16, whole_batch=whole)
        self.backward = Program(plan.calls, saved, bf16, backward=True, whole_batch=whole)
        indices = range(len(plan.parameters))
        self.trained = [i for i in indices if ("parameter gradient", i) in self.backward.keys]

    def _read(self, key: Hashable, step: Step, side: int = 1) -> Map:
        given = self.plan.external(key, step.size, step.channels)
        if side == 1 and step.channels % 16 == 0:
            return given
        wide = self.plan.new([-(-length // side) for length in step.size], step.channels * side**2)
        self.plan.emit("widen", {"stride": (side, side)}, source=given, out=wide)
        return wide

    def _write(self, key: Hashable, step: Step, x: Map, side: int = 1) -> None:
        out, buffer = self.plan.external(key, step.size, step.channels), x.placed.buffer
        if side > 1 or step.channels % 16:
            self.plan.emit("narrow", {"stride": (side, side)}, source=x, out=out)
        elif x.whole and not buffer.external and buffer.constant is None:
            buffer.external = key
        else:
            self.plan.emit("scale", source=x, out=out)

    def dense(
        self, role: str, ports: Sequence[Port], tensors: Sequence[Tensor], images: int
    ) -> dict[Any, Tensor]:
        return {
            (role, index): port.dense(tensors[index], images, self.dtype)
            for index, port in enumerate(ports)
        }

    def fresh(self, role: str, ports: Sequence[Port], images: int) -> dict[Any, Tensor]:
        return {(role, index): port.fresh(images, self.dtype) for index, port in enumerate(ports)}

    def run(self, given: Sequence[Tensor]) -> tuple[tuple[Tensor, ...], dict[Any, Tensor], int]:
        """On the inputs and then the parameters. Gives the outputs, all tensors and the images."""
        count, images = len(self.inputs), given[0].shape[0] // self.inputs[0].shape[0]
        outputs = self.fresh("output", self.outputs, images)
        tensors = self.dense("input", self.inputs, given, images) | outputs
        tensors |= {("parameter", index): x for index, x in enumerate(given[count:])}
        if self.plan.sites and (mixer := mixing.active.get()):
            tensors |= mixer.in_region(self.plan.sites, images, self.dtype)
        if self.saved_bytes:
            tensors[SAVED] = self.arena.take(images * self.saved_bytes)
        self.forward.run(tensors, images, self.arena)
        return tuple(outputs.values()), tensors, images


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: _Passes, *given: Tensor) -> tuple[Tensor, ...]:
        outputs, tensors, ctx.images = passes.run(given)
        ctx.passes, ctx.keys = passes, [key for key in tensors if key in passes.backward.keys]
        # In training, with the parameters: autograd then notices any that changes meanwhile.
        weights = (given[len(passes.inputs) + index] for index in passes.trained)
        ctx.save_for_backward(*(tensors[key] for key in ctx.keys), *weights)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("a fused network")
        passes, images, kept = ctx.passes, ctx.images, ctx.saved_tensors
        tensors = dict(zip(ctx.keys, kept, strict=False))
        tensors |= passes.dense("output gradient", passes.outputs, grads, images)
        count, results = len(passes.inputs), {}
        if any(ctx.needs_input_grad[1 : 1 + count]):
            results = passes.fresh("input gradient", passes.inputs, images)
        for index, weight in zip(passes.trained, kept[len(ctx.keys) :], strict=True):
            results["parameter gradient", index] = torch.empty_strided(
                weight.shape, weight.stride(), dtype=weight.dtype, device=weight.device
            )
        passes.backward.run(tensors | results, images, passes.arena)
        return (
            None,
            *(results.get(("input gradient", index)) for index in range(count)),
            *(results.get(("parameter gradient", i)) for i in range(len(passes.plan.parameters))),
        )


class Region:
    """`steps` in C++. Frozen regions share their weights through `packed`."""

    def __init__(
        self,
        steps: Sequence[Step],
        inputs: Ports,
        outputs: Ports,
        dtype: torch.dtype,
        packed: dict[Hashable, Any],
        arena: Arena,
        training: bool,
    ) -> None:
        self.steps, self.inputs, self.outputs = steps, inputs, outputs
        self.dtype, self.arena = dtype, arena
        self.layers = len(steps) - len(inputs)
        self._packed, self._training = packed, training
        self._lock = threading.Lock()
        self._plans: dict[Hashable, _Passes | None] = {}

    def patch(self, x: Step) -> int:
        users = [step for step in self.steps if x in step.reads]
        layer = users[0].layer if len(users) == 1 and users[0].add is not x else None
        return layer.patch() if isinstance(layer, Convolution) else 1

    def _passes(self, inputs: Sequence[Tensor]) -> _Passes | None:
        wanted = backward = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
        mixes = wanted and not self._training and mixing.active.get() is not None
        key: Hashable = wanted, mixes
        batch_size = 1
        if self._training:
            backward = torch.is_grad_enabled()
            batch_size = len(inputs[0]) // self.inputs[0][1].shape[0]
            state = tuple(step.layer.state() for step in self.steps if step.layer)
            key = wanted, backward, batch_size, state
        with self._lock:
            if key not in self._plans:
                if len(self._plans) == _PLANS:
                    del self._plans[next(iter(self._plans))]
                plan = Plan(
                    self.dtype,
                    self._packed,
                    backward=backward,
                    training=self._training,
                    batch_size=batch_size,
                    mixing=mixes,
                )
                try:
                    with torch.inference_mode(False), torch.no_grad():
                        self._plans[key] = _Passes(self, plan, wanted)
                except Unsupported:
                    self._plans[key] = None
                plan.close()
            return self._plans[key]

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...] | None:
        """None if torch must do it."""
        if (mixer := mixing.active.get()) and any(map(mixer.tokens_first, inputs)):
            return None  # each token would pass for an image
        if not inputs or (passes := self._passes(inputs)) is None:
            return None
        given = [*inputs, *passes.plan.parameters]
        outputs = _Function.apply(passes, *given) if passes.plan.backward else passes.run(given)[0]
        for counter in passes.plan.counters:
            counter.add_(1)
        return outputs
