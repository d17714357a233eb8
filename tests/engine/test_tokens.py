"""Views, attention and the layers on tokens, against torch in float64."""

import copy
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from advfast import freeze
from advfast.engine import lowered
from tests.engine.exactness import assert_as_exact, results, under


class Chain(nn.Module):
    """Each op gets the module and the values so far."""

    def __init__(self):
        super().__init__()
        self.layers, self.ops, self.kept = nn.ModuleList(), [], [-1]

    def forward(self, x):
        values = [x]
        for op in self.ops:
            values.append(op(self, values))
        return tuple(values[index] for index in self.kept)


def check(network, x, dtype, all_fused=True):
    network.eval().requires_grad_(False)
    frozen = freeze(network, dtype=dtype)
    actual = results(frozen, x)
    accelerated, detail = frozen.explain()[""]
    assert accelerated, detail
    assert detail.endswith("in torch: nothing") or not all_fused, detail
    plain = results(under(dtype, network), x)
    assert_as_exact(actual, plain, results(copy.deepcopy(network).double(), x.double()), dtype)
    return frozen, actual, plain


def holder(*shape):
    return nn.ParameterList([torch.randn(shape)])


def random_op(draw, chain, values, hostile):
    """The hostile ones mix images, write in place or have no layer."""
    x, at = values[-1], len(chain.layers)
    dim, other = draw.randrange(1, x.dim()), draw.randrange(1, x.dim())
    size, shift = x.shape[dim], draw.randint(1, 3)
    alike = draw.choice([i for i, y in enumerate(values) if y.shape == x.shape and i])
    broadcast = [side if draw.random() < 0.5 else 1 for side in x.shape[1:]]
    factor = draw.choice([n for n in range(1, 17) if size % n == 0])
    layer = draw.choice(
        [nn.Linear(x.shape[-1], draw.choice([16, 24, 32])), nn.LayerNorm(x.shape[-1])]
    )
    nn.init.normal_(layer.bias)
    chain.layers.extend([layer, holder(*broadcast), holder(1, *x.shape[1:])])
    cut = (*[slice(None)] * dim, slice(draw.randrange(2), None, draw.randint(1, 2)))
    ops = [
        *[lambda m, v: m.layers[at](v[-1])] * 4,
        lambda m, v: v[-1] * m.layers[at + 1][0],
        lambda m, v: m.layers[at + 1][0].exp() - v[-1] / 2,
        lambda m, v: torch.cat(
            [m.layers[at + 2][0].expand(v[-1].size(0), *[-1] * (x_dims - 1)), v[-1]], dim
        ),
        lambda m, v: torch.cat([v[alike], v[-1]], dim),
        lambda m, v: v[-1] + v[alike],
        lambda m, v: v[-1] * F.silu(v[alike]),
        lambda m, v: F.gelu(v[-1]),
        lambda m, v: v[-1].transpose(dim, other),
        lambda m, v: v[-1].movedim(dim, 0).roll(shift, 0).movedim(0, other),
        lambda m, v: v[-1].unflatten(dim, (factor, -1)),
        lambda m, v: v[-1].flatten(min(dim, other), max(dim, other)),
        lambda m, v: v[-1].reshape(-1, size).roll(shift, 1).reshape(v[-1].shape),
        lambda m, v: v[-1][cut] * 0.5,
        lambda m, v: v[-1].chunk(2, dim)[-1],
        lambda m, v: F.pad(v[-1], (0, 0, shift, 1)),
        lambda m, v: v[-1].flatten(1, -2).mean(1, keepdim=True),
    ]
    x_dims = x.dim()
    if hostile and draw.random() < 0.4:
        ops = [
            lambda m, v: v[-1].roll(1, 0),
            lambda m, v: v[-1].flip(0),
            lambda m, v: v[-1][:1].expand_as(v[-1]) + v[-1],
            lambda m, v: v[-1].transpose(0, dim).reshape(v[-1].shape),
            lambda m, v: v[-1] - v[-1].mean(0),
            lambda m, v: torch.cat([v[-1], -v[-1]]),
            lambda m, v: v[-1] / v[-1].size(0),
            lambda m, v: v[-1].tanh(),
            lambda m, v: v[-1].softmax(dim),
            lambda m, v: add_through_an_alias(v[-1] + 1, dim),
            lambda m, v: (v[-1] + 1).mul_(2),
        ]
    return draw.choice(ops)


def add_through_an_alias(x, dim):
    x.transpose(1, dim).add_(1)
    return x


def random_chain(seed, hostile):
    draw, chain = random.Random(seed), Chain()
    x = torch.randn(3, *draw.choice([(6, 16), (4, 6, 32), (5, 24)]))
    chain.layers.append(nn.Linear(x.shape[-1], 32))
    chain.ops.append(lambda m, v: m.layers[0](v[0]))
    values = [x, chain.layers[0](x)]
    while len(values) < 14:
        op = random_op(draw, chain, values, hostile)
        y = op(chain, values)
        if 3 <= y.dim() <= 5 and 16 < y[0].numel() < 4000 and y.shape[-1] > 3:
            chain.ops.append(op)
            values.append(y)
    chain.kept += draw.sample(range(1, 13), 2)
    return chain, x


@pytest.mark.parametrize("seed", range(30))
def test_random_views(seed, dtype):
    chain, x = random_chain(seed, hostile=seed % 2)
    frozen, actual, plain = check(chain, x, dtype, dtype is torch.float32 and not seed % 2)
    assert [y.dtype for y in actual] == [y.dtype for y in plain]
    if dtype is torch.float32:
        for batch in (1, 4):
            x = torch.randn(batch, *x.shape[1:])
            exact = results(copy.deepcopy(chain).double(), x.double())
            assert_as_exact(results(frozen, x), results(chain, x), exact, dtype)


class Attention(nn.Module):
    def __init__(self, form, tokens, heads, depth):
        super().__init__()
        self.form, self.heads, self.depth = form, heads, depth
        self.qkv, self.out = nn.Linear(16, 3 * heads * depth), nn.Linear(heads * depth, 16)
        self.qkv.weight.data *= 3
        self.bias = nn.Parameter(torch.randn(heads, tokens, tokens))
        self.register_buffer("mask", (torch.rand(tokens, tokens) < 0.5) | torch.eye(tokens).bool())

    def forward(self, x):
        batch, tokens, _ = x.shape
        qkv = self.qkv(x).reshape(batch, tokens, 3, self.heads, -1)
        if self.form == "scattered":
            qkv = qkv.reshape(batch, tokens, 3, -1, self.heads).mT
        q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind()
        if self.form in ("written out", "weights read"):
            weights = ((q * 0.5) @ k.mT / math.sqrt(self.depth) + self.bias).softmax(-1)
            y = weights @ v
        elif self.form == "fewer queries":
            y = F.scaled_dot_product_attention(q[:, :, :1], k, v)
        elif self.form == "from torch":
            y = F.scaled_dot_product_attention(q.tanh(), k.tanh(), v)
        elif self.form == "shared":
            y = F.scaled_dot_product_attention(q, q, q, scale=0.1)
        else:
            mask = self.mask if self.form == "masked" else None
            y = F.scaled_dot_product_attention(q, k, v, mask, is_causal=self.form == "causal")
        y = self.out(y.transpose(1, 2).flatten(2))
        return (y, weights) if self.form == "weights read" else (y,)


FORMS = [
    "plain", "written out", "masked", "causal", "fewer queries", "shared", "scattered",
    "from torch", "weights read",
]  # fmt: skip


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("sizes", [(1, 1, 16), (49, 3, 7), (101, 2, 80)])
def test_attention(form, sizes, dtype, threads):
    threads(1 + len(form) % 3)
    check(Attention(form, *sizes), torch.randn(3, sizes[0], 16), dtype, form not in FORMS[-2:])


def test_a_query_that_sees_no_key_is_left_to_torch(dtype):
    network = Attention("masked", 5, 2, 16)
    network.mask[2] = False
    check(network, torch.randn(2, 5, 16), dtype, all_fused=False)


def test_a_nan_in_one_image_reaches_no_other(dtype):
    x = torch.randn(3, 49, 16)
    x[1, 5, 3] = torch.nan
    for y in results(freeze(Attention("plain", 49, 3, 7), dtype=dtype), x):
        assert y.isnan().flatten(1).any(1).tolist() == [False, True, False]


@pytest.mark.parametrize(
    "layer",
    [
        nn.ReLU6(), nn.LeakyReLU(0.2), nn.Hardsigmoid(), nn.Hardswish(), nn.Sigmoid(), nn.SiLU(),
        nn.GELU(), nn.GELU("tanh"),
    ],
)  # fmt: skip
def test_an_activation_over_its_whole_range(layer, dtype):
    network = nn.Sequential(nn.Linear(16, 16, bias=False), layer)
    nn.init.eye_(network[0].weight)
    x = torch.cat(
        [torch.linspace(-9, 9, 992), *(sign * torch.logspace(1, 9, 16) for sign in (1, -1))]
    )
    x, found = x.to(dtype).float().view(-1, 16), []
    for function, given in ((freeze(network, dtype=dtype), x), (layer, x.double())):
        y = function(given.requires_grad_())
        found.append([y.double(), torch.autograd.grad(y.sum(), given)[0].double()])
    rtol, atol = (1e-6, 1e-6) if dtype is torch.float32 else (5e-3, 5e-4)
    torch.testing.assert_close(*found, rtol=rtol, atol=atol)


def test_an_image_in_fp32_is_not_rounded(dtype):
    class Residual(nn.Conv2d):
        def forward(self, x):
            return x + 0 * super().forward(x)

    x = torch.rand(2, 3, 5, 5)
    assert torch.equal(freeze(Residual(3, 3, 1), dtype=dtype)(x), x)


def test_a_new_batch_size_is_not_lowered_again(dtype, monkeypatch):
    network = Attention("from torch", 5, 2, 16)
    frozen = freeze(network, dtype=dtype)
    frozen(torch.rand(1, 5, 16))
    monkeypatch.delattr(lowered, "Lowering")
    for batch in range(2, 20):
        x = torch.rand(batch, 5, 16)
        torch.testing.assert_close(frozen(x)[0].float(), network(x)[0], atol=0.03, rtol=0)
    assert frozen.explain()[""].accelerated


def test_new_weights_are_not_traced_again_and_spare_a_live_graph(dtype, monkeypatch):
    old, new = (Attention("written out", 5, 2, 16) for _ in range(2))
    x = torch.randn(2, 5, 16, requires_grad=True)
    frozen, fresh = freeze(old, dtype=dtype), results(freeze(new, dtype=dtype), x.detach())
    (y,) = frozen(x)
    before = torch.autograd.grad(y.sum(), x, retain_graph=True)
    monkeypatch.delattr("advfast.engine.compiled.trace")
    frozen.load_state_dict(new.state_dict())
    assert all(map(torch.equal, results(frozen, x.detach()), fresh))
    assert torch.equal(*before, *torch.autograd.grad(y.sum(), x))
