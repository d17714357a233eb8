"""A run of layers as one differentiable call into C++."""

import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from advfast.engine.layers import Convolution, Crop, Layer
from advfast.engine.plan import Plan, Unsupported
from advfast.engine.program import SAVED, SCRATCH, Arena, Map, Program, buffers, empty, round_up
from advfast.native import extension
from advfast.ops.dispatch import backend_for, refuse_second_derivative, untraced

# A frozen region takes as many images at once as keep its largest map within this, per thread.
_PIECE_BYTES = 4 << 20
_PLANS = 64  # input sizes that a region remembers

Shape = tuple[int, ...]  # channels, height and width


def has_layers(dtype: torch.dtype) -> bool:
    """Whether the C++ layers compute in this type on this CPU."""
    return dtype in (torch.float32, torch.bfloat16) and extension.has_layers(
        dtype is torch.bfloat16
    )


@dataclass
class Step:
    """name = relu(layer(*sources) + add), or the sources concatenated if there is no layer."""

    name: Hashable
    layer: Layer | None
    sources: Sequence[Hashable]
    add: Hashable = None
    relu: bool = False


class _Passes:
    """The forward and backward programs of a region, for one size of input."""

    def __init__(self, region: "Region", plan: Plan, shapes: Sequence[Shape], wanted: bool) -> None:
        self.plan, self.arena, self.input_shapes = plan, region.arena, shapes
        self.dtype = torch.bfloat16 if plan.bits == 16 else torch.float32
        inputs = dict(zip(region.inputs, shapes, strict=True))
        sides = {name: 1 if plan.training else region.patch(name) for name in inputs}
        maps = {
            name: self._read(("input", index), shape, sides[name])
            for index, (name, shape) in enumerate(inputs.items())
        }
        if not wanted:
            plan.constant = {x.buffer for x in maps.values()}
        for step in region.steps:
            sources, layer = [maps[name] for name in step.sources], step.layer
            if layer is None:
                maps[step.name] = plan.concatenate(sources)
            elif isinstance(layer, Crop) and sources[0].size == sources[1].size:
                maps[step.name] = sources[0]
            else:
                if isinstance(layer, Convolution) and sides.get(step.sources[0], 1) > 1:
                    emitted = layer.on_patches(plan, sources[0], inputs[step.sources[0]][1:])
                else:
                    emitted = layer.emit(plan, *sources)
                maps[step.name] = plan.finish(*emitted, maps.get(step.add), step.relu)
        outputs = [maps[name] for name in region.outputs]
        self.output_shapes = [(x.channels, *x.size) for x in outputs]
        for index, x in enumerate(outputs):
            self._write(("output", index), self.output_shapes[index], x)

        forward, plan.calls = plan.calls, []
        if plan.backward:
            for index, x in enumerate(outputs):
                plan.send(x, self._read(("output gradient", index), self.output_shapes[index]))
            plan.go_back()
            for index, (name, shape) in enumerate(inputs.items() if wanted else ()):
                grad = plan.gradient(maps[name], own=True)
                self._write(("input gradient", index), shape, grad, sides[name])

        saved, self.saved_bytes, later = {}, 0, set(buffers(plan.calls))
        for buffer in buffers(forward):
            if buffer in later and not buffer.external:
                saved[buffer] = self.saved_bytes
                self.saved_bytes += round_up(buffer.nbytes, 64)
        self.largest = max(buffer.nbytes for buffer in buffers(forward))
        self.forward = Program(forward, saved, plan.bits == 16)
        self.backward = Program(plan.calls, saved, plan.bits == 16)
        indices = range(len(plan.parameters))
        self.trained = [i for i in indices if ("parameter gradient", i) in self.backward.keys]

    def _read(self, key: Hashable, shape: Shape, side: int = 1) -> Map:
        given = self.plan.external(key, shape[1:], shape[0])
        if side == 1 and shape[0] % 16 == 0:
            return given
        wide = self.plan.new([-(-length // side) for length in shape[1:]], shape[0] * side**2)
        self.plan.emit("widen", {"stride": (side, side)}, source=given, out=wide)
        return wide

    def _write(self, key: Hashable, shape: Shape, x: Map, side: int = 1) -> None:
        out = self.plan.external(key, shape[1:], shape[0])
        if side > 1 or shape[0] % 16:
            self.plan.emit("narrow", {"stride": (side, side)}, source=x, out=out)
        elif x.whole and not x.placed.buffer.external:
            x.placed.buffer.external = key
        else:
            self.plan.emit("scale", source=x, out=out)

    def piece(self, images: int) -> int:
        if self.plan.training:  # batch norm needs the whole batch
            return images
        most = max(_PIECE_BYTES * torch.get_num_threads() // self.largest, 1)
        return -(-images // -(-images // most))

    def dense(self, role: str, tensors: Sequence[Tensor]) -> dict[Any, Tensor]:
        layout = torch.channels_last
        return {
            (role, index): x.to(self.dtype, memory_format=layout).contiguous(memory_format=layout)
            for index, x in enumerate(tensors)
        }

    def fresh(self, role: str, images: int, shapes: Sequence[Shape]) -> dict[Any, Tensor]:
        return {
            (role, index): empty(
                images, *shape, dtype=self.dtype, memory_format=torch.channels_last
            )
            for index, shape in enumerate(shapes)
        }

    def run(self, program: Program, tensors: dict[Any, Tensor], images: int, piece: int) -> None:
        if program.scratch_bytes:
            tensors = tensors | {SCRATCH: self.arena.take(piece * program.scratch_bytes)}
        program.run(tensors, images, piece)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: _Passes, *given: Tensor) -> tuple[Tensor, ...]:
        count, images = len(passes.input_shapes), len(given[0])
        outputs = passes.fresh("output", images, passes.output_shapes)
        tensors = passes.dense("input", given[:count]) | outputs
        tensors |= {("parameter", index): x for index, x in enumerate(given[count:])}
        if passes.saved_bytes:
            tensors[SAVED] = passes.arena.take(images * passes.saved_bytes)
        ctx.passes, ctx.piece = passes, passes.piece(images)
        passes.run(passes.forward, tensors, images, ctx.piece)
        ctx.keys = [key for key in tensors if key in passes.backward.keys]
        # In training, with the parameters: autograd then notices any that changes meanwhile.
        weights = (given[count + index] for index in passes.trained)
        ctx.save_for_backward(*(tensors[key] for key in ctx.keys), *weights)
        return tuple(outputs.values())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("a fused network")
        passes, images, kept = ctx.passes, len(grads[0]), ctx.saved_tensors
        tensors = dict(zip(ctx.keys, kept, strict=False)) | passes.dense("output gradient", grads)
        count, results = len(passes.input_shapes), {}
        if any(ctx.needs_input_grad[1 : 1 + count]):
            results = passes.fresh("input gradient", images, passes.input_shapes)
        for index, weight in zip(passes.trained, kept[len(ctx.keys) :], strict=True):
            results["parameter gradient", index] = torch.empty_strided(
                weight.shape, weight.stride(), dtype=weight.dtype, device=weight.device
            )
        passes.run(passes.backward, tensors | results, images, ctx.piece)
        return (
            None,
            *(results.get(("input gradient", index)) for index in range(count)),
            *(results.get(("parameter gradient", i)) for i in range(len(passes.plan.parameters))),
        )


class Region:
    """`steps` in C++ where that applies, and else `reference`, which is the same in torch.

    It computes in autocast's type. Unless `training`, the weights must never change.
    """

    def __init__(
        self,
        steps: Sequence[Step],
        inputs: Sequence[Hashable],
        outputs: Sequence[Hashable],
        reference: Callable[..., tuple[Tensor, ...]],
        arena: Arena,
        training: bool = False,
    ) -> None:
        self.steps, self.inputs, self.outputs = steps, inputs, outputs
        self.reference, self.arena, self.training = reference, arena, training
        self.refused = False  # whether the last call went to `reference`
        self._packed: dict[Hashable, dict[Hashable, Tensor]] = {}
        self._lock = threading.Lock()
        self._plans: dict[Hashable, _Passes | None] = {}

    def patch(self, name: Hashable) -> int:
        users = [step for step in self.steps if name in step.sources or name == step.add]
        layer = users[0].layer
        alone = len(users) == 1 and users[0].add != name
        return layer.patch() if alone and isinstance(layer, Convolution) else 1

    def _passes(self, inputs: Sequence[Any]) -> _Passes | None:
        autocast = torch.is_autocast_enabled("cpu")
        dtype = torch.get_autocast_dtype("cpu") if autocast else torch.float32
        if not (
            untraced(inputs)
            and has_layers(dtype)
            and all(
                isinstance(x, Tensor)
                and x.dtype in (torch.float32, dtype)
                and backend_for(x) == "cpp"
                and x.dim() == 4
                and x.numel()
                and len(x) == len(inputs[0])
                for x in inputs
            )
        ):
            return None
        wanted = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
        backward = wanted or (self.training and torch.is_grad_enabled())
        shapes = tuple(tuple(x.shape[1:]) for x in inputs)
        batch_size = len(inputs[0]) if self.training else 1
        kind = (dtype, extension.level())
        state = tuple(step.layer.state() for step in self.steps if self.training and step.layer)
        key = (kind, shapes, batch_size, wanted, backward, state)
        with self._lock:
            if key not in self._plans:
                if len(self._plans) == _PLANS:
                    del self._plans[next(iter(self._plans))]
                packed = self._packed.setdefault(kind, {})
                plan = Plan(
                    dtype, packed, backward=backward, training=self.training, batch_size=batch_size
                )
                try:
                    self._plans[key] = _Passes(self, plan, shapes, wanted)
                except Unsupported:
                    self._plans[key] = None
                plan.close()
            return self._plans[key]

    def __call__(self, *inputs: Any) -> tuple[Tensor, ...]:
        passes = self._passes(inputs)
        self.refused = passes is None
        if passes is None:
            return self.reference(*inputs)
        parameters = [getattr(module, name) for module, name in passes.plan.parameters]
        outputs = _Function.apply(passes, *inputs, *parameters)
        for module, name in passes.plan.parameters:
            if name == "running_mean":
                module.get_buffer("num_batches_tracked").add_(1)
        return outputs
