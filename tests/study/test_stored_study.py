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

from advfast.storage import digest
from advfast.study import run_study
from advfast.study.config import read_config
from advfast.study.own import Own
from advfast.study.retrieval import decisive
from advfast.study.transfer import _Study
from advfast.training.run import read_settings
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


def test_names_hold_for_every_kind_of_setting(stored):
    """The digests are those of advfast 0.3."""
    Path("study.toml").write_text(f"""
    methods = [
      "noise", {{ method = "mim", iterations = 3 }}, "dim", "gap",
      {{ method="cbla", recipe="paper", lr=1, batch_size=3, generator="resnet", eps="8/255" }},
      {{ method="cbla", epochs=2, crop=1, snapshots=true, accumulate=2, max_images=1 }},
      {{ method = "ttp", minutes = 3, strength = 1 }},
    ]
    surrogates = "{MODEL}"
    targets = 2
    training_sets = "photos"
    target_data = "held-out"
    data = "held-out"
    victims = "{MODEL}"
    train = {{ recipe = "fast", width = 4, batch_size = 2, fade = 0.5, precision = "fp32" }}
    """)
    begun = _Study(read_config("study.toml"), Own([], {}), Path(), torch.device("cpu"), False)
    begun.as_0_3 = True
    assert [cell.former[-10:] for cell in begun.cells()] == [
        "24a8f2e375", "626bfa2a19", "1fc8ea2c51", "f8a3d4bec6", "5ab959242c", "abd1cecaa7",
        "0318854d28",
    ]  # fmt: skip


def test_names_hold_in_retrieval_studies():
    first, second = read_config("regenet-table3"), read_config("regenet-table4")
    sections = [first.train, *first.attacks.values(), *second.attacks.values()]
    assert [digest(decisive(section)) for section in sections] == [
        "52c9de0e105c03d0", "70e003c3ae043781", "ea20732991ac46b1", "b966259d96e90c8e",
        "b56268d3a4f9ef62",
    ]  # fmt: skip


def test_one_that_names_no_recipe_goes_on_as_it_began(tmp_path, monkeypatch):
    """The archive holds what advfast 0.3 made of the first config."""
    monkeypatch.chdir(tmp_path)
    write_inputs()
    config = CONFIG.replace('recipe = "fast"', 'generator = "resnet", width = 1, batch_size = 2')
    config = config.replace('"pattern"', '"cbla"')
    Path("study.toml").write_text(config)
    with tarfile.open(Path(__file__).parent / "format_1/default_recipe.tar.xz") as archive:
        archive.extractall(filter="data")
    assert study() == {*Path("out").glob("runs/*"), *Path("out").glob("evaluations/*")}
    (begun,) = Path("out").glob("runs/*")
    Path("study.toml").write_text(config + "seeds = [0, 1]")
    recipes = [read_settings(run)["recipe"] for run in study() if run.is_dir()]
    assert recipes == 2 * [read_settings(begun)["recipe"]]
    fresh = run_study("study.toml", out="new", device="cpu", progress=False)
    assert {read_settings(run)["recipe_title"][:4] for run in fresh if run.is_dir()} == {"fast"}
