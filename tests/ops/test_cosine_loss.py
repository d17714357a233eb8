import numpy as np
import pytest
import torch
import torch.nn.functional as F

from advfast.errors import InputError
from advfast.ops import cosine_loss
from tests.ops.helpers import assert_matches


def oracle(logits, target, reduction):
    axis = F.one_hot(torch.as_tensor(target).long().cpu().expand(len(logits)), logits.shape[1])
    loss = 1 - (F.normalize(logits, eps=1e-8) * axis).sum(1)
    return loss if reduction == "none" else getattr(loss, reduction)()


def check(logits, target, reduction="mean", atol=1e-6, rtol=1e-5):
    outer = torch.linspace(-1, 2, len(logits)) if reduction == "none" else torch.tensor(0.75)
    assert_matches(
        lambda z: cosine_loss(z, target, reduction=reduction),
        lambda z: oracle(z, target, reduction),
        [logits],
        outer,
        atol=atol,
        rtol=rtol,
    )


@pytest.mark.parametrize("shape", [(1, 1), (3, 10), (5, 1000), (2, 2077)])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_matches_oracle(device, shape, reduction):
    logits = 5 * torch.randn(shape, device=device)
    check(logits, shape[1] - 1, reduction)
    check(logits, torch.randint(shape[1], shape[:1], device=device), reduction)


def test_strided_logits_and_targets(device):
    targets = torch.tensor([3, 99, 0, 99, 16, 99], device=device)[::2]
    check(torch.randn(17, 3, device=device).T, targets)
    check(torch.randn(6, 40, device=device)[::2, 3:20], targets.int())
    check(torch.randn(1, 17, device=device).expand(3, 17), targets[0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_accumulates_in_fp32(device, dtype):
    logits = (300 * torch.randn(4, 1000, device=device)).to(dtype)
    loss = cosine_loss(logits, 7)
    assert loss.dtype == torch.float32
    assert loss.item() == pytest.approx(oracle(logits.double().cpu(), 7, "mean").item(), abs=1e-6)
    check(logits / 300, 7, rtol=2**-8)


@pytest.mark.parametrize("size", [0, 1e-12])
def test_vanishing_logits(device, size):
    check(torch.full((2, 5), size, device=device, dtype=torch.float32), 1, "none")


def test_nan_stays_in_its_row(device):
    logits = torch.ones(2, 9, device=device)
    logits[0, 8] = torch.nan
    assert cosine_loss(logits, 0, reduction="none").isnan().tolist() == [True, False]


def test_empty(device):
    logits = torch.zeros(0, 4, device=device, requires_grad=True)
    assert cosine_loss(logits, 1, reduction="none").shape == (0,)
    assert cosine_loss(logits, 1, reduction="sum") == 0
    assert cosine_loss(logits, 1).isnan()


def test_numpy_integer_target():
    assert cosine_loss(torch.eye(3)[2:], np.int64(2)) == 0


@pytest.mark.parametrize(
    "target", [4, -1, 2**70, 1.0, True, [0, 4], [-1, 0], [0], [[0], [1]], [0.0, 1.0]], ids=str
)
def test_bad_targets(device, target):
    target = torch.tensor(target, device=device) if isinstance(target, list) else target
    with pytest.raises(InputError, match="target"):
        cosine_loss(torch.ones(2, 4, device=device), target)


def test_bad_arguments():
    with pytest.raises(InputError, match="N, classes"):
        cosine_loss(torch.ones(4), 0)
    with pytest.raises(InputError, match="reduction"):
        cosine_loss(torch.ones(1, 4), 0, reduction="max")
    with pytest.raises(InputError, match="meta"):
        cosine_loss(torch.ones(1, 4), torch.zeros(1, dtype=torch.long, device="meta"))


@pytest.mark.parametrize("dtype", ["i4", "u1", "i8"])
def test_numpy_and_list_targets(dtype):
    logits, targets = torch.randn(3, 5), torch.tensor([4, 0, 2])
    for given in (targets.numpy().astype(dtype), targets.int(), targets.tolist()):
        assert torch.equal(cosine_loss(logits, given), cosine_loss(logits, targets))
