import copy
import io
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.autograd import forward_ad

from advfast import freeze
from advfast.errors import InputError
from advfast.native import extension
from advfast.ops import use_backend
from tests.toys import with_statistics

MODELS = {
    "resnet": lambda: timm.models.ResNet(
        timm.models.Bottleneck, (1, 2, 1, 1), base_width=8, channels=(16,) * 4
    ),
    "densenet": lambda: timm.models.DenseNet(16, (2, 4, 2), bn_size=2),
    "torchvision densenet": lambda: torchvision.models.DenseNet(12, (2, 2), 24),
    "vgg": lambda: timm.models.VGG(
        [16, "M", 32, 32, "M"], 10, mlp_ratio=0.5, norm_layer=nn.BatchNorm2d
    ),
    "vit": lambda: timm.models.VisionTransformer(32, 8, embed_dim=48, depth=2, num_heads=2),
    "torchvision vit": lambda: with_head(torchvision.models.VisionTransformer(32, 8, 1, 2, 32, 64)),
    "swin": lambda: timm.models.SwinTransformer(
        32, 2, embed_dim=24, depths=(2, 2), num_heads=(1, 2), window_size=3
    ),
    "convnext": lambda: timm.models.ConvNeXt(
        depths=(1,) * 4, dims=(24, 32, 40, 48), ls_init_value=0.5
    ),
    "efficientnet": lambda: timm.create_model("test_efficientnet"),
}


def with_head(model):
    """Its own starts at zero."""
    model.heads.head.reset_parameters()
    return model


def small():
    layers = [nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)]
    return with_statistics(nn.Sequential(*layers, nn.Conv2d(16, 16, 3), nn.ReLU())).eval()


def with_gradient(model, x):
    x = x.detach().requires_grad_()
    y = model(x)
    return y, torch.autograd.grad(y.square().sum(), x)[0]


def assert_same(frozen, model, x):
    for actual, expected in zip(with_gradient(frozen, x), with_gradient(model, x), strict=True):
        assert actual.shape == expected.shape
        assert (actual - expected).norm() <= 1e-3 * expected.norm()


def torch_layers(model, x):
    """The convolutions, batch norms and linear layers that torch itself runs for `model(x)`."""
    seen = []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(getattr(function, "__name__", ""))
            return function(*args, **(kwargs or {}))

    with Watch():
        model(x)
    return {"conv2d", "batch_norm", "linear"}.intersection(seen)


@pytest.mark.parametrize("name", MODELS)
def test_architectures(name):
    model, x = with_statistics(MODELS[name]()).eval(), torch.randn(3, 3, 32, 32)
    frozen = freeze(model)
    assert_same(frozen, model, x)
    if extension.has_layers(False):
        assert not torch_layers(frozen, x)
    exact, narrow = model(x), freeze(model, dtype=torch.bfloat16)(x)
    with torch.autocast("cpu"):
        assert (narrow - exact).norm() < 2 * (model(x) - exact).norm()
    assert narrow.dtype is torch.bfloat16


def test_a_cpu_without_the_layers_still_folds(use_simd):
    use_simd("portable")
    model, x = small(), torch.randn(2, 3, 12, 12)
    frozen = freeze(model)
    assert_same(frozen, model, x)
    assert torch_layers(frozen, x) == {"conv2d"}


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Awkward(nn.Module):
    def __init__(self, habit):
        super().__init__()
        self.habit, self.body, self.conv = habit, small(), nn.Conv2d(16, 16, 1)
        self.relu = nn.ReLU(inplace=True)
        if habit == "has a backward hook":
            self.body[0].register_full_backward_hook(lambda module, grad, _: (2 * grad[0],))
        if habit == "has weight norm":
            nn.utils.parametrizations.weight_norm(self.conv)

    def forward(self, x, gain=1):
        x = self.body(x)
        y = self.conv(x)
        if self.habit == "has its own gradient":
            y = StraightThrough.apply(y)
        if self.habit == "stops a gradient":
            with torch.no_grad():
                x = 2 * x
        if self.habit == "adds in place":
            alias = y
            alias += x
        if self.habit == "rectifies in place":
            self.relu(y)
        if self.habit == "draws in python":
            y = y * random.choice([1, 1, 2, 3])
        if self.habit == "draws in torch":
            y = y + torch.randn(y.shape[1:])
        if self.habit == "branches on the size" and y.shape[2] > 4:
            y = -y
        if self.habit == "broadcasts":
            y = y + self.conv(x.mean((2, 3), keepdim=True))
        return gain * (x + y).view(x.size(0), -1)


@pytest.mark.parametrize(
    "habit",
    [
        "none", "has a backward hook", "has weight norm", "has its own gradient",
        "stops a gradient",
        "adds in place", "rectifies in place", "draws in python", "draws in torch",
        "branches on the size", "broadcasts",
    ],
)  # fmt: skip
def test_awkward_modules_keep_their_function_and_gradient(habit):
    model = Awkward(habit).eval()
    frozen = freeze(model)

    def seeded(module, seed):
        return lambda x: (random.seed(seed), torch.manual_seed(seed), module(x))[2]

    for seed, size in enumerate((12, 17, 12)):
        x = torch.randn(3, 3, size, size)
        assert_same(seeded(frozen, seed), seeded(model, seed), x)
    if habit == "none":
        torch.testing.assert_close(frozen(x, gain=3), model(x, 3))


def test_a_first_input_that_hides_a_change_in_place():
    class Aliased(nn.Conv2d):
        def forward(self, x):
            alias = y = super().forward(x)
            alias *= 2
            return y

    model = Aliased(3, 16, 1, bias=False)
    frozen = freeze(model)
    frozen(torch.zeros(1, 3, 4, 4))
    assert_same(frozen, model, torch.rand(1, 3, 4, 4))


def test_the_parts_of_an_untraceable_model_are_still_fused():
    if not extension.has_layers(False):
        pytest.skip("this CPU runs torch's layers")
    frozen, x = freeze(Awkward("branches on the size")), torch.randn(1, 3, 12, 12)
    frozen(x)
    assert not torch_layers(frozen, x)


def test_it_is_a_snapshot():
    model, x = small().train(), torch.randn(2, 3, 12, 12)
    before = copy.deepcopy(model).eval()
    frozen = freeze(model).train()
    with torch.no_grad():
        model[0].weight.neg_()
    assert_same(frozen, before, x)
    assert model.training
    assert all(p.requires_grad and p.grad is None for p in model.parameters())
    assert not any(p.requires_grad for p in frozen.parameters())

    file = io.BytesIO()
    torch.save(frozen, file)
    for twin in (
        copy.deepcopy(frozen),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
    ):
        assert_same(twin, before, x)
    frozen.load_state_dict(freeze(model).state_dict())
    assert_same(frozen, model.eval(), x)
    assert_same(frozen.double(), model.double(), x.double())


def test_graphs_of_any_size_live_together_and_can_be_kept():
    model = small()
    frozen = freeze(model)
    with torch.inference_mode():
        frozen(torch.rand(1, 3, 12, 12))
    shapes = [(2, 3, 12, 12), (2, 3, 12, 12), (5, 3, 21, 14), (0, 3, 12, 12)]
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    outputs = [2 * frozen(x) for x in inputs]
    for _ in range(2):
        for x, y in zip(inputs, outputs, strict=True):
            outer = torch.randn_like(y)
            (expected,) = torch.autograd.grad(2 * model(x), x, outer)
            (actual,) = torch.autograd.grad(y, x, outer, retain_graph=True)
            torch.testing.assert_close(actual, expected)
            with_gradient(frozen, torch.randn_like(x))


def test_threads_share_frozen_models():
    model = small()
    frozen, inputs = [freeze(model), freeze(model)], torch.randn(24, 2, 3, 20, 20)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: assert_same(frozen[i % 2], model, inputs[i]), range(24)))


def test_a_second_derivative_works_or_raises():
    model, x = small(), torch.randn(1, 3, 12, 12, requires_grad=True)
    frozen = freeze(model)

    def second(module):
        (grad,) = torch.autograd.grad(module(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), x)[0]

    if extension.has_layers(False):
        with pytest.raises(RuntimeError, match="no second derivative"):
            second(frozen)
    with use_backend("reference"):
        torch.testing.assert_close(second(frozen), second(model))
    torch.testing.assert_close(*(torch.func.jacrev(m)(x) for m in (frozen, model)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_forward_mode_keeps_its_tangent():
    model, (x, tangent) = small(), torch.randn(2, 1, 3, 12, 12)
    frozen = freeze(model)
    with forward_ad.dual_level():
        found = [
            forward_ad.unpack_dual(m(forward_ad.make_dual(x, tangent))) for m in (frozen, model)
        ]
    torch.testing.assert_close(*found)


def test_the_first_call_leaves_the_random_state_alone():
    frozen, x = freeze(small()), torch.rand(1, 3, 12, 12)
    state = torch.get_rng_state()
    frozen(x)
    assert torch.equal(torch.get_rng_state(), state)


def test_bad_arguments():
    with pytest.raises(InputError, match="Module"):
        freeze(torch.relu)
    with pytest.raises(InputError, match="dtype"):
        freeze(small(), dtype="bf16")
    frozen = freeze(small())
    for shape, message in [((1, 4, 12, 12), "channels"), ((1, 3, 4, 4), "size")] * 2:
        with pytest.raises(RuntimeError, match=message):
            frozen(torch.rand(shape))
        frozen(torch.rand(1, 3, 12, 12))


def test_importing_the_package_does_not_import_torch():
    code = "import sys, advfast; assert 'freeze' in advfast.__all__ and 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["ViT", "ResNet"])
def test_the_blocks_of_transformers_models(family):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_sizes": [32, 64], "depths": [1, 1], "embedding_size": 16}
    if family == "ViT":
        sizes = {
            "hidden_size": 32,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "image_size": 32,
        }
    config = getattr(transformers, f"{family}Config")(**sizes)
    model = with_statistics(getattr(transformers, f"{family}ForImageClassification")(config)).eval()
    frozen, x = freeze(model), torch.randn(3, 3, 32, 32)
    assert_same(lambda x: frozen(x).logits, lambda x: model(x).logits, x)
    decisions = frozen.explain()
    assert any(name.endswith(".1") and x.accelerated for name, x in decisions.items())
    assert not any(".1." in name for name in decisions)


def kept_bytes(model, x):
    sizes = {}

    def note(tensor):
        if tensor.dim() != 1 or tensor.dtype is torch.uint8:  # not a norm's vectors
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(x.requires_grad_())
    return sum(sizes.values())


@pytest.mark.parametrize("name", ["efficientnet", "densenet", "vit", "swin"])
def test_the_gradient_keeps_less_than_torch_does(name):
    if not extension.has_layers(False):
        pytest.skip("this CPU runs torch's layers")
    model = MODELS[name]().eval().requires_grad_(False)
    ours, plain = (
        kept_bytes(x, torch.rand(4, 3, 32, 32)) - kept_bytes(x, torch.rand(2, 3, 32, 32))
        for x in (freeze(model), model)
    )
    assert 0 < ours < plain
