"""Iterative attacks with their surrogate replayed: as a CUDA graph, or else from a tape."""

import random

import pytest
import torch
from torch import nn

from advfast.models.classifier import Classifier
from advfast.training.graphs import CudaGraphs
from advfast.transfer.attacks import iterative
from tests.gpu.tape import Tape
from tests.gpu.toys import DEVICE, network

pytestmark = [pytest.mark.usefixtures("as_on_a_gpu"), pytest.mark.filterwarnings("error:the step")]


def attacks(monkeypatch, method, model, target):
    """A plain one, and one that replays."""
    for graphs in (None, CudaGraphs(DEVICE) if DEVICE.type == "cuda" else Tape()):
        monkeypatch.setattr(iterative, "graphs_for", lambda device, graphs=graphs: graphs)
        surrogate = Classifier(model, size=16)
        yield iterative.Iterative(
            method,
            target=target,
            surrogate=surrogate,
            iterations=12,
            device=DEVICE,
            precision="fp32",
        )


@pytest.mark.parametrize(("method", "target"), [("mim", 1), ("mim", None), ("s4st", None)])
def test_each_batch_is_attacked_as_by_plain_steps(method, target, monkeypatch):
    plain, replaying = attacks(monkeypatch, method, network(), target)
    for count in (3, 3, 2, 1, 3):
        clean, labels = torch.rand(count, 3, 16, 16, device=DEVICE), torch.randint(3, (count,))
        expected, actual = (x.perturb(clean, 16 / 255, labels) for x in (plain, replaying))
        # Resizing adds its gradient in no fixed order on a GPU, which may flip a sign.
        assert (actual != expected).float().mean() < 0.01 < (actual != clean).float().mean()
        assert all(through.replayed for _, through in replaying._passes)


def test_cfm_draws_anew_at_each_step(monkeypatch):
    plain, replaying = attacks(monkeypatch, "cfm", network(), 1)
    clean = torch.rand(3, 3, 16, 16, device=DEVICE)
    expected, actual = (x.perturb(clean, 16 / 255, None) for x in (plain, replaying))
    assert (actual != expected).float().mean() < 0.01 < (actual != clean).float().mean()


def test_a_surrogate_that_draws_on_the_host_is_not_replayed(monkeypatch):
    class Flip(nn.Module):
        def forward(self, x):
            return x.flip(3) if random.random() < 0.5 else x

    plain, replaying = attacks(monkeypatch, "mim", nn.Sequential(Flip(), network()), 1)
    clean = torch.rand(2, 3, 16, 16, device=DEVICE)
    random.seed(0)
    expected = plain.perturb(clean, 16 / 255, None)
    random.seed(0)
    with pytest.warns(UserWarning, match="not replayed.*on the host"):
        torch.testing.assert_close(replaying.perturb(clean, 16 / 255, None), expected)
