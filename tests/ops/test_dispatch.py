"""What holds for every op: registration, autocast, compilation, threads, second derivatives."""

import pytest
import torch

from advfast.errors import InputError
from advfast.ops import cosine_loss, sample_views, sic_views, smooth_project, use_backend
from tests.ops.helpers import LAYOUTS, value_and_grads

OPS = torch.ops.advfast
ONES = [1.0] * 3


def chain(candidate, clean, params, dtype=None):
    adversarial = smooth_project(candidate, clean, 0.2, smooth="delta")
    views = sic_views(adversarial, params, mean=[0.4] * 3, std=[0.3] * 3, dtype=dtype)
    return cosine_loss(views.flatten(1), 2)


def inputs(device, count=2, size=9):
    images = torch.rand(2, count, 3, size, size, device=device).unbind()
    return *images, sample_views(count, crop=0.5, device=device)


def run(function, candidate, *rest):
    return value_and_grads(lambda x: function(x, *rest), [candidate], torch.tensor(1.0))


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_opcheck(real_device, layout):
    candidate, clean, params = inputs(real_device)
    candidate = LAYOUTS[layout](candidate)
    tracked = candidate.clone().requires_grad_()
    logits = torch.randn(2, 5, device=real_device, requires_grad=True)
    views, means = OPS.sic_views(candidate, params, ONES, ONES, torch.bfloat16)
    cases = [
        (OPS.smooth_project, (tracked, clean.clone().requires_grad_(), 0.1, 0.3, True)),
        (OPS.smooth_project_backward, (clean, (candidate > 0.5).byte(), 0.3)),
        (OPS.cosine_loss, (logits, None, 1, "mean")),
        (OPS.cosine_loss, (logits, torch.tensor([0, 4], device=real_device), 0, "none")),
        (OPS.sic_views, (tracked, params, ONES, ONES, torch.float32)),
        (OPS.sic_views_backward, (views, candidate, params, means, ONES)),
    ]
    for op, args in cases:
        assert set(torch.library.opcheck(op.default, args).values()) == {"SUCCESS"}


@pytest.mark.slow
def test_compiles_to_one_graph(real_device):
    compiled = torch.compile(chain, fullgraph=True)
    for count, size in [(2, 9), (3, 12)]:  # the second call makes the shapes dynamic
        args = inputs(real_device, count, size)
        torch.testing.assert_close(run(compiled, *args), run(chain, *args), atol=1e-6, rtol=1e-5)


def test_autocast_changes_nothing(device):
    args = inputs(device)
    with torch.autocast(device, torch.bfloat16):
        inside = run(chain, *args)
    torch.testing.assert_close(inside, run(chain, *args), atol=0, rtol=0)


@pytest.mark.parametrize("count", [1, 5])
def test_threads_change_nothing(count):
    args, before, results = inputs("cpu", count, 203), torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(run(chain, *args))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(*results, atol=0, rtol=0)
    with use_backend("reference"):
        torch.testing.assert_close(results[0][0], run(chain, *args)[0], atol=1e-6, rtol=0)


def test_second_derivative_raises_on_kernels_and_works_in_float64():
    candidate, clean, params = inputs("cpu", 1, 3)
    candidate.requires_grad_()
    for result in (
        smooth_project(candidate, clean, 0.1),
        sic_views(candidate, params),
        cosine_loss(candidate.flatten(1), 0),
    ):
        with pytest.raises(RuntimeError, match="second derivative"):
            torch.autograd.grad(result.sum(), candidate, create_graph=True)
    assert torch.autograd.gradgradcheck(lambda x: chain(x, clean, params), candidate.double())


def test_raw_ops_check_their_arguments():
    image, params = torch.zeros(1, 3, 4, 4), sample_views(1)
    for op, args in [
        (OPS.smooth_project, (image, image[:, :, :2], 0.1, 0.3, False)),
        (OPS.smooth_project, (image.half(), image, 0.1, 0.3, False)),
        (OPS.smooth_project_backward, (image, image[:0].byte(), 0.3)),
        (OPS.cosine_loss, (image[0, 0], torch.tensor([0, 0, 0, 4]), 0, "mean")),
        (OPS.sic_views, (image, params[:, :5], ONES, ONES, torch.float32)),
        (OPS.sic_views, (image, params, ONES, ONES, torch.float16)),
        (OPS.sic_views_backward, (image, image, params, torch.zeros(1), ONES)),
    ]:
        with pytest.raises(InputError):
            op(*args)
