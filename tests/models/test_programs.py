"""Models of any shape, and models that are code."""

import pickle

import pytest
import timm
import torch
from torch import nn

from advfast.errors import InputError
from advfast.models.classifier import Classifier, FrozenClassifier
from advfast.shapes import Shape
from advfast.user_code import only_code

CPU = torch.device("cpu")
CODE = """
import torch
from pathlib import Path
from torch import nn
from its_neighbour import CLASSES

Path(__file__).with_name("ran").touch()

def build():
    return nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(2 * 4 * 6, CLASSES))

def scores(images):
    return images.mean(3)[:, 0]
"""


def network(channels=1):
    return nn.Sequential(nn.Conv2d(channels, 2, 3), nn.Flatten(), nn.Linear(2 * 4 * 6, 5)).eval()


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path / "restores the path")
    (tmp_path / "its_neighbour.py").write_text("CLASSES = 5")
    (tmp_path / "mine.py").write_text(CODE)
    return tmp_path / "mine.py"


def assert_is(model, plain, channels=1):
    images = torch.rand(3, channels, 6, 8, requires_grad=True)
    assert model.shape == (channels, 6, 8)
    found = [
        (y, torch.autograd.grad(y[:, 1].sum(), images)) for y in (model(images), plain(images))
    ]
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("channels", [1, 3, 5])
def test_channels_are_found_and_a_size_is_taken_from_the_data(channels):
    net = network(channels)
    stated = FrozenClassifier(Classifier(net, (6, 8), 0.5, 0.25), CPU)
    assert_is(stated, lambda x: net((x - 0.5) / 0.25), channels)
    assert_is(FrozenClassifier(net, CPU, like=Shape(3, 6, 8)), net, channels)


def test_weights_give_a_timm_model_their_channels(tmp_path):
    net = timm.create_model("test_resnet", in_chans=1, num_classes=4).eval()
    torch.save(net.state_dict(), tmp_path / "w.pth")
    assert_is(FrozenClassifier(f"test_resnet={tmp_path}/w.pth@size=6x8", CPU), net)


def test_a_python_file(file, tmp_path):
    torch.save((net := network()).state_dict(), tmp_path / "w.pth")
    model = FrozenClassifier(f"{file}:build={tmp_path}/w.pth@size=6x8@mean=0.5@std=2", CPU)
    assert_is(model, lambda x: net((x - 0.5) / 2))
    assert_is(
        FrozenClassifier(f"{file}:scores@size=6x8@channels=1", CPU), lambda x: x.mean(3)[:, 0]
    )
    for name, message in [(":absent", "defines no"), ("", "NAME"), (":CLASSES", "nn.Module")]:
        with pytest.raises(InputError, match=message):
            FrozenClassifier(f"{file}{name}", CPU)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript(tmp_path):
    torch.jit.script(net := network()).save(tmp_path / "m.pt")
    model = FrozenClassifier(f"{tmp_path}/m.pt@size=6x8", CPU)
    assert_is(model, net)
    assert_is(pickle.loads(pickle.dumps(model.scaled(2))), lambda x: 2 * net(x))
    torch.save(net.state_dict(), tmp_path / "w.pt")
    with pytest.raises(InputError, match="with their architecture"):
        FrozenClassifier(f"{tmp_path}/w.pt", CPU)


@pytest.mark.slow
@pytest.mark.parametrize("batch", [None, ({0: torch.export.Dim.DYNAMIC},)])
def test_exported_programs_take_any_batch(batch, tmp_path):
    program = torch.export.export(net := network(), (torch.rand(2, 1, 6, 8),), dynamic_shapes=batch)
    torch.export.save(program, tmp_path / "m.pt2")
    model = FrozenClassifier(f"{tmp_path}/m.pt2", CPU)
    assert_is(model, net)
    assert model(torch.rand(1, 1, 6, 8)).shape == (1, 5)


def test_only_named_code_runs(file, tmp_path):
    for spec in (f"{file}:build", "m.pt", "m.pt2"):
        with only_code([tmp_path / "other.py"]), pytest.raises(InputError, match="can run code"):
            FrozenClassifier(spec, CPU)
    assert not (tmp_path / "ran").exists()
    with only_code([file]):
        assert FrozenClassifier(f"{file}:build@size=6x8", CPU).classes == 5
