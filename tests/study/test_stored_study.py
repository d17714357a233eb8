"""Studies and runs of advfast 0.3, whose fingerprints leave out buffers, are still recognised.

Never write the archive again. It holds what that release made of `CONFIG` and `write_inputs`.
"""

import tarfile
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file

from advfast.study import run_study
from advfast.transfer import evaluate
from advfast.transfer.evaluation.store import read_evaluations
from tests.toys import write_images

MODEL = "test_resnet=a.safetensors"
CONFIG = f"""
methods = ["noise", "pattern"]
surrogates = "{MODEL}"
targets = 1
training_sets = "photos"
data = "held-out"
victims = "{MODEL}"
train = {{ recipe = "fast", steps = 1, precision = "fp32" }}
"""


def write_inputs(shift=0.0):
    state = timm.create_model("test_resnet", num_classes=3).state_dict()
    random = np.random.RandomState(0)
    for key, value in state.items():
        if value.dim() > 1:
            draws = random.standard_normal(value.shape) / value[0].numel() ** 0.5
            value.copy_(torch.from_numpy(draws))
        elif key.endswith("running_mean"):
            value += shift
        elif key == "fc.bias":
            value.zero_()
    save_file(state, "a.safetensors")
    write_images(Path("photos"), ["a.bmp", "b.bmp"])
    write_images(Path("held-out"), ["0/a.bmp", "2/b.bmp"], (8, 8))
    Path("study.toml").write_text(CONFIG)


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_inputs()
    with tarfile.open(Path(__file__).parent / "format_1/study.tar.xz") as archive:
        archive.extractall(filter="data")
    return {*Path("out").glob("runs/*"), *Path("out").glob("evaluations/*")}


def study():
    return set(run_study("study.toml", out="out", device="cpu", progress=False))


def test_it_is_reused_until_a_buffer_changes(stored):
    assert len(stored) == 3
    assert study() == stored
    (result,) = read_evaluations(min(stored))
    assert (result.victims[0].preprocessing, result.training_images) == (None, 0)
    write_inputs(shift=-0.5)
    assert study().isdisjoint(stored)
    write_inputs()
    assert study() == stored


def test_its_run_knows_its_surrogate_and_no_other(stored):
    options = {"data": "held-out", "victims": MODEL, "device": "cpu", "progress": False}
    results = evaluate(max(stored), "mim", iterations=1, **options)
    assert [result.victims[0].white_box for result in results] == [True, True]
    write_inputs(shift=-0.5)
    assert not evaluate(max(stored), **options)[0].victims[0].white_box
