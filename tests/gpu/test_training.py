"""A short training of each method through the public functions, on the default device."""

import pytest
import torch
from torch import nn

from advfast.retrieval import crossmodal
from advfast.training.stepper import RECORDED
from advfast.transfer import Classifier, evaluate, train
from advfast.transfer.methods.registry import METHODS
from tests.gpu import toys
from tests.toys import colour_classifier, write_images
from tests.training.toy_job import Crash, crashing, metrics, weights

pytestmark = pytest.mark.filterwarnings("error:the step")
STEPS = RECORDED + 3


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("photos"), [f"{i % 4}/{i}.jpg" for i in range(12)])


def short(method, photos, out, **options):
    torch.manual_seed(0)
    usual = {"target": 0, "surrogate": Classifier(toys.network(), toys.SIZE), "steps": STEPS}
    usual |= {"batch_size": 4, "progress": False} | ({} if method == "pattern" else {"width": 2})
    return train(method, data=photos, out=out, **usual | options)


@pytest.mark.parametrize("method", METHODS)
def test_each_method_trains_and_keeps_its_budget(photos, tmp_path, method):
    attack, clean = short(method, photos, tmp_path), (255 * toys.images(toys.DEVICE)).round() / 255
    assert attack.device == toys.DEVICE
    assert 0 < (255 * (attack(clean, 8 / 255) - clean)).round().abs().max() <= 8
    assert metrics(tmp_path)[-1]["step"] == STEPS


@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_training_fools_a_model_and_evaluation_sees_it(photos, tmp_path, precision):
    options = {"recipe": "fast", "steps": 80, "precision": precision}
    attack = short("pattern", photos, tmp_path, surrogate=colour_classifier(), **options)
    scored = {"data": photos, "victims": [colour_classifier()], "progress": False}
    for defence in ("none", "jpeg", "bit-red", "fd", "rp"):
        assert "0" not in evaluate(attack, defences=defence, **scored)[-1].victims[0].outcomes


def test_a_run_resumes_with_its_loss_scale(photos, tmp_path):
    """Only a CPU promises the same bytes."""
    options = {"precision": "fp16", "checkpoint_every": 0, "steps": 2 * STEPS}
    short("cbla", photos, tmp_path / "whole", **options)
    with pytest.raises(Crash), crashing(4):
        short("cbla", photos, tmp_path / "run", **options)
    short("cbla", photos, tmp_path / "run", **options)
    whole, run = ([row["loss"] for row in metrics(tmp_path / name)] for name in ("whole", "run"))
    assert run == pytest.approx(whole, rel=0.02)
    assert toys.DEVICE.type == "cuda" or weights(tmp_path / "run") == weights(tmp_path / "whole")


def test_regenet_and_its_baselines_attack(tmp_path):
    encoders = crossmodal.Encoders(toys.network(), nn.Linear(toys.WORDS, toys.CLASSES), toys.SIZE)
    options = {"steps": STEPS, "width": 2, "batch_size": 4, "iterations": [2], "progress": False}
    result = crossmodal.attack("regenet,pgd", encoders, data=toys.pairs(), out=tmp_path, **options)
    assert len(result.tasks) == 2
    assert all(0 < row.map <= 1 for task in result.tasks for row in task.rows)


@pytest.mark.parametrize("method", ["dcmh", "cmhh"])
def test_hashing_learns(tmp_path, method):
    labels = torch.arange(24) % 3
    features, split = torch.eye(3)[labels] + 0.1 * torch.randn(24, 3), "6,18"
    pairs = toys.Pairs.from_arrays(features, features, labels, split=split)
    options = {"bits": 8, "steps": 40, "batch_size": 9, "progress": False}
    encoders = crossmodal.train(method, data=pairs, out=tmp_path, **options).encoders
    nearest = (encoders.image(features).sign() @ encoders.text(features).sign().T).argmax(1)
    assert torch.equal(labels[nearest], labels)
