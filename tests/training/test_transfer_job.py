"""Transfer attacks, interrupted and shared among ranks."""

import os
import shutil
import socket
import subprocess
import sys
from dataclasses import replace
from unittest.mock import patch

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

from advfast.errors import InputError
from advfast.ops import sample_views
from advfast.transfer import Attack, evaluate, generate, train
from advfast.transfer.method import GeneratorMethod
from advfast.transfer.methods.m3d import M3d
from tests.toys import colour_classifier, write_images
from tests.training.test_format_1 import unpack
from tests.training.toy_job import Crash, crashing, metrics, weights

NAMES = [f"{index % 3}/{index}.png" for index in range(11)]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("photos"), NAMES)


def short(method, data, out, **options):
    usual = {"target": 0, "surrogate": colour_classifier(), "steps": 5, "batch_size": 5}
    usual |= {"precision": "fp32", "checkpoint_every": 0, "progress": False, "device": "cpu"}
    usual |= {"recipe": "paper"}
    train(
        method,
        data=data,
        out=out,
        **usual | ({} if method == "pattern" else {"width": 2}) | options,
    )


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("cbla", {}),
        ("cbla", {"recipe": "fast", "accumulate": 2}),
        ("pattern", {"recipe": "fast"}),
        ("ttp", {"accumulate": 2}),
        ("m3d", {}),
    ],
    ids=str,
)
def test_resumes_exactly_from_a_copy_of_the_data(photos, tmp_path, method, options):
    whole, run = tmp_path / "whole", tmp_path / "run"
    short(method, photos, whole, snapshots=True, **options)
    with pytest.raises(Crash), crashing(3):
        short(method, photos, run, snapshots=True, **options)
    copy, renamed = shutil.copytree(photos, tmp_path / "copy"), colour_classifier(name="other")
    with crashing(4):  # only three steps are left
        short(method, copy, run, snapshots=True, surrogate=renamed, **options)
    for name in ("", "epoch-1", "epoch-2"):
        assert weights(run / name) == weights(whole / name)
    assert Attack(run / "epoch-2").length == (2, "epochs")
    assert metrics(run)[-1].keys() >= {"seconds", "samples", "peak_bytes"}


def test_other_data_or_another_surrogate_are_refused(photos, tmp_path):
    data, run = shutil.copytree(photos, tmp_path / "data"), tmp_path / "run"
    with pytest.raises(Crash), crashing(3):
        short("cbla", data, run)
    recalibrated = colour_classifier()
    recalibrated.module[1].running_var.fill_(4)
    for options, message in [
        ({"surrogate": colour_classifier(2)}, "surrogate.fingerprint has changed"),
        ({"surrogate": recalibrated}, "surrogate gives other outputs"),
        ({"surrogate": replace(colour_classifier(), std=(1, 1, 2))}, "surrogate.std was"),
        ({"target": 1}, "target was 0, not 1"),
        ({"max_images": 9}, "data.images was 11, not 9"),
    ]:
        with pytest.raises(InputError, match=message):
            short("cbla", data, run, **options)
    shutil.copy(data / NAMES[0], data / NAMES[1])
    with pytest.raises(InputError, match=r"data\.fingerprint has changed"):
        short("cbla", data, run)


def test_an_unfinished_run_of_format_1_starts_again(photos, tmp_path):
    folder, _ = unpack("paper", tmp_path)
    for name in ("weights.safetensors", "expected.safetensors"):
        (folder / name).unlink()
    short("cbla", photos, folder)
    assert [row["step"] for row in metrics(folder)] == [1, 2, 3, 4, 5]


def test_labels_follow_the_stand_in_of_an_unreadable_image(photos, tmp_path):
    data, seen = shutil.copytree(photos, tmp_path / "data"), set()
    for name in NAMES[1:8:3]:
        (data / name).write_bytes(name.encode())
    losses = M3d.losses

    def watched(self, batch, done):
        seen.update(zip(batch[0].sum((1, 2, 3)).tolist(), batch[2].tolist(), strict=True))
        return losses(self, batch, done)

    with patch.object(M3d, "losses", watched), pytest.warns(UserWarning, match="skip") as caught:
        short("m3d", data, tmp_path / "run", steps=3)
    assert len(seen) == 8  # each readable image, with one label
    assert "skipped 3 unreadable" in str(caught[-1].message)


@pytest.mark.filterwarnings("ignore:.*skipping it")
def test_skipped_images_are_counted_once_across_resumes(photos, tmp_path):
    data = shutil.copytree(photos, tmp_path / "data")
    for name in NAMES[:3]:
        (data / name).write_bytes(b"cut")
    with pytest.raises(Crash), crashing(4):
        short("ttp", data, tmp_path / "run")
    with pytest.warns(UserWarning, match="skipped 3 unreadable"):
        short("ttp", data.rename(tmp_path / "moved"), tmp_path / "run")
    assert (tmp_path / "run/skipped.txt").read_text().count("\n") == 3


def descend(method, data, out, **options):
    """One plain gradient step, free of batch norm and of random draws."""

    params = sample_views(1, generator=torch.Generator().manual_seed(0))

    def sgd(groups, *_, **__):
        return torch.optim.SGD([{"params": group["params"]} for group in groups], 1.0)

    with (
        patch.object(GeneratorMethod, "view_params", lambda _, x: params.repeat(len(x), 1)),
        patch("advfast.transfer.method.AdamW", sgd),
        patch("advfast.models.generators._norm_relu", lambda _: [torch.nn.ReLU()]),
    ):
        options |= {"surrogate": colour_classifier(10), "generator": "unet", "eps": 0.5}
        short(method, data, out, steps=1, **options)


@pytest.mark.parametrize("method", ["cbla", "gap", "cda", "ttp", "m3d"])
def test_ranks_and_pieces_give_the_whole_batchs_gradient(on_ranks, photos, tmp_path, method):
    descend(method, photos, tmp_path / "one")
    with patch("torch.optim.SGD.step"):
        descend(method, photos, tmp_path / "start")
    assert on_ranks(2, descend, method, photos, tmp_path / "two", accumulate=2) == [None] * 2
    start, one, two = (
        torch.cat([x.flatten() for x in load_file(run / "weights.safetensors").values()])
        for run in (tmp_path / name for name in ("start", "one", "two"))
    )
    assert (two - one).norm() < 1e-3 * (one - start).norm()


def test_pieces_that_run_twice_give_the_gradient_of_those_that_are_kept(photos, tmp_path):
    """With batch norm and random views, which the second pass must repeat."""
    options = {"steps": 2, "accumulate": 2}
    short("ttp", photos, tmp_path / "twice", **options)
    with patch("advfast.training.loop.checkpoint", lambda function, x, **_: function(x)):
        short("ttp", photos, tmp_path / "kept", **options)
    twice, kept = (Attack(tmp_path / name, "cpu").generator for name in ("twice", "kept"))
    torch.testing.assert_close(list(twice.parameters()), list(kept.parameters()))


def scores(run, data, **options):
    victims = [colour_classifier(2), colour_classifier(0.5)]
    results = evaluate(run, "noise", data=data, victims=victims, defences="rp", **options)
    return [repr(replace(result, seconds_per_image=None)) for result in results]


@pytest.fixture(scope="module")
def run(photos, tmp_path_factory):
    short("cbla", photos, out := tmp_path_factory.mktemp("run"), recipe="fast", steps=3)
    return out


@pytest.mark.filterwarnings("ignore:.*skipping it")
@pytest.mark.parametrize(("count", "batch_size"), [(2, 4), (3, 1), (3, 64)])
def test_each_image_counts_once(on_ranks, photos, run, tmp_path, count, batch_size):
    data = shutil.copytree(photos, tmp_path / "data")
    for file in (data / "0").iterdir():  # all of the first rank's images, in one case
        file.write_bytes(b"cut")
    options = {"batch_size": batch_size, "skip_unreadable": True}
    expected = scores(run, data, **options)
    assert "total=7" in expected[0]
    assert on_ranks(count, scores, run, data, **options) == [expected] * count

    alone, shared = tmp_path / "alone", tmp_path / "shared"
    names = [path.relative_to(alone) for path in generate(run, data=data, out=alone, **options)]
    written = on_ranks(count, generate, run, data=data, out=shared, **options)
    assert written == [[repr(shared / name) for name in names]] * count
    assert all((shared / name).read_bytes() == (alone / name).read_bytes() for name in names)
    for outcome in on_ranks(count, scores, run, data, batch_size=batch_size):
        assert "cannot read" in outcome


@pytest.mark.slow
def test_torchrun(photos, tmp_path):
    save_file(
        timm.create_model("test_resnet", num_classes=3).state_dict(), tmp_path / "net.safetensors"
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = (
        f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
        f" -m advfast train cbla --recipe fast --steps 2 --data {photos} --target 0 --device cpu"
        f" --surrogate test_resnet={tmp_path}/net.safetensors --out {tmp_path}/run"
    )
    done = subprocess.run(
        [sys.executable, *command.split()], env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True, text=True, timeout=300,
    )  # fmt: skip
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("saved cbla") == done.stderr.count("training 100%") == 1
    assert metrics(tmp_path / "run")[-1]["samples"] == 4
