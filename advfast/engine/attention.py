"""Attention as one layer, whether it is one call or is written out as products and a softmax."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from advfast.engine.builder import Builder
from advfast.engine.layers import Affine, Emitted, Layer, Pair, places
from advfast.engine.plan import Plan, require
from advfast.engine.program import Map, Operand
from advfast.engine.views import Count, Outside, Sizes, View, batch_reshape, transpose


@dataclass(eq=False)
class Attention(Layer):
    """On the maps of the queries, keys and values, which may be one and the same."""

    settings: dict[str, Any]
    table: Tensor
    bias: Tensor
    size: Pair
    channels: int
    covered: list[bool]  # whether the tokens fill each of the three maps

    has_ending = False

    def emit(self, plan: Plan, *sources: Map) -> Emitted:
        given: dict[str, Operand] = {"table": self.table, "bias": self.bias}
        given |= zip(("source", "key", "value"), sources, strict=True)

        def new(size: Pair, channels: int, covered: bool) -> Map:
            out = plan.new(size, channels)
            if channels % 16 or not covered:
                plan.emit("scale", out=out)  # zeros
            return out

        def backward(grad: Map) -> None:
            distinct = dict(zip(sources, self.covered, strict=True))
            grads = {x: new(x.size, x.channels, covered) for x, covered in distinct.items()}
            query, key, value = (grads[x] for x in sources)
            outs: dict[str, Operand] = {"out": query, "key_grad": key, "value_grad": value}
            plan.emit("unattend", self.settings, other=grad, **given, **outs)
            for x, own in grads.items():
                plan.send(x, own)

        out = new(self.size, self.channels, True)
        return Emitted(out, [plan.emit("attend", self.settings, **given)], backward)


@dataclass(frozen=True, eq=False)
class Scores:
    """factor * query keyᵀ + bias, or its softmax. Nothing is computed until it meets the values."""

    query: View
    key: View
    bias: Tensor  # of the shape of one image's scores
    factor: float
    dtype: torch.dtype
    softmax: bool = False

    @property
    def shape(self) -> Sizes:
        return Sizes((Count(self.query.unit * len(self.bias)), *self.bias.shape[1:]))

    def reshaped(self, *sizes: Any) -> "Scores":
        bias = batch_reshape(self.bias, self.query.unit, sizes)
        require(bias.dim() > 2 and bias.shape[-2:] == self.bias.shape[-2:])
        return replace(self, bias=bias)

    def times(self, factor: float) -> "Scores":
        require(not self.softmax and type(factor) in (int, float))
        bias = self.bias * factor if self.bias.any() else self.bias
        return replace(self, factor=self.factor * factor, bias=bias)

    def plus(self, bias: Tensor) -> "Scores":
        require(not self.softmax and isinstance(bias, Tensor) and bias.dim() <= self.bias.dim())
        require(bias.dim() < self.bias.dim() or len(bias) == 1)
        total = (_unexpanded(self.bias) + bias.float()).expand(self.bias.shape)
        return replace(self, bias=total, dtype=torch.promote_types(self.dtype, bias.dtype))


def _unexpanded(x: Tensor) -> Tensor:
    return x[tuple(slice(None if stride else 1) for stride in x.stride())]


def _operand(builder: Builder, x: Any, dim: int) -> View:
    """Torch's own heads most often lie side by side."""
    if isinstance(x, Outside):
        x = builder.view(x, *((1, dim) if len(x.shape) == 4 else (dim,)))
    require(isinstance(x, View) and x.axis == 0 and x.offsets.dim() > 2)
    return x


def scores(builder: Builder, query: Any, key: Any, transposed: bool) -> Scores:
    query, key = _operand(builder, query, -1), _operand(builder, key, -2 if transposed else -1)
    key = transpose(key, -1, -2) if transposed else key
    *heads, queries, depth = query.offsets.shape
    require(key.offsets.shape == (*heads, key.offsets.shape[-2], depth))
    bias = torch.zeros((), device="cpu").expand(*heads, queries, key.offsets.shape[-2])
    return Scores(query, key, bias, query.factor * key.factor, builder.dtype)


def attend(builder: Builder, weights: Scores, value: Any) -> View:
    value = builder.view(_operand(builder, value, -1))
    *heads, queries, keys = weights.bias.shape
    require(weights.softmax and value.offsets.shape[:-1] == (*heads, keys))
    views, starts = _tokens(builder, [weights.query, weights.key, value])
    query, depth = views[0].step, value.offsets.shape[-1]

    # A result goes to its query's pixel where it can, which undoes any windows for free.
    columns, column = (starts[0] % query.channels).unique(return_inverse=True)
    if starts[0].numel() == math.prod(query.size) * len(columns):
        size, channels = query.size, len(columns) * depth
        results = starts[0] // query.channels * channels + column.int() * depth
    else:
        size, channels = (len(starts[0]), queries), depth
        results = builder.numbers(*size) * depth

    widths = [*(x.step.channels for x in views), channels]
    table = torch.cat([places(*x) for x in zip([*starts, results], widths, strict=True)], 1)
    bias = _bias(weights.bias)
    settings = {
        "heads": len(table),
        "queries": queries,
        "keys": keys,
        "inputs": views[0].offsets.shape[-1],
        "outputs": depth,
        "biases": len(bias) if bias.dim() == 3 else 0,
        "factor": weights.factor,
    }
    covered = [
        sum(y.offsets.numel() for y in views if y.step is x.step) == x.step.numel for x in views
    ]
    layer = Attention(settings, table, bias, size, channels, covered)
    step = builder.add(layer, [x.step for x in views], size, channels)
    offsets = results.view(*heads, queries, 1) + builder.numbers(depth)
    return View(step, offsets, builder.dtype, value.unit, strided=False)


def _tokens(builder: Builder, given: list[View]) -> tuple[list[View], list[Tensor]]:
    """Views whose tokens are runs of channels that do not overlap, and where each starts."""
    views: list[View] = []
    for x in given:
        overlaps = any(y.step is x.step and _overlap(x, y) for y in views)
        if overlaps or x.starts(-1) is None:
            x = builder.gathered(x, -1)
            x = builder.pointwise(x, Affine()) if any(y.step is x.step for y in views) else x
        views.append(x)
    return views, [x.offsets[..., 0].reshape(-1, x.offsets.shape[-2]) for x in views]


def _overlap(x: View, y: View) -> bool:
    taken = torch.zeros(x.step.numel, dtype=torch.bool, device="cpu")
    taken[y.offsets] = True
    return bool(taken[x.offsets].any())


def _bias(bias: Tensor) -> Tensor:
    """As few heads as repeat, or one row for all, padded with keys that get no weight."""
    while bias.dim() > 1 and (len(bias) == 1 or bias.stride(0) == 0):
        bias = bias[0]
    require(_unexpanded(bias).amax(-1).isfinite().all())  # torch has two answers for such a row
    bias = bias.reshape(-1, *bias.shape[-2:]) if bias.dim() > 1 else bias
    return F.pad(bias, (0, -bias.shape[-1] % 16), value=-math.inf).contiguous()
