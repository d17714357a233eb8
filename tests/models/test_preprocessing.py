from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn
from torchvision import models, transforms

from advfast.errors import InputError
from advfast.models.classifier import Classifier, FrozenClassifier
from advfast.models.ensemble import listed
from advfast.models.preprocessing import IMAGENET, Preprocessing
from advfast.study.config import located
from tests.toys import colour_classifier

CPU = torch.device("cpu")
MEAN, STD = (0.6, 0.5, 0.3), (0.2, 0.3, 0.4)
NORMALISE = transforms.Normalize(MEAN, STD)


class Around(nn.Module):
    def __init__(self, inner, run):
        super().__init__()
        self.inner, self.run = inner, run

    def forward(self, x):
        return self.run(self.inner, x)


def four_bits(x):
    return (15 * x).round().clamp(0, 15) / 15


def library_model():
    config = {"input_size": (3, 40, 40), "mean": MEAN, "std": STD}
    return timm.create_model("test_resnet", pretrained_cfg_overlay=config).eval()


@pytest.mark.parametrize(
    ("wrap", "before"),
    [
        (nn.DataParallel, None),
        (lambda net: nn.Sequential(torch.compile(nn.DataParallel(net))), None),
        (torch.compile, None),
        (lambda net: Around(net, lambda m, x: m.forward_head(m.forward_features(x))), None),
        (lambda net: nn.Sequential(NORMALISE, net), None),
        (lambda net: Around(net, lambda m, x: m(NORMALISE(x))), None),
        (lambda net: Around(net, lambda m, x: m(four_bits(x))), four_bits),
        (lambda net: Around(net, lambda m, x: m(NORMALISE(four_bits(x)))), four_bits),
    ],
)
def test_a_librarys_model_is_normalised_once_however_it_is_wrapped(wrap, before):
    net, images = library_model(), torch.rand(3, 3, 40, 40)
    expected = net(NORMALISE(before(images) if before else images))
    model = FrozenClassifier(wrap(net), CPU)
    assert (model.size, model.fingerprint) == (40, FrozenClassifier(net, CPU).fingerprint)
    torch.testing.assert_close(model(images), expected, atol=1e-5, rtol=1e-3)
    assert not net._forward_pre_hooks


def test_a_distributed_model(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model = FrozenClassifier(nn.parallel.DistributedDataParallel(library_model()), CPU)
    finally:
        torch.distributed.destroy_process_group()
    assert model.preprocessing == Preprocessing(40, MEAN, STD)


class OwnNormalisation(models.SqueezeNet):
    def forward(self, x):
        return super().forward(NORMALISE(x))


def test_torchvision_models():
    assert FrozenClassifier(models.squeezenet1_1(), CPU).preprocessing == Preprocessing(
        224, *IMAGENET
    )
    own = FrozenClassifier(Classifier(OwnNormalisation("1_1"), 32), CPU)
    assert str(own.preprocessing) == "32 px in [0, 1]"
    stated = Classifier(models.squeezenet1_1(), 32, mean=0, std=torch.ones(3, 1, 1))
    assert FrozenClassifier(stated, CPU).preprocessing == own.preprocessing


def test_a_name_states_its_preprocessing(tmp_path):
    save_file(library_model().state_dict(), tmp_path / "w.safetensors")
    specs = "test_resnet=w.safetensors@Size=24@mean=0.6, 0.5,.3@std=0.25, resnet50@size=9,3dnet"
    first, *others = listed(located(specs, tmp_path))
    assert others == [" resnet50@size=9", "3dnet"]
    found = FrozenClassifier(first, CPU).preprocessing
    assert found == Preprocessing(24, MEAN, (0.25,) * 3)
    assert found.suffix() == "@size=24@mean=0.6,0.5,0.3@std=0.25"
    assert located("nrp=NRP.pth", Path("a")) == "nrp=a/NRP.pth"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("resnet18@size=big", "cannot read size"),
        (Classifier(nn.Identity(), (8, 9, 10)), "size must"),
        (Classifier(nn.Identity(), 8, std=0), "std must"),
        (Classifier(nn.Identity(), 8, mean=(1, 2), channels=3), "3 channels"),
        (torch.relu, "nn.Module"),
        (Classifier({}), "not a dict"),
    ],
)
def test_mistakes(source, message):
    with pytest.raises(InputError, match=message):
        FrozenClassifier(source, CPU)


def test_a_fingerprint_follows_buffers_and_hidden_weights_but_not_counters():
    def fingerprint(module):
        return FrozenClassifier(Classifier(module, 8), CPU).fingerprint

    module = colour_classifier().module
    usual, wrapped = fingerprint(module), nn.Sequential(module)
    wrapped.register_buffer("mean", torch.zeros(3))
    module[1].num_batches_tracked += 1
    assert fingerprint(wrapped) == usual
    module[1].running_mean += 0.1
    assert fingerprint(module) != usual
    hidden = [Around(None, lambda _, x, k=k: k * x.mean((2, 3)) - 1) for k in (1, 2, 1)]
    first, second, again = map(fingerprint, hidden)
    assert first == again != second
