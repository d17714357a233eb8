"""A model's frozen form, for inference and input gradients."""

import copy
from collections import Counter

import torch
from timm.layers import BatchNormAct2d
from torch import Tensor, fx, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from advfast.ops.precision import autocast


def frozen_copy(model: nn.Module) -> nn.Module:
    """An fp32 copy in evaluation mode, which leaves `model` as it was."""
    return copy.deepcopy(model).float().eval().requires_grad_(False)


def optimise(model: nn.Module, example: Tensor, dtype: torch.dtype) -> nn.Module:
    """Fold, lay out and cast a `frozen_copy`, using it up. Below fp32, call it under autocast."""
    model = _folded(model, example).requires_grad_(False)
    for module in model.modules():
        # Autocast would otherwise cast these weights again at every call.
        if type(module) is nn.Conv2d:
            module.to(dtype).to(memory_format=torch.channels_last)
        elif type(module) is nn.Linear:
            module.to(dtype)
    try:
        with torch.no_grad(), autocast(example.device, dtype):
            model(example.contiguous(memory_format=torch.channels_last))
    except RuntimeError:
        # Such as `x.view(n, -1)` on a feature map, which channels-last strides do not allow.
        return nn.Sequential(_Contiguous(), model.to(memory_format=torch.contiguous_format))
    return model


class _Contiguous(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.contiguous()


class _Tracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return type(module) is BatchNormAct2d or super().is_leaf_module(module, name)


def _folded(model: nn.Module, example: Tensor) -> nn.Module:
    """With each batch norm merged into the convolution before it, if the model can be traced."""
    if not any(isinstance(module, nn.BatchNorm2d) for module in model.modules()):
        return model
    try:
        traced = fx.GraphModule(model, _Tracer().trace(model))
        _fold(traced)
        # A trace can miss what a model does, such as a hook on its root.
        with torch.no_grad():
            expected = model(example)
            agrees = (traced(example) - expected).abs().max() <= 1e-2 * expected.abs().max()
    except Exception:  # tracing runs the model's own code, which may raise anything
        return model
    return traced if agrees else model


def _fold(traced: fx.GraphModule) -> None:
    calls = {
        node: traced.get_submodule(node.target)
        for node in traced.graph.nodes
        if node.op == "call_module"
    }
    uses = Counter(calls.values())
    for node, norm in calls.items():
        source = node.all_input_nodes[0] if node.all_input_nodes else node
        conv = calls.get(source)
        if (
            type(conv) is nn.Conv2d
            and type(norm) in (nn.BatchNorm2d, BatchNormAct2d)
            and isinstance(norm, nn.BatchNorm2d)
            and norm.running_mean is not None
            and len(source.users) == uses[conv] == uses[norm] == 1
            and not any(part._forward_hooks or part._forward_pre_hooks for part in (conv, norm))
        ):
            traced.add_submodule(source.target, fuse_conv_bn_eval(conv, norm))
            rest = norm.act if isinstance(norm, BatchNormAct2d) else nn.Identity()
            traced.add_submodule(node.target, rest)
