"""Runs that a release wrote must open for ever, and give the outputs that they gave then.

Never write the archives in format_1/ again. Each holds a toy run on generated data, with its large
matrices rounded so that they compress, and the inputs and outputs in expected.safetensors.
"""

import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from advfast.data.pairs import Pairs
from advfast.retrieval.crossmodal import HashingModel, ReGeNet
from advfast.transfer import Attack


def unpack(name, into):
    with tarfile.open(Path(__file__).parent / f"format_1/{name}.tar.xz") as archive:
        archive.extractall(into, filter="data")
    return into / name, load_file(into / name / "expected.safetensors")


def assert_same_pixels(actual, expected):
    """Another CPU may round a value that lies between two grey levels the other way."""
    levels = (255 * (actual - expected)).round().abs()
    assert levels.max() <= 1
    assert levels.mean() < 0.01


@pytest.mark.parametrize("recipe", ["paper", "fast"])
def test_transfer(tmp_path, recipe):
    folder, stored = unpack(recipe, tmp_path)
    attack = Attack(folder, "cpu")
    assert (attack.method, attack.target, attack.size, attack.classes) == ("cbla", 1, 16, 4)
    assert attack.recipe == f"{recipe} (width=1, batch_size=4)"
    actual = attack(stored["images"] / 255, stored["eps"].item() / 255)
    assert_same_pixels(actual, stored["expected"] / 255)


def test_tiles_for_several_targets(tmp_path):
    folder, stored = unpack("tiles", tmp_path)
    attack = Attack(folder, "cpu")
    assert attack.targets == [2, 0]
    for target in attack.targets:
        actual = attack.aimed(target)(stored["images"] / 255)
        assert_same_pixels(actual, stored[f"expected.{target}"] / 255)


def test_hashing(tmp_path):
    folder, stored = unpack("hashing", tmp_path)
    model, features, texts = HashingModel(folder), stored["features"], stored["texts"]
    torch.testing.assert_close(model.encoders.image(features), stored["expected.image"])
    torch.testing.assert_close(model.encoders.text(texts.float()), stored["expected.text"])
    split = ["query"] * 6 + ["train"] * 24
    pairs = Pairs.from_arrays(
        features, texts, stored["labels"], split=split, vocabulary=[*"abcdef"]
    )
    assert model.pairs(pairs) is pairs


def test_regenet(tmp_path):
    folder, stored = unpack("regenet", tmp_path)
    regenet = ReGeNet(folder, "cpu", "fp32")
    image, text = (regenet(m, stored[m], stored["labels"]) for m in ("image", "text"))
    assert_same_pixels(image, stored["expected.image"])
    torch.testing.assert_close(text, stored["expected.text"])
