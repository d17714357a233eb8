import copy

import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn

from advfast.errors import InputError
from advfast.models.classifier import Classifier, FrozenClassifier
from advfast.models.loading import _full_name
from tests.toys import with_statistics

CPU = torch.device("cpu")


def assert_same_function(frozen, model, normalise=lambda x: x):
    x = torch.rand(9, 3, 32, 32, requires_grad=True)  # more than one piece
    actual, expected = frozen(x), copy.deepcopy(model).eval()(normalise(x))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)
    first, second = (torch.autograd.grad(y.square().sum(), x)[0] for y in (actual, expected))
    assert (first - second).norm() < 1e-2 * second.norm()


@pytest.mark.parametrize("name", ["resnet18", "densenet121"])
def test_folding_keeps_the_function_and_the_users_module(name):
    model = with_statistics(timm.create_model(name))
    before = copy.deepcopy(model.state_dict())
    frozen = FrozenClassifier(Classifier(model, size=32), CPU)
    mean, std = (torch.tensor(model.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    assert_same_function(frozen, model, lambda x: (x - mean) / std)
    assert not any(p.requires_grad for p in frozen.network.parameters())
    assert model.training
    assert all(p.requires_grad and p.is_contiguous() for p in model.parameters())
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


class Awkward(nn.Module):
    def __init__(self, habit):
        super().__init__()
        self.habit, self.conv, self.norm = habit, nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3)
        self.head = nn.Linear(3 * 32 * 32, 5)
        if habit == "root hook":
            self.register_forward_hook(lambda module, args, output: -output)
        if habit == "layer hook":
            self.norm.register_forward_hook(lambda module, args, output: 1.001 * output)

    def forward(self, x):
        raw = self.conv(x)
        x = self.norm(raw)
        if self.habit == "branches on values" and x.sum() > 1e9:
            x = -x
        if self.habit == "reuses the output":
            x = x + raw
        if self.habit == "reuses the layer":
            x = self.conv(x)
        return self.head(x.view(x.shape[0], -1) if self.habit == "views" else x.flatten(1))


@pytest.mark.parametrize(
    "habit",
    [
        "root hook",
        "layer hook",
        "branches on values",
        "reuses the output",
        "reuses the layer",
        "views",
    ],
)
def test_awkward_modules_keep_their_function(habit):
    model = with_statistics(Awkward(habit))
    assert_same_function(FrozenClassifier(Classifier(model, size=32), CPU), model)


def test_bf16_is_close_to_fp32():
    source = Classifier(with_statistics(timm.create_model("resnet18")), size=32)
    x = torch.rand(2, 3, 32, 32)
    narrow, wide = FrozenClassifier(source, CPU, torch.bfloat16), FrozenClassifier(source, CPU)
    assert narrow(x).dtype == torch.bfloat16
    assert (narrow(x) - wide(x)).norm() < 0.05 * wide(x).norm()
    assert narrow.fingerprint == wide.fingerprint


def test_bare_names_mean_torchvisions_first_weights():
    assert _full_name("resnet50") == "resnet50.tv_in1k"
    assert _full_name("resnet50.a1_in1k") == "resnet50.a1_in1k"
    assert _full_name("convnext_tiny") == "convnext_tiny"


@pytest.mark.parametrize("file", ["mine.safetensors", "mine.pt"])
def test_local_weights(tmp_path, file):
    model = timm.create_model("resnet18", num_classes=7)
    if file.endswith(".pt"):
        torch.save({"state_dict": nn.DataParallel(model).state_dict()}, tmp_path / file)
    else:
        save_file(model.state_dict(), tmp_path / file)
    loaded = FrozenClassifier(f"resnet18={tmp_path / file}", CPU)
    assert loaded.classes == 7
    assert loaded.fingerprint == FrozenClassifier(model, CPU).fingerprint


def test_bad_models(tmp_path):
    torch.save(nn.Linear(1, 1), tmp_path / "pickled.pt")
    for source, message in [
        ("resnet51x", "unknown model"),
        (f"resnet18={tmp_path}/absent.pt", "cannot load"),
        (f"resnet18={tmp_path}/pickled.pt", "cannot load"),
        (Awkward("none"), "size="),
        (nn.Identity(), "logits"),
    ]:
        with pytest.raises(InputError, match=message):
            FrozenClassifier(source, CPU)
