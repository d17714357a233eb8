"""Checkpoints that advfast 0.2.0 wrote must resume for ever, and end where it would have.

Never write the archives again. They hold `short` of each method, stopped after its second step, and
the metrics of the whole run.
"""

import tarfile
from pathlib import Path

import pytest

from advfast.errors import InputError
from advfast.transfer import train
from tests.toys import colour_classifier, write_images
from tests.training.toy_job import metrics


def short(method, root, **options):
    data = write_images(root / "photos", [f"{index % 2}/{index}.bmp" for index in range(6)])
    train(
        method, data=data, out=root / method, target=0, surrogate=colour_classifier(30), steps=5,
        generator="resnet", width=1, batch_size=3, precision="fp32", checkpoint_every=0,
        device="cpu", progress=False, **options,
    )  # fmt: skip


@pytest.mark.parametrize(
    ("method", "recipe"), [("cbla", "paper"), ("m3d", "paper"), ("cbla", "fast")]
)
def test_resumes(tmp_path, method, recipe):
    name = "checkpoints" if recipe == "paper" else "fast_checkpoint"
    with tarfile.open(Path(__file__).parent / f"format_1/{name}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    before = metrics(tmp_path / method)
    with pytest.raises(InputError, match="other settings"):
        short(method, tmp_path, recipe=recipe, lr=1.0)
    short(method, tmp_path)  # with no recipe named, the run keeps its own
    assert metrics(tmp_path / method)[:2] == before
    folders = (tmp_path / method, tmp_path / "whole" / method)
    rows, whole = (metrics(folder, "seconds", "peak_bytes") for folder in folders)
    assert rows == [pytest.approx(row, rel=1e-3) for row in whole]
