"""Checkpoints that advfast 0.2.0 wrote must resume for ever, and end where it would have.

Never write the archive again. It holds `short` of each method, stopped after its second step, and
the metrics of the whole run.
"""

import tarfile
from pathlib import Path

import pytest

from advfast.transfer import train
from tests.toys import colour_classifier, write_images
from tests.training.toy_job import metrics


def short(method, root):
    data = write_images(root / "photos", [f"{index % 2}/{index}.bmp" for index in range(6)])
    train(
        method, data=data, out=root / method, target=0, surrogate=colour_classifier(30), steps=5,
        generator="resnet", width=1, batch_size=3, precision="fp32", checkpoint_every=0,
        device="cpu", progress=False,
    )  # fmt: skip


@pytest.mark.parametrize("method", ["cbla", "m3d"])
def test_resumes(tmp_path, method):
    with tarfile.open(Path(__file__).parent / "format_1/checkpoints.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    before = metrics(tmp_path / method)
    short(method, tmp_path)
    assert metrics(tmp_path / method)[:2] == before
    folders = (tmp_path / method, tmp_path / "whole" / method)
    rows, whole = (metrics(folder, "seconds", "peak_bytes") for folder in folders)
    assert rows == [pytest.approx(row, rel=1e-3) for row in whole]
