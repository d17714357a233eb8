"""Features mixed within a frozen model, against forward hooks that take the same draws."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from advfast.bench.plain_attacks import Member, feature_mixup
from advfast.models.classifier import Classifier, FrozenClassifier
from advfast.ops import use_backend
from advfast.transfer.attacks.mixup import Mixup
from tests.toys import with_statistics


class Residual(nn.Module):
    """A strided stem, sums, a concatenation, a gate, and channels that fill no register."""

    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(3, 16, 4, 4), nn.BatchNorm2d(16)
        self.same, self.grown = nn.Conv2d(16, 16, 3, padding=1), nn.Conv2d(16, 16, 1)
        self.main = nn.Sequential(nn.Conv2d(32, 20, 3, 2, 1), nn.BatchNorm2d(20))
        self.short = nn.Sequential(nn.Conv2d(32, 20, 1, 2), nn.BatchNorm2d(20))
        self.depthwise, self.gate = nn.Conv2d(20, 20, 3, padding=1, groups=20), nn.Conv2d(20, 20, 1)
        self.head = nn.Linear(20, 5)

    def forward(self, x):
        x = self.norm(self.stem(x)).relu()
        x = (x + self.same(x)).relu()
        x = torch.cat([x, self.grown(x)], 1)
        x = F.silu(self.depthwise((self.main(x) + self.short(x)).relu_()))
        return self.head((x * self.gate(x.mean((2, 3), keepdim=True)).sigmoid()).mean((2, 3)))


class Windows(nn.Module):
    """Torch runs the running sum, so a region starts from four windows of each image."""

    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, 16, 4, 4), nn.Linear(16, 5)
        self.up, self.down = nn.Linear(16, 24), nn.Linear(24, 16)

    def forward(self, x):
        x = self.stem(x).flatten(2).mT.reshape(-1, 16, 16).cumsum(1) / 4
        x = x + self.down(F.gelu(self.up(x)))
        return self.head(x.tanh().reshape(-1, 64, 16).mean(1))


class OwnCode(Residual):
    def forward(self, x):
        self.last = len(x)
        return super().forward(x)


class Branching(Residual):
    """Its graph is for two images, and gives up on three when its layers have run."""

    def forward(self, x):
        logits = super().forward(x).cumsum(1)
        return logits if logits.shape[0] > 2 else 2 * logits


def compare(module, dtype, count=3):
    module, clean = with_statistics(module).eval(), torch.rand(count, 3, 32, 32)
    stated = Classifier(module, size=32, mean=0, std=1)
    model, plain = FrozenClassifier(stated, torch.device("cpu"), dtype), copy.deepcopy(module)
    mixup, changed = Mixup(model, clean, torch.Generator().manual_seed(1)), 0
    with feature_mixup(Member(plain, plain), clean, torch.Generator().manual_seed(1)):
        for _ in range(40):
            x, outer = torch.rand_like(clean).requires_grad_(), torch.randn(count, 5)
            found, expected = mixup(x).float(), plain(x)
            grads = [torch.autograd.grad(y, x, outer)[0] for y in (found, expected)]
            most = (1e-5, 1e-4) if dtype is torch.float32 else (0.02, 0.2)
            assert (found - expected).norm() < most[0] * expected.norm()
            assert (grads[0] - grads[1]).norm() < most[1] * grads[1].norm()
            changed += not torch.equal(expected, module(x))
    assert changed > 5
    torch.testing.assert_close(model(x).float(), module(x), atol=most[0], rtol=most[0])
    return model.network.explain()


@pytest.mark.parametrize("kind", [Residual, Windows])
def test_the_layers_mix_as_hooks_do(kind, dtype):
    whole = compare(kind(), dtype)[""]
    assert whole.accelerated
    assert "Conv2d" not in whole.detail
    assert "Linear" not in whole.detail


def test_windows_as_long_as_the_batch_are_not_taken_for_images():
    compare(Windows(), torch.float32, count=16)


class Tokens(nn.Module):
    """Its 16 tokens come before the images, as `nn.Transformer` has them by default, or after."""

    def __init__(self, batch_first):
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, 16, 8, 8), nn.Linear(16, 5)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, 0, "gelu", batch_first=batch_first)
        self.axis = int(batch_first)

    def forward(self, x):
        return self.head(self.layer(self.stem(x).flatten(2).movedim(2, self.axis)).mean(self.axis))


@pytest.mark.parametrize("backend", ["cpp", "reference"])
@pytest.mark.parametrize("count", [1, 3, 4, 16])
def test_the_order_of_tokens_and_images_changes_nothing(count, backend):
    modules, clean = [Tokens(True), Tokens(False)], torch.rand(count, 3, 32, 32)
    modules[1].load_state_dict(modules[0].state_dict())
    x, outer, found = torch.rand_like(clean).requires_grad_(), torch.randn(count, 5), []
    with use_backend(backend):
        for module in modules:
            model = FrozenClassifier(Classifier(module, size=32), torch.device("cpu"))
            mixup = Mixup(model, clean, torch.Generator().manual_seed(1))
            outputs = [mixup(x) for _ in range(20)]
            found.append([(y, torch.autograd.grad(y, x, outer)[0]) for y in outputs])
    torch.testing.assert_close(*found)
    assert max((y - model(x)).abs().max() for y, _ in found[1]) > 0.01


@pytest.mark.parametrize("kind", [OwnCode, Branching])
def test_a_models_own_code_is_mixed(kind):
    assert not compare(kind(), torch.float32)[""].accelerated


@pytest.mark.parametrize("kind", [Residual, Windows])
def test_torch_mixes_as_hooks_do(kind, use_simd):
    with use_backend("reference"):
        compare(kind(), torch.float32)
    use_simd("portable")  # which folds batch norms, as on a GPU
    assert compare(kind(), torch.float32)[""].detail.startswith("0 fused")
