import argparse
import collections
import re
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.optim.swa_utils import AveragedModel

from advfast.errors import InputError
from advfast.models.weights import load_weights, read_weights, timm_with_weights


def network(seed):
    torch.manual_seed(seed)
    parts = {"features": nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)), "fc": nn.Linear(4, 2)}
    return nn.Sequential(collections.OrderedDict(parts))


def prefixed(prefix, model):
    return {prefix + key: x for key, x in model.state_dict().items()}


def optimiser_state(model):
    optimiser = torch.optim.Adam(model.parameters(), lr=0)
    sum(x.sum() for x in model.parameters()).backward()
    optimiser.step()
    return optimiser.state_dict()


class Runs:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


SAVED = {
    "plain": lambda m: m.state_dict(),
    "compiled and parallel": lambda m: prefixed("_orig_mod.module.", m),
    "a parallel part": lambda m: {
        key.replace("features", "features.module"): x for key, x in m.state_dict().items()
    },
    "lightning": lambda m: {"state_dict": prefixed("model.net.", m), "root": Path("runs")},
    "tutorial": lambda m: {
        "model": "resnet",
        "model_state_dict": m.state_dict(),
        "loss": torch.tensor(0.1),
    },
    "own name": lambda m: {"classifier": m.state_dict(), "optimizer": optimiser_state(m)},
    "timm": lambda m: {
        "state_dict": network(5).state_dict(),
        "state_dict_ema": m.state_dict(),
        "args": argparse.Namespace(lr=0.1),
        "metric": np.float64(71.2),
    },
    "no average": lambda m: {"model": m.state_dict(), "model_ema": None},
    "torchvision": lambda m: {
        "model": network(5).state_dict(),
        "model_ema": AveragedModel(m).state_dict(),
    },
    "history": lambda m: {
        "net": m.state_dict(),
        "accuracy": np.arange(3.0),
        "log": collections.defaultdict(list, loss=[np.float32(1)]),
    },
}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_checkpoints_as_scripts_save_them(tmp_path, save):
    trained, fresh = network(0), network(1)
    torch.save(save(trained), tmp_path / "w.pth")
    load_weights(fresh, tmp_path / "w.pth", "a net")
    torch.testing.assert_close(fresh.state_dict(), trained.state_dict(), rtol=0, atol=0)


def test_the_format_before_torch_1_6(tmp_path):
    stored = {"net": network(0).state_dict(), "args": argparse.Namespace(lr=1)}
    torch.save(stored, tmp_path / "w.pth", _use_new_zipfile_serialization=False)
    torch.testing.assert_close(read_weights(tmp_path / "w.pth"), stored["net"])


def test_nothing_in_a_checkpoint_is_run(tmp_path):
    torch.save({"model": network(0).state_dict(), "x": Runs(tmp_path / "ran")}, tmp_path / "w.pth")
    assert read_weights(tmp_path / "w.pth").keys() == network(0).state_dict().keys()
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda m: m, r"save model\.state_dict\(\)"),
        (lambda m: {"G": m.state_dict(), "D": m.state_dict()}, r"several state dicts \(G, D\)"),
        (lambda m: prefixed("1.", m) | {"0.mean": torch.ones(3)}, "does not hold a net"),
        (lambda m: m.state_dict() | prefixed("module.", m), "Unexpected"),
        (lambda m: m.features.state_dict(), "Missing"),
    ],
)
def test_weights_are_never_guessed_or_dropped(tmp_path, save, message):
    torch.save(save(network(0)), tmp_path / "w.pth")
    with pytest.raises(InputError, match=message):
        load_weights(network(1), tmp_path / "w.pth", "a net")


def test_torchvisions_older_keys(tmp_path):
    theirs = torchvision.models.densenet121(num_classes=7).eval()
    old = {
        "module." + re.sub(r"(denselayer\d+\.(?:norm|conv))", r"\1.", key): x
        for key, x in theirs.state_dict().items()
        if "num_batches" not in key
    }
    torch.save(old, tmp_path / "w.pth")
    ours, images = timm_with_weights("densenet121", tmp_path / "w.pth"), torch.rand(1, 3, 32, 32)
    torch.testing.assert_close(ours.eval()(images), theirs(images))


def test_position_embeddings_are_never_resized(tmp_path):
    state = timm.create_model("test_vit", img_size=32).state_dict()
    state["pre_logits.fc.bias"] = torch.ones(1)  # an old key, which calls for timm's filter
    torch.save(state, tmp_path / "w.pth")
    with pytest.raises(InputError, match="size mismatch for pos_embed"):
        timm_with_weights("test_vit", tmp_path / "w.pth")
