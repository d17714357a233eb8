import itertools

import pytest
import torch

from advfast.errors import InputError
from advfast.settings.training import Length, LoopSettings
from advfast.training import loop
from advfast.training.loop import fit
from advfast.training.method import Method


class Line(Method):
    """A loss whose gradient is the batch, so that the weight adds up the learning rates."""

    def __init__(self, rate=lambda done: 1.0):
        self.weight = torch.zeros((), requires_grad=True)
        self.optimizers, self.rate = [torch.optim.SGD([self.weight], lr=1)], rate

    def losses(self, batch, done):
        yield "loss", -batch * self.weight, self.optimizers[0]


def run(method, length, batch=1.0):
    records = []
    fit(method, itertools.repeat(batch), length, batch_size=4, samples=10, log=records.append)
    return records


@pytest.mark.parametrize(("length", "steps"), [(Length(steps=7), 7), (Length(epochs=3), 8)])
def test_lengths(length, steps, capsys):
    method = Line()
    assert run(method, length)[-1]["step"] == steps == method.weight.item()
    printed = capsys.readouterr()
    assert "0:00:00 left" in printed.err
    assert not printed.out


def test_minutes(monkeypatch):
    monkeypatch.setattr(loop, "time", type("Clock", (), {"monotonic": itertools.count().__next__}))
    assert run(Line(), Length(minutes=0.5))[-1]["step"] == 30


def test_rate_follows_the_share_done():
    method = Line(lambda done: 1 - done)
    run(method, Length(steps=4))
    assert method.weight == 1 + 0.75 + 0.5 + 0.25


def test_a_non_finite_loss_stops_training():
    with pytest.raises(FloatingPointError, match="nan"):
        run(Line(), Length(steps=3), batch=float("nan"))


@pytest.mark.parametrize("given", [{"steps": 1, "epochs": 1}, {"steps": 0}, {"minutes": -1}])
def test_bad_lengths(given):
    with pytest.raises(InputError):
        LoopSettings.of(given)
