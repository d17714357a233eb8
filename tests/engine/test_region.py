"""The C++ layers against torch in float64, on random graphs of every kind of layer."""

import copy
import random
from functools import partial

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import fx, nn

from advfast import freeze
from advfast.engine.fused import fused
from advfast.engine.layers import cropped
from advfast.engine.program import Arena
from tests.engine.exactness import assert_as_exact, results, under

ACTIVATIONS = [
    nn.ReLU6, nn.LeakyReLU, nn.Hardsigmoid, nn.Hardswish, nn.Sigmoid, nn.SiLU, nn.GELU,
    partial(nn.GELU, "tanh"),
]  # fmt: skip


def random_layer(draw, channels, training):
    outputs, kind = (
        draw.choice([3, 16, 16, 32, 40, 48, 80, 144]),
        draw.randrange(12 if training else 17),
    )
    kernel, stride = draw.choice([1, 2, 3, 5, (1, 3), (4, 1)]), draw.choice([1, 1, 2, 3, (1, 2)])
    if kind < 2:
        gap = draw.choice([1, 2]) if stride == 1 else 1
        return nn.Conv2d(channels, outputs, kernel, stride, draw.randrange(3), gap, bias=kind == 0)
    if kind < 4:
        return nn.Conv2d(channels, outputs, 3, padding=draw.choice([0, 1, 1, 2]), bias=kind == 2)
    if kind == 4:
        pads = draw.randrange(2), draw.randrange(2)
        return nn.ConvTranspose2d(channels, outputs, kernel, 2, *pads)
    if kind < 7:
        norm = nn.BatchNorm2d(channels)
        for tensor in (norm.weight, norm.running_var, norm.bias, norm.running_mean):
            tensor.data.uniform_(0.2, 1.5)
        return norm
    if kind == 7:
        return nn.MaxPool2d(draw.choice([2, 3]), stride, draw.randrange(2), 1, False, outputs < 32)
    if kind == 8:
        return nn.AvgPool2d(
            draw.choice([2, 3]), stride, draw.randrange(2), outputs < 32, outputs < 48
        )
    if kind in (12, 13):
        kernel, gap = draw.choice([kernel, 3, 5, 7]), draw.choice([1, 1, 2]) if stride == 1 else 1
        return nn.Conv2d(channels, channels, kernel, stride, draw.randrange(4), gap, channels)
    if kind == 14:
        groups = draw.choice([n for n in (2, 3, 4, 5, 6, 9, 1) if channels % n == 0])
        outputs = groups * draw.choice([4, 8, 16, 24])
        return nn.Conv2d(channels, outputs, draw.choice([3, kernel]), stride, 1, groups=groups)
    if kind > 10:
        return draw.choice(ACTIVATIONS)()
    return nn.ReflectionPad2d((1, 1, 2, 2)) if kind == 9 else nn.ReLU()


def excited(x):
    return x * x.mean((2, 3), keepdim=True).sigmoid()


def random_network(seed, training=False):
    """With an input for it. Values are reused, summed and concatenated at will."""
    draw, root, graph = random.Random(seed), nn.Module(), fx.Graph()
    shape = draw.choice([3, 6, 16, 32]), *draw.sample(range(*draw.choice([(7, 16), (17, 22)])), 2)
    x = torch.randn(draw.randint(2, 3), *shape, dtype=torch.float64)
    values = {graph.placeholder("x"): x}
    while len(values) < 14:
        node = draw.choice(list(values)[-3:])
        value, kind = values[node], draw.randrange(10) if len(values) > 1 else None
        alike = [n for n, v in values.items() if v.shape[2:] == value.shape[2:]]
        function, args = None, ()
        if len(values) > 1 and node.op == "placeholder":
            continue
        if kind in (0, 1):
            others = alike[1:] if value.shape[1] < 16 else alike  # autocast adds images in fp32
            other = draw.choice([n for n in others if values[n].shape == value.shape] or [node])
            function, args = (
                draw.choice(
                    [torch.add, torch.add, torch.add if other is node else torch.sub, torch.mul]
                ),
                (node, other),
            )
        elif kind in (2, 3) and value.shape[1] % 16 == 0:
            parts = [n for n in alike if values[n].shape[1] % 16 == 0 and n.target != torch.cat]
            function, args = torch.cat, ([*parts[: draw.randrange(4)], node], 1)
        elif kind == 4:
            function, args = draw.choice(
                [
                    (cropped, (node, draw.choice(list(values)))),
                    (F.relu, (node,)),
                    (excited, (node,)),
                ]
            )
        if function:
            values[graph.call_function(function, args)] = function(*fx.map_arg(args, values.get))
            continue
        layer = random_layer(draw, value.shape[1], training)
        if len(values) == 1 and not isinstance(layer, nn.Conv2d):
            continue
        try:
            result = copy.deepcopy(layer).double()(value)
        except RuntimeError:  # too small for the kernel
            continue
        if 5 <= min(result.shape[2:]) <= max(result.shape[2:]) < 24:
            root.add_module(f"layer{len(values)}", layer)
            values[graph.call_module(f"layer{len(values)}", (node,))] = result
    graph.output(tuple(n for n in list(values)[1:] if not n.users or draw.random() < 0.1))
    return fx.GraphModule(root, graph), x


@pytest.mark.parametrize("seed", range(20))
def test_frozen_graphs(seed, dtype, threads):
    threads(1 + seed % 3)
    network, x = random_network(seed)
    frozen = freeze(network.eval(), dtype=dtype)
    actual = results(frozen, x.float())
    assert frozen.explain()[""].detail.endswith("in torch: nothing")
    plain = results(under(dtype, network), x.float())
    assert_as_exact(actual, plain, results(network.double(), x), dtype)
    with torch.no_grad():
        assert all(map(torch.equal, frozen(x.float()), actual))


@pytest.mark.parametrize("seed", range(20, 40))
def test_graphs_in_training(seed, dtype, threads):
    threads(1 + seed % 3)
    network, x = random_network(seed, training=True)
    if seed % 2:
        network.to(memory_format=torch.channels_last)
    plain, exact = copy.deepcopy(network), copy.deepcopy(network).double()
    actual = results(under(dtype, lambda x: fused(network, x)), x.float(), [*network.parameters()])
    assert any("_Function" in y.grad_fn.name() for y in actual[:-2])
    assert_as_exact(
        [*actual, *network.buffers()],
        [*results(under(dtype, plain), x.float(), [*plain.parameters()]), *plain.buffers()],
        [*results(exact, x, [*exact.parameters()]), *(b.double() for b in exact.buffers())],
        dtype,
    )


@pytest.mark.parametrize(
    "layer",
    [
        partial(nn.Conv2d, 16, 32, 7),  # one window, as in a VGG's head
        partial(nn.Conv2d, 16, 32, 6, 4, 1),
        partial(nn.Conv2d, 3, 24, 4, 4),  # patches, as in a ViT
        partial(nn.Conv2d, 272, 144, 3, padding=1),  # more than one block of weights
    ],
)
@pytest.mark.parametrize("count", [1, 5])
def test_extreme_convolutions(layer, count, dtype, threads):
    threads(count)
    network = nn.Sequential(layer())
    x, exact = torch.randn(3, network[0].in_channels, 7, 7), copy.deepcopy(network).double()
    truth = results(exact, x.double(), [*exact.parameters()])
    weights = [*network.parameters()]
    plain = results(under(dtype, network), x, weights)
    assert_as_exact(results(under(dtype, partial(fused, network)), x, weights), plain, truth, dtype)
    assert_as_exact(results(freeze(network, dtype=dtype), x), plain[:-1], truth[:-1], dtype)


def test_an_image_gives_the_same_bits_in_any_batch_on_any_threads(dtype, threads, monkeypatch):
    monkeypatch.setattr("advfast.engine.program._MOST_BYTES", 60_000)  # uneven pieces
    layers = [nn.Conv2d(3, 32, 3, 2), nn.ReLU(), nn.Conv2d(32, 528, 3), nn.ReLU()]
    frozen = freeze(nn.Sequential(*layers, nn.Conv2d(528, 528, 1), nn.MaxPool2d(2)), dtype=dtype)
    x = torch.rand(11, 3, 13, 19, requires_grad=True)

    def both(rows):
        y = frozen(x[rows])
        return y, torch.autograd.grad(y, x, y)[0][rows]

    threads(1)
    alone = [torch.cat(parts) for parts in zip(*(both([row]) for row in range(11)), strict=True)]
    for count in (1, 2, 3):
        threads(count)
        assert all(map(torch.equal, both(slice(None)), alone))


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_vit"])
def test_a_classifier_in_training(name):
    network = timm.create_model(name, num_classes=5, **({"img_size": 48} if "vit" in name else {}))
    x, plain = torch.randn(4, 3, 48, 48), copy.deepcopy(network)
    exact = copy.deepcopy(network).double()
    assert_as_exact(
        [*results(partial(fused, network), x, [*network.parameters()]), *network.buffers()],
        [*results(plain, x, [*plain.parameters()]), *plain.buffers()],
        [
            *results(exact, x.double(), [*exact.parameters()]),
            *map(torch.Tensor.double, exact.buffers()),
        ],
        torch.float32,
    )


def test_a_network_in_training_may_branch_on_a_size():
    class Branching(nn.Conv2d):
        def forward(self, x):
            return super().forward(x if x.shape[2] > 4 else -x)

    network = Branching(3, 16, 1)
    for x in (torch.rand(2, 3, side, side) for side in (6, 3)):
        torch.testing.assert_close(fused(network, x), network(x))


def test_a_nan_reaches_only_its_own_image(dtype):
    layers = [nn.Conv2d(3, 16, 1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 16, 3)]
    x = torch.rand(3, 3, 12, 12)
    x[1, 0, 5, 5] = torch.nan
    found = freeze(nn.Sequential(*layers), dtype=dtype)(x).isnan()
    assert torch.equal(found, nn.Sequential(*layers)(x).isnan())


def test_a_weight_changed_before_the_backward_pass_raises(dtype):
    network = nn.Sequential(nn.Conv2d(3, 16, 3), nn.Conv2d(16, 16, 3))
    y = under(dtype, lambda x: fused(network, x))(torch.rand(1, 3, 8, 8))
    with torch.no_grad():
        network[1].weight.add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


def test_the_pool_lends_a_block_to_one_holder_at_a_time():
    pool = Arena()
    first = pool.take(1000)
    address, view = first.data_ptr(), first[10:]
    del first
    second = pool.take(1000)
    assert second.data_ptr() != address
    del view
    assert pool.take(500).data_ptr() == address
