import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.utils._python_dispatch import TorchDispatchMode

from advfast import freeze
from advfast.engine.workarounds import avg_pool2d
from advfast.ops.precision import ieee_fp32
from tests.toys import with_statistics


def results(function, x):
    """The output, the input's gradient, and the bytes that were kept for it."""
    kept, x = [], x.detach().requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        y = function(x)
    maps = [t for t in kept if t.dim() == 4 and len(t) == len(x)]
    return y, *torch.autograd.grad(y, x, y.detach()), sum(t.nbytes for t in maps)


@pytest.mark.parametrize("shape", [(17, 20), (18, 19)])
def test_compiled_it_has_the_same_gradient_and_keeps_only_masks(use_simd, shape):
    use_simd("portable")  # torch's layers, as on a GPU
    model = nn.Sequential(
        nn.Conv2d(3, 8, (3, 5), (2, 3), (1, 2), bias=False), nn.BatchNorm2d(8), nn.ReLU(),
        nn.Conv2d(8, 4, 1, 2, groups=2), nn.ReLU(), nn.Conv2d(4, 4, 2),
    )  # fmt: skip
    model, x = with_statistics(model).eval(), torch.rand(5, 3, *shape)
    frozen = freeze(model)
    *_, eager_bytes = results(frozen, x)
    backend = "aot_eager_decomp_partition"
    *actual, kept = results(
        torch.compile(frozen, fullgraph=True, dynamic=False, backend=backend), x
    )
    torch.testing.assert_close(actual, list(results(model, x)[:2]))
    assert kept == model[:3](x).numel() + model[:5](x).numel() <= eager_bytes / 4


@pytest.mark.parametrize("seed", range(40))
def test_the_safe_average_pool_equals_torchs(seed, monkeypatch):
    draw = random.Random(seed)
    kernel = draw.randint(1, 4), draw.randint(2, 5)
    settings = (
        kernel, draw.choice([None, 1, 2, (3, 2)]), tuple(draw.randint(0, k // 2) for k in kernel),
        draw.random() < 0.5, draw.random() < 0.5, draw.choice([None, None, 3]),
    )  # fmt: skip
    x = torch.randn(2, 3, draw.randint(5, 9), draw.randint(5, 9))
    expected = results(lambda x: F.avg_pool2d(x, *settings), x)[:2]
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    with Pools() as pools:
        torch.testing.assert_close(results(lambda x: avg_pool2d(x, *settings), x)[:2], expected)
    assert pools.seen == {((0, 0), False)}


class Pools(TorchDispatchMode):
    """The padding and ceil_mode of the average pools that a gradient goes through."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.avg_pool2d_backward.default:
            self.seen.add(((args[4][0], args[4][-1]), args[5]))
        return op(*args, **(kwargs or {}))


class Pooling(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.pool = nn.Conv2d(3, 4, 1), nn.AvgPool2d(3, 2, ceil_mode=True)

    def forward(self, x):
        x = F.avg_pool2d(self.pool(self.conv(x)), 3, 1, padding=1, count_include_pad=False)
        return F.avg_pool1d(x.view(len(x), 4, -1), 3, 2, ceil_mode=True)


@pytest.mark.parametrize("called_before", [False, True])
def test_a_compiled_gradient_meets_no_padding_or_overhang(called_before):
    model, x, pools = Pooling(), torch.rand(2, 3, 8, 8), set()

    def note(graph, inputs):
        for node in graph.graph.find_nodes(op="call_function", target=backward):
            pools.add((any(node.args[4]), node.args[5]))
        return make_boxed_func(graph)

    backward, frozen = torch.ops.aten.avg_pool2d_backward.default, freeze(model)
    if called_before:
        frozen(x)
    compiled = torch.compile(frozen, fullgraph=True, backend=aot_autograd(fw_compiler=note))
    actual = results(compiled, x.contiguous(memory_format=torch.channels_last))
    torch.testing.assert_close(actual[:2], results(model, x)[:2])
    assert pools == {(False, False)}


def test_a_kernel_with_a_wrong_gradient_is_not_used(use_simd, monkeypatch):
    """As CUDA's padded average pool was, for channels-last inputs only."""
    use_simd("portable")

    def faulty(self, x):
        y = F.hardswish(x)
        if y.requires_grad and not x.is_contiguous():
            y.register_hook(lambda grad: grad.roll(1, 3))
        return y

    monkeypatch.setattr(nn.Hardswish, "forward", faulty)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Hardswish(), nn.Conv2d(8, 2, 1))
    x, frozen = torch.rand(2, 3, 9, 9), freeze(model)
    frozen(x)
    assert frozen.explain()[""].accelerated
    torch.testing.assert_close(results(frozen, x)[:2], results(model, x)[:2])
    assert frozen.explain()[""] == (False, "the tuned kernels gave another gradient")


def test_fp32_means_fp32_and_the_users_settings_return(request):
    conv, matmul = torch.backends.cudnn.conv, torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    before = conv.fp32_precision
    with ieee_fp32():
        with ieee_fp32():
            pass
        assert (conv.fp32_precision, matmul.fp32_precision) == ("ieee", "ieee")
    assert (conv.fp32_precision, matmul.fp32_precision) == (before, "tf32")
