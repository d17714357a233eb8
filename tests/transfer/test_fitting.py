from itertools import pairwise

import pytest
import torch

from advfast.settings.training import Length
from advfast.transfer.methods.fitting import fitted
from advfast.transfer.methods.recipes import choose_recipe


def sizes(length, device="cpu", targets=1, accumulate=1, **changes):
    choice = choose_recipe("cbla", {"recipe": "fast"} | vars(length) | changes)
    recipe = fitted(choice, 1000, targets, accumulate, torch.device(device))
    return recipe.batch_size, recipe.width


@pytest.mark.parametrize("unit", ["minutes", "epochs", "steps"])
def test_more_work_gets_no_less(unit):
    found = [sizes(Length(**{unit: 10**power})) for power in range(7)]
    assert all(a <= b for pair in pairwise(found) for a, b in zip(*pair, strict=True))
    assert found[0][1] == 16
    assert found[-1] == (32, 64)


def test_the_device_the_targets_and_the_pieces_count(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    length = Length(minutes=10)
    assert all(a < b for a, b in zip(sizes(length), sizes(length, "cuda"), strict=True))
    assert sizes(length, targets=3)[0] % 3 == 0
    assert sizes(Length(steps=1), accumulate=7)[0] == 7


def test_given_settings_stay():
    assert sizes(Length(minutes=1e4), batch_size=2, width=16) == (2, 16)
