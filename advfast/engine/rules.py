"""The steps that each of torch's ops comes to. A rule takes the op's own arguments."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advfast.engine import layers, views
from advfast.engine.attention import Scores, attend, scores
from advfast.engine.builder import Builder
from advfast.engine.convolution import Convolution, Window
from advfast.engine.layers import Affine, pair
from advfast.engine.plan import Activation, require
from advfast.engine.views import Outside, Repeated, View

RULES: dict[str, Callable[..., Any]] = {}  # by the name of a function or a method
LAYER_RULES: dict[type, Callable[..., Any]] = {}  # they take the layer after the builder


def _rule(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(rule: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _layer(kind: type, rule: Callable[..., Any], names: str = "") -> None:
    """A layer that calls `rule`'s function with these attributes."""
    LAYER_RULES[kind] = lambda b, layer, x: rule(b, x, *(getattr(layer, n) for n in names.split()))


def _weights(b: Builder, *tensors: Any) -> None:
    kinds = (torch.float32, b.dtype)
    require(
        all(x is None or (isinstance(x, Tensor) and x.is_cpu and x.dtype in kinds) for x in tensors)
    )


def _precise(b: Builder, x: View, dtype: torch.dtype) -> View:
    """With torch's type. Autocast keeps sums with an fp32 image in fp32, and so must we."""
    require(dtype is b.dtype or x.step.channels >= 16)
    return replace(x, dtype=dtype)


def _on_image(b: Builder, x: Any, layer: layers.Pool | layers.Reflect) -> View:
    x = b.image(x)
    step = b.add(layer, [x.step], layer.size(x.step.size), x.step.channels)
    return _precise(b, b.as_image(x, step), x.dtype)


def _convolve(b: Builder, x: Any, layer: Convolution) -> View:
    x, (outputs, inputs) = b.image(x), layer.channels
    require(layer.weight.dim() == 4 and x.step.channels == inputs)
    require(layer.groups == 1 or not b.training)
    step = b.add(layer, [x.step], layer.size(x.step.size), outputs)
    return replace(b.as_image(x, step), dtype=b.dtype)


@_rule("conv2d")
def _conv2d(
    b: Builder, input: Any, weight: Tensor, bias: Tensor | None = None, stride: Any = 1,
    padding: Any = 0, dilation: Any = 1, groups: int = 1, mode: str = "zeros",
) -> View:  # fmt: skip
    _weights(b, weight, bias)
    if padding == "same":
        reach = [
            gap * (side - 1) for gap, side in zip(pair(dilation), weight.shape[2:], strict=True)
        ]
        require(pair(stride) == (1, 1) and not any(x % 2 for x in reach))
        padding = [x // 2 for x in reach]
    require(mode == "zeros")
    window = Window(pair(stride), pair(0 if padding == "valid" else padding), pair(dilation))
    return _convolve(b, input, Convolution(weight, bias, window, groups))


def _conv_transpose2d(b: Builder, layer: nn.ConvTranspose2d, x: Any) -> View:
    _weights(b, layer.weight, layer.bias)
    window, extra = (
        Window(*map(pair, (layer.stride, layer.padding, layer.dilation))),
        pair(layer.output_padding),
    )
    return _convolve(b, x, Convolution(layer.weight, layer.bias, window, layer.groups, extra))


@_rule("linear")
def _linear(b: Builder, input: Any, weight: Tensor, bias: Tensor | None = None) -> View:
    _weights(b, weight, bias)
    require(not b.training and weight.dim() == 2 and input.shape[-1] == weight.shape[1])
    layer = Convolution(weight, bias)
    return replace(b.on_rows(b.rows(input, -1), -1, layer, len(weight)), dtype=b.dtype)


@_rule("batch_norm")
def _batch_norm(
    b: Builder, input: Any, running_mean: Tensor, running_var: Tensor, weight: Tensor | None = None,
    bias: Tensor | None = None, training: bool = False, momentum: Any = 0.1, eps: float = 1e-5,
) -> View:  # fmt: skip
    _weights(b, running_mean, running_var, weight, bias)
    require(not (training or b.training) and running_mean is not None)
    require(running_mean.shape == (input.shape[1],))
    scale = (running_var + eps).rsqrt() * (1 if weight is None else weight)
    layer = Affine(scale, (0 if bias is None else bias) - running_mean * scale)
    return _precise(b, b.pointwise(b.rows(input, 1), layer), input.dtype)


def _batch_norm2d(b: Builder, norm: nn.BatchNorm2d, x: Any) -> View:
    require(len(x.shape) == 4 and x.shape[1] == norm.num_features)
    if not b.training:
        given = norm.running_mean, norm.running_var, norm.weight, norm.bias, norm.training
        return _batch_norm(b, x, *given, eps=norm.eps)
    require(norm.training and norm.affine and norm.track_running_stats)
    return _precise(b, b.pointwise(b.image(x), layers.BatchNorm(norm)), x.dtype)


@_rule("layer_norm")
def _layer_norm(
    b: Builder, input: Any, normalized_shape: Sequence[int], weight: Tensor | None = None,
    bias: Tensor | None = None, eps: float = 1e-5,
) -> View:  # fmt: skip
    _weights(b, weight, bias)
    require(not b.training and tuple(normalized_shape) == (input.shape[-1],))
    require(all(x is None or x.shape == tuple(normalized_shape) for x in (weight, bias)))
    weight = torch.ones(input.shape[-1], device="cpu") if weight is None else weight
    x = b.pointwise(b.rows(input, -1), layers.LayerNorm(weight, bias, eps))
    return _precise(b, x, input.dtype)


def _activate(name: str, b: Builder, input: Any, inplace: bool = False, leak: float = 0) -> View:
    x = b.pointwise(b.complete(b.view(input)), Affine(), activation=Activation(name, leak))
    return _precise(b, x, x.dtype)


for _kind in (nn.ReLU, nn.ReLU6, nn.Hardsigmoid, nn.Hardswish, nn.Sigmoid, nn.SiLU):
    _name = _kind.__name__.lower()
    _layer(_kind, _rule(_name, f"{_name}_")(partial(_activate, _name)))


@_rule("leaky_relu", "leaky_relu_")
def _leaky_relu(
    b: Builder, input: Any, negative_slope: float = 0.01, inplace: bool = False
) -> View:
    return _activate("leaky_relu", b, input, leak=float(negative_slope))


@_rule("gelu")
def _gelu(b: Builder, input: Any, approximate: str = "none") -> View:
    return _activate({"none": "gelu", "tanh": "gelu_tanh"}[approximate], b, input)


def _with_constant(b: Builder, x: View, constant: Any, product: bool) -> View:
    x, dtype = b.complete(x), x.dtype
    if isinstance(constant, Tensor):
        _weights(b, constant)
        dtype = torch.promote_types(dtype, constant.dtype) if constant.dim() else dtype
    else:
        require(type(constant) in (int, float))
    values = torch.as_tensor(constant, dtype=torch.float32, device="cpu")
    values = values.reshape(*[1] * (x.offsets.dim() - values.dim()), *values.shape)
    require(values.expand(x.offsets.shape).shape and values.shape[x.axis] == 1)
    channels, dim = x.step.channels, b.channel_dim(x)
    by_channel = values.numel() == values.shape[dim] == channels and x.starts(dim) is not None
    if by_channel or values.numel() == 1:
        terms = values.flatten().expand(channels).clone()
        result = b.pointwise(x, Affine(terms) if product else Affine(shift=terms))
    elif product:
        result = b.pointwise(x, layers.Product(), b.constant(x, values))
    else:
        result = b.pointwise(x, Affine(), add=b.constant(x, values))
    return _precise(b, result, dtype)


def _combine(b: Builder, x: Any, y: Any, product: bool) -> View | Scores:
    """A sum or a product, of which at least one side is ours."""
    x, y = (x, y) if isinstance(x, View | Scores) else (y, x)
    if isinstance(x, Scores):
        return x.times(y) if product else x.plus(y)
    require(isinstance(x, View))
    if product and type(y) in (int, float) and not x.complete:  # such as attention's queries
        return replace(x, factor=x.factor * y)
    if not isinstance(y, View | Outside):
        return _with_constant(b, b.view(x), y, product)
    require(len(x.shape) == len(y.shape))
    x, y = b.view(x), b.view(y, b.channel_dim(x))
    dtype = torch.promote_types(x.dtype, y.dtype)
    x, y = (x, y) if x.offsets.numel() >= y.offsets.numel() else (y, x)
    require(x.axis == y.axis and x.shape[x.axis] == y.shape[y.axis])
    if x.shape == y.shape:
        x, y = (y, x) if y.complete and not x.complete else (b.complete(x), y)
        other = b.aligned(y, x)
    else:  # a gate on each channel
        dim = max(range(len(y.shape)), key=lambda dim: y.offsets.shape[dim])
        require(product and y.offsets.numel() == y.offsets.shape[dim] == x.offsets.shape[dim])
        require(x.offsets.shape[x.axis] == 1)
        x, other = b.rows(x, dim), b.rows(y, dim).step
    if product:
        return _precise(b, b.pointwise(x, layers.Product(), other), dtype)
    return _precise(b, b.pointwise(x, Affine(), add=other), dtype)


@_rule("add", "add_", "iadd")
def _add(b: Builder, input: Any, other: Any) -> View | Scores:
    return _combine(b, input, other, product=False)


@_rule("mul", "mul_", "imul")
def _mul(b: Builder, input: Any, other: Any) -> View | Scores:
    return _combine(b, input, other, product=True)


@_rule("sub", "sub_", "isub")
def _sub(b: Builder, input: Any, other: Any) -> View | Scores:
    if isinstance(other, Outside):
        other = b.view(other, b.channel_dim(input))
    return _add(b, input, _mul(b, other, -1) if isinstance(other, View) else -other)


@_rule("truediv", "div", "div_", "itruediv")
def _divide(b: Builder, input: Any, other: Any) -> View | Scores:
    return _mul(b, input, 1 / other)


@_rule("cat", "concat", "concatenate")
def _cat(b: Builder, tensors: Sequence[Any], dim: int = 0) -> View:
    ours = [x for x in tensors if isinstance(x, View)]
    require(ours)
    first, dim = ours[0], ours[0].inner(dim)
    channel_dim, parts = b.channel_dim(first), []
    for x in tensors:
        if isinstance(x, Repeated):
            require(first.axis == 0 and x.count == first.shape[0] and len(first.offsets) == 1)
            _weights(b, x.tensor)
            like = b.blank(first, x.tensor.shape, channel_dim)
            x = replace(like, step=b.constant(like, x.tensor), dtype=x.tensor.dtype)
        parts.append(b.view(x, channel_dim))
    require(len({(x.axis, x.shape[:dim], x.shape[dim + 1 :]) for x in parts}) == 1)
    shape = list(first.offsets.shape)
    shape[dim] = sum(x.offsets.shape[dim] for x in parts)
    whole = b.blank(first, shape, channel_dim)
    extent = whole.step.size, whole.step.channels
    if dim == channel_dim and all(x.offsets.shape[dim] % 16 == 0 for x in parts):
        step = b.add(layers.Concatenation(), [b.gathered(x, dim).step for x in parts], *extent)
    else:  # the sum of the parts, each among zeros
        steps, before = [], 0
        for x in parts:
            after = shape[dim] - before - x.offsets.shape[dim]
            pad = [0, 0] * (len(shape) - 1 - dim) + [before, after]
            steps.append(b.aligned(x.moved(F.pad(x.offsets, pad, value=-1)), whole))
            before += x.offsets.shape[dim]
        step = reduce(
            lambda total, x: b.add(Affine(), [x], *extent, total),
            steps[1:],
            b.add(Affine(), steps[:1], *extent),
        )
    dtype = reduce(torch.promote_types, (x.dtype for x in parts))
    return _precise(b, replace(whole, step=step), dtype)


@_rule("mean")
def _mean(b: Builder, input: Any, dim: Any, keepdim: bool = False) -> View:
    x = b.view(input)
    dims = {x.inner(item) for item in views.flat([dim])}
    (kept,) = set(range(x.offsets.dim())) - dims - {x.axis}
    require(x.offsets.shape[x.axis] == 1)
    x = b.rows(x, kept)
    shape = [x.step.channels if at == kept else 1 for at in range(x.offsets.dim())]
    x = replace(b.blank(x, shape, kept), step=b.add(layers.Mean(), [x.step], (1, 1), shape[kept]))
    for at in [] if keepdim else sorted(dims, reverse=True):
        x = views.MOVES["squeeze"](x, at)
    return _precise(b, x, x.dtype)


@_rule("adaptive_avg_pool2d")
def _adaptive_avg_pool2d(b: Builder, input: Any, output_size: Any) -> View:
    require(isinstance(input, View) and len(input.shape) == 4)
    if pair(output_size) == (1, 1):
        return _mean(b, input, (2, 3), True)
    (rows, low), (columns, right) = map(divmod, input.shape[2:], pair(output_size))
    require(low == right == 0)
    return _on_image(b, input, layers.Pool(True, (rows, columns), (rows, columns)))


@_rule("max_pool2d")
def _max_pool2d(
    b: Builder, input: Any, kernel_size: Any, stride: Any = None, padding: Any = 0,
    dilation: Any = 1, ceil_mode: bool = False, return_indices: bool = False,
) -> View:  # fmt: skip
    require(isinstance(input, View) and pair(dilation) == (1, 1) and not return_indices)
    window = pair(kernel_size), pair(stride or kernel_size), pair(padding)
    return _on_image(b, input, layers.Pool(False, *window, ceil_mode))


@_rule("avg_pool2d")
def _avg_pool2d(
    b: Builder, input: Any, kernel_size: Any, stride: Any = None, padding: Any = 0,
    ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: Any = None,
) -> View:  # fmt: skip
    window = pair(kernel_size), pair(stride or kernel_size), pair(padding)
    require(isinstance(input, View) and not divisor_override)
    layer, size = layers.Pool(True, *window, ceil_mode), pair(input.shape[2:])
    pooled = _on_image(b, input, layer)
    # The layer divides by the whole kernel. Pooling ones shows where torch divides by less.
    ones = torch.ones(1, *size, device="cpu")
    wanted = F.avg_pool2d(ones, *window, ceil_mode, count_include_pad)
    ratio = wanted / F.avg_pool2d(ones, *window, ceil_mode, divisor_override=math.prod(window[0]))
    if (ratio == 1).all():
        return pooled
    return replace(_with_constant(b, pooled, ratio, product=True), dtype=pooled.dtype)


def _reflection_pad2d(b: Builder, x: Any, padding: Sequence[int]) -> View:
    left, right, top, bottom = padding
    require(left == right and top == bottom)
    x = b.image(x)
    return _on_image(b, replace(x, dtype=b.dtype), layers.Reflect((top, left)))


@_rule("matmul", "bmm")
def _matmul(b: Builder, input: Any, other: Any) -> View | Scores:
    if isinstance(input, Scores):
        return attend(b, input, other)
    return scores(b, input, other, transposed=True)


@_rule("softmax")
def _softmax(b: Builder, input: Any, dim: int, *, dtype: Any = None) -> Scores:
    require(isinstance(input, Scores) and not input.softmax and dim in (-1, len(input.shape) - 1))
    require(dtype in (None, torch.float32))
    return replace(input, softmax=True, dtype=dtype or input.dtype)


@_rule("scaled_dot_product_attention")
def _attention(
    b: Builder, query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: float = 0,
    is_causal: bool = False, scale: float | None = None, enable_gqa: bool = False,
) -> View:  # fmt: skip
    require(dropout_p == 0 and not (is_causal and attn_mask is not None))
    weights = scores(b, query, key, transposed=False)
    weights = weights.times(query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        attn_mask = torch.ones(weights.shape[-2:], dtype=torch.bool, device="cpu").tril()
    if attn_mask is not None:
        flags = attn_mask.dtype is torch.bool
        weights = weights.plus(torch.where(attn_mask, 0.0, -math.inf) if flags else attn_mask)
    return attend(b, replace(weights, softmax=True), value)


def _multihead_attention(
    b: Builder, layer: nn.MultiheadAttention, query: Any, key: Any, value: Any,
    key_padding_mask: None = None, need_weights: bool = True, attn_mask: None = None,
) -> tuple[View, None]:  # fmt: skip
    """Self-attention without a mask."""
    require(query is key is value and len(query.shape) == 3 and not layer.training)
    require(key_padding_mask is None and attn_mask is None and not need_weights)
    require(layer.bias_k is None and not layer.add_zero_attn)
    require(layer.batch_first or isinstance(query, View))
    x = _linear(b, query, layer.in_proj_weight, layer.in_proj_bias)
    x = x if layer.batch_first else views.transpose(x, 0, 1)
    heads = views.transpose(views.unflatten(x, 2, (3 * layer.num_heads, -1)), 1, 2)
    x = views.flatten(views.transpose(_attention(b, *views.chunk(heads, 3, 1)), 1, 2), 2)
    x = _linear(b, x, layer.out_proj.weight, layer.out_proj.bias)
    return x if layer.batch_first else views.transpose(x, 0, 1), None


_POOL = "kernel_size stride padding"
_layer(nn.Conv2d, _conv2d, "weight bias stride padding dilation groups padding_mode")
_layer(nn.Linear, _linear, "weight bias")
_layer(nn.LayerNorm, _layer_norm, "normalized_shape weight bias eps")
_layer(nn.LeakyReLU, _leaky_relu, "negative_slope")
_layer(nn.GELU, _gelu, "approximate")
_layer(nn.Softmax, _softmax, "dim")
_layer(nn.AdaptiveAvgPool2d, _adaptive_avg_pool2d, "output_size")
_layer(nn.MaxPool2d, _max_pool2d, f"{_POOL} dilation ceil_mode return_indices")
_layer(nn.AvgPool2d, _avg_pool2d, f"{_POOL} ceil_mode count_include_pad divisor_override")
_layer(nn.ReflectionPad2d, _reflection_pad2d, "padding")
_layer(nn.BatchNorm1d, _batch_norm, "running_mean running_var weight bias training momentum eps")
LAYER_RULES[nn.ConvTranspose2d] = _conv_transpose2d
LAYER_RULES[nn.MultiheadAttention] = _multihead_attention
LAYER_RULES[nn.BatchNorm2d] = _batch_norm2d
