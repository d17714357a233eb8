"""The hashing models' training, interrupted and shared among ranks."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

from advfast.data.pairs import Pairs
from advfast.errors import InputError
from advfast.retrieval.crossmodal import HashingModel, hashing, train
from tests.toys import write_images
from tests.training.toy_job import Crash, crashing, weights

NAMES = [f"{row}.png" for row in range(13)]
SHORT = {"steps": 4, "batch_size": 5, "bits": 8, "precision": "fp32", "progress": False}


def pairs_of(images):
    labels = np.arange(13) % 3
    return Pairs.from_arrays(
        images, np.eye(3)[labels], labels, split=["query"] * 2 + ["train"] * 11
    )


def features():
    return pairs_of(np.random.default_rng(0).normal(size=(13, 6)))


def photos(root):
    write_images(root, NAMES)
    return pairs_of([root / name for name in NAMES])


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    file = tmp_path_factory.mktemp("backbone") / "weights.safetensors"
    save_file(timm.create_model("test_resnet").state_dict(), file)
    return f"test_resnet={file}"


@pytest.mark.parametrize("fine_tune", [False, True])
def test_resumes_exactly_from_a_copy_of_the_data(tmp_path, backbone, fine_tune):
    options = SHORT | {"backbone": backbone, "fine_tune": fine_tune, "checkpoint_every": 0}
    train("dcmh", data=photos(tmp_path / "a"), out=tmp_path / "whole", snapshots=True, **options)
    with pytest.raises(Crash), crashing(3):
        train("dcmh", data=photos(tmp_path / "a"), out=tmp_path / "run", **options)
    with crashing(3):  # only two steps are left
        train("dcmh", data=photos(tmp_path / "b"), out=tmp_path / "run", **options)
    assert weights(tmp_path / "run") == weights(tmp_path / "whole")
    assert HashingModel(tmp_path / "whole/epoch-1").encoders.size == 160


def test_other_images_or_another_backbone_are_refused(tmp_path, backbone):
    options, data = SHORT | {"out": tmp_path / "run", "checkpoint_every": 0}, photos(tmp_path)
    with pytest.raises(Crash), crashing(2):
        train("dcmh", data=data, backbone=backbone, **options)
    state = load_file(backbone.partition("=")[2])
    state["bn1.running_var"] *= 2  # no parameter differs
    save_file(state, tmp_path / "other.safetensors")
    with pytest.raises(InputError, match="pretrained gives other outputs"):
        train("dcmh", data=data, backbone=f"test_resnet={tmp_path}/other.safetensors", **options)
    (tmp_path / "5.png").write_bytes((tmp_path / "6.png").read_bytes())
    with pytest.raises(InputError, match="images_fingerprint has changed"):
        train("dcmh", data=data, backbone=backbone, **options)


def test_other_features_are_refused(tmp_path):
    options, data = SHORT | {"out": tmp_path, "checkpoint_every": 0}, features()
    with pytest.raises(Crash), crashing(2):
        train("cmhh", data=data, **options)
    with pytest.raises(InputError, match="images_fingerprint has changed"):
        train("cmhh", data=replace(data, image_features=data.image_features + 1), **options)


def test_an_unreadable_image_is_skipped_and_counted(tmp_path, backbone):
    data = photos(tmp_path)
    (tmp_path / "5.png").write_bytes(b"cut")
    with pytest.warns(UserWarning, match=r"5\.png|skipped 1 unreadable") as caught:
        train("dcmh", data=data, out=tmp_path / "run", backbone=backbone, **SHORT)
    assert "skipped 1 unreadable" in str(caught[-1].message)
    assert "5.png" in (tmp_path / "run/skipped.txt").read_text()


def descend(out, method, root, **options):
    """One plain gradient step without dropout, so that the weights show the gradient."""
    data = pairs_of([root / name for name in NAMES]) if root else features()
    with (
        patch.object(hashing, "AdamW", lambda groups, *_, **__: torch.optim.SGD(groups, 1)),
        patch.object(hashing, "_BACKBONE_RATE", 1),
        patch.object(torch.nn, "Dropout", torch.nn.Identity),
    ):
        train(method, data=data, out=out, **SHORT | {"steps": 1} | options)


@pytest.mark.parametrize(("method", "fine_tune"), [("dcmh", False), ("cmhh", True)])
@pytest.mark.slow
def test_ranks_and_pieces_see_every_pair(on_ranks, tmp_path, backbone, method, fine_tune):
    root = write_images(tmp_path, NAMES) if fine_tune else None
    options = {"backbone": backbone, "fine_tune": fine_tune}
    descend(tmp_path / "one", method, root, **options)
    assert (
        on_ranks(2, descend, tmp_path / "two", method, root, accumulate=2, **options) == [None] * 2
    )
    one, two = (load_file(tmp_path / name / "weights.safetensors") for name in ("one", "two"))
    torch.testing.assert_close(two, one, rtol=1e-3, atol=1e-4)
