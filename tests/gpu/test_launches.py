"""Where the kernels run, and how far they can index."""

import pytest
import torch

from advfast import check
from advfast.check import check_kernels
from advfast.ops import cosine_loss, sample_views, sic_views, smooth_project, use_backend
from tests.gpu.toys import DEVICE

pytest.importorskip("triton")
on_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")


def failures(device):
    return [outcome for outcome in check_kernels(device) if not outcome.passed]


@pytest.mark.slow
def test_the_doctor_passes_the_triton_kernels():
    with use_backend("triton"):
        assert not failures(DEVICE)


@pytest.mark.parametrize("wrong", [1.001, torch.nan, None])
def test_the_doctor_reports_a_wrong_kernel_and_goes_on(monkeypatch, wrong):
    def faulty(logits, *args, **options):
        return cosine_loss(logits, *args, **options) * (1 if logits.itemsize == 8 else wrong)

    monkeypatch.setattr(check, "cosine_loss", faulty)
    assert [outcome.name for outcome in failures(DEVICE)] == ["cosine_loss"]


def test_views_and_loss_reach_past_2_to_the_31():
    """The second row lies that far on. Memory that is never touched costs a CPU nothing."""
    if DEVICE.type == "cuda" and torch.cuda.mem_get_info()[0] < 10 << 30:
        pytest.skip("needs 10 GiB")
    near, params = torch.rand(3, 8, 8, 3, device=DEVICE), sample_views(3, crop=0.5, device=DEVICE)
    memory = torch.empty((1 << 31) + 256, device=DEVICE)
    far = memory.as_strided(near.shape, (1 << 30, 24, 3, 1)).copy_(near)
    with use_backend("triton"):
        for op in (
            lambda x: sic_views(x.permute(0, 3, 1, 2), params),
            lambda x: cosine_loss(x.flatten(1), 5, reduction="none"),
        ):
            assert torch.equal(op(far), op(near))


@on_gpu
@pytest.mark.parametrize("op", ["smooth_project", "sic_views"])
def test_the_end_of_a_batch_past_2_to_the_31(op):
    if torch.cuda.mem_get_info()[0] < 40 << 30:
        pytest.skip("needs 40 GiB")
    count = (1 << 31) // (3 * 512 * 512 * (3 if op == "sic_views" else 1)) + 4
    whole = torch.rand(count, 512, 512, 3, device=DEVICE).permute(0, 3, 1, 2)
    params = sample_views(count, device=DEVICE)

    def last(images, params):
        images = images.detach().requires_grad_()
        if op == "sic_views":
            result = sic_views(images, params, dtype=torch.bfloat16)
        else:
            result = smooth_project(images, images.detach(), 0.2)
        return result[-1].clone(), torch.autograd.grad(result, images, result)[0][-1].clone()

    torch.testing.assert_close(
        last(whole, params), last(whole[-2:], params[-2:]), atol=1e-2, rtol=0
    )


@on_gpu
def test_kernels_follow_the_current_stream():
    """The default stream is kept busy, so a kernel that went there would be read too early."""
    with torch.cuda.stream(torch.cuda.Stream()):
        assert not failures(DEVICE)  # which compiles them
        with torch.cuda.stream(torch.cuda.default_stream()):
            torch.cuda._sleep(5_000_000_000)
        assert not failures(DEVICE)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_kernels_follow_their_tensors_to_another_gpu():
    assert not failures(torch.device("cuda", 1))
    assert torch.cuda.current_device() == 0
