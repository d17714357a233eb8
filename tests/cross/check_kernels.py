"""Another CPU's kernels against the references. `make check-arm` sets KERNELS to their command."""

import os
import shlex
import subprocess

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from advfast.ops import cosine_loss, projected_step, sample_views, sic_views, smooth_project
from tests.retrieval import oracle


@pytest.fixture
def run(tmp_path):
    """Runs kernels.cpp on these arrays, and gives a function that reads an output."""

    def run(part, **arrays):
        for name, array in arrays.items():
            np.asarray(array).tofile(tmp_path / name)
        subprocess.run([*shlex.split(os.environ["KERNELS"]), part], cwd=tmp_path, check=True)
        return lambda name, dtype: np.fromfile(tmp_path / name, dtype)

    return run


@pytest.mark.parametrize(("count", "side"), [(1, 3), (2, 37), (5, 72)])
def test_ops(run, count, side):
    images, clean = torch.rand(2, count, 3, side, side)
    grad, params = torch.randn(3 * count, side, side, 3), sample_views(count, crop=0.5)
    output = run("ops", sizes=[count, side], images=images, clean=clean, grad=grad, params=params)

    x = images.double().requires_grad_()  # which takes the references
    projected = smooth_project(x, clean.double(), 0.25, sigma=(2 * np.log(2)) ** -0.5)
    views = sic_views(x, params, mean=[0, 1 / 2, -1 / 3], std=[1, 1 / 2, 1 / 3])
    for name, value, weights in [
        ("projected", projected, clean),
        ("views", views.permute(0, 2, 3, 1), grad),
        ("losses", cosine_loss(x.flatten(1), 5, reduction="none"), torch.ones(count)),
    ]:
        (gradient,) = torch.autograd.grad(value, x, weights.double())
        for file, expected in ((name, value.detach()), (f"{name}_grad", gradient)):
            tolerance = 2e-5 * float(expected.abs().max())
            assert_allclose(output(file, "f4"), expected.flatten(), 0, tolerance, err_msg=file)

    start, slope = clean.double(), grad[:count].reshape(images.shape).double()
    for norm in ("linf", "l2"):
        options = {"previous": start, "momentum": 0.25, "norm": norm}
        expected = projected_step(x.detach(), slope, start, 0.25, 0.125, **options)
        assert_allclose(output(norm, "f4"), expected.flatten(), 0, 1e-5, err_msg=norm)


def words(bits):
    return np.packbits(np.pad(bits, ((0, 0), (0, -bits.shape[1] % 32))), 1, "little").view("u4")


def blocks(rows):
    return np.pad(rows, ((0, -len(rows) % 64), (0, 0))).reshape(-1, 64, rows.shape[1]).mT


@pytest.mark.parametrize("classes", [None, 40])
@pytest.mark.parametrize(
    ("count", "size", "bits", "k"),
    [(1, 1, 1, 1), (3, 70, 33, 70), (40, 20_001, 64, 10), (2, 40_000, 300, 9000)],
)
def test_hamming(run, count, size, bits, k, classes):
    queries, codes, *labels = oracle.problem(size, count, size, bits, classes)
    packed = [words(x) if classes else x[:, None].view("u4") for x in labels]
    output = run(
        "search",
        sizes=[size, count, bits, k, bits // 2, not classes],
        codes=blocks(words(codes > 0)),
        query_codes=words(queries > 0),
        labels=blocks(packed[1]),
        query_labels=packed[0],
    )

    distances, relevant = oracle.distances(queries, codes), oracle.relevance(*labels)
    top, ids = oracle.ranking(queries, codes)
    counts = [np.bincount(row, minlength=2 * bits + 2) for row in 2 * distances + relevant]
    assert_array_equal(output("distances", "i4"), distances.ravel())
    assert_array_equal(output("within", "i8"), (distances <= bits // 2).sum(1))
    assert_array_equal(output("top", "i4"), top[:, :k].ravel())
    assert_array_equal(output("ids", "i8"), ids[:, :k].ravel())
    assert_array_equal(output("counts", "i4"), np.ravel(counts))
    total, hits, _ = output("sums", "f8").reshape(-1, 3).T
    expected = [oracle.average_precision(row) for row in np.take_along_axis(relevant, ids, 1)]
    assert_allclose(total / np.maximum(hits, 1), expected, 1e-9)
