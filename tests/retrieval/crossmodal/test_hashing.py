from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file

from advfast.errors import InputError
from advfast.retrieval.crossmodal import HashingModel, Target, attack, train


@pytest.fixture(scope="module")
def features(pairs):
    noise = np.random.default_rng(0).normal(size=(len(pairs), 9))
    values = (noise + 4 * pairs.labels.repeat(3, axis=1)).astype(np.float32)
    return replace(pairs, read_image=None, image_features=values)


def clean_maps(model, pairs):
    target = Target(model.encoders, pairs, progress=False)
    rows = pairs.query
    return [target.score(m, target.encode(m, rows), rows).map for m in ("image", "text")]


@pytest.mark.parametrize("method", ["dcmh", "cmhh"])
@pytest.mark.parametrize("bits", [12, 130])
def test_learns_and_reloads(features, tmp_path, method, bits):
    train(method, data=features, out=tmp_path, bits=bits, steps=80, batch_size=24)
    assert min(clean_maps(HashingModel(tmp_path), features)) > 0.95


@pytest.mark.parametrize("fine_tune", [False, True])
def test_the_model_holds_its_backbone(pairs, tmp_path, fine_tune):
    original, file = timm.create_model("test_resnet"), tmp_path / "backbone.safetensors"
    save_file(original.state_dict(), file)
    options = {"backbone": f"test_resnet={file}", "fine_tune": fine_tune, "batch_size": 4}
    train("cmhh", data=pairs, out=tmp_path / "model", steps=2, **options)
    file.unlink()
    encoders = HashingModel(tmp_path / "model").encoders
    assert (encoders.size, encoders.mean) == (160, list(original.pretrained_cfg["mean"]))
    assert (
        torch.equal(encoders.image.backbone.conv1[0].weight, original.conv1[0].weight) != fine_tune
    )


def test_features_can_be_attacked_but_only_with_the_models_own_split(features, tmp_path):
    model = train("cmhh", data=features, out=tmp_path / "model", steps=80, batch_size=24)
    result = attack("regenet,pgd", model, data=features, out=tmp_path / "a", eps=3, steps=200)
    image = result.tasks[0]
    final = {(row.method, row.labels): row.map for row in image.rows if row.method != "noise"}
    assert max(final.values()) < image.chance < image.clean
    leaky = replace(features, query=features.train[:5])
    with pytest.raises(InputError, match="other texts, labels or splits"):
        attack("pgd", model, data=leaky, out=tmp_path / "b")


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("lsh", {}, "method"),
        ("dcmh", {"bits": 0}, "bits"),
        ("dcmh", {"fine_tune": True}, "backbone"),
    ],
)
def test_bad_settings(features, tmp_path, method, options, message):
    with pytest.raises(InputError, match=message):
        train(method, data=features, out=tmp_path, **options)
