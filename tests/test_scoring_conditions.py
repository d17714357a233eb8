"""Scores are the same with little memory, and come from true fp32 whatever the user has set."""

import numpy as np
import pytest
import torch
from torch import nn

from advfast.data.pairs import Pairs
from advfast.ops.pieces import Pieces
from advfast.ops.precision import ieee_fp32
from advfast.retrieval.crossmodal import Encoders, attack
from advfast.transfer import Classifier, evaluate
from tests.toys import Matcher, write_patterns

CALLS = []  # the batch size, and how convolutions and products would have run


def settings():
    return torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision


class Cramped(nn.Module):
    def __init__(self, most):
        super().__init__()
        self.most = most

    def forward(self, x):
        if len(x) > self.most:
            raise torch.OutOfMemoryError("CUDA out of memory")
        CALLS.append((len(x), settings()))
        return x


@pytest.fixture(autouse=True)
def _user_allows_tf32():
    with ieee_fp32():  # to undo this afterwards
        torch.set_float32_matmul_precision("high")
        torch.backends.cudnn.allow_tf32 = True
        CALLS.clear()
        yield
        assert settings() == ("tf32", "tf32")
        assert torch.backends.cudnn.allow_tf32
        assert torch.get_float32_matmul_precision() == "high"


def test_a_model_may_read_the_older_switches():
    with ieee_fp32(), torch.backends.cudnn.flags(enabled=False):
        assert not torch.backends.cuda.matmul.allow_tf32


def test_only_a_lack_of_memory_is_tried_again():
    with pytest.raises(RuntimeError, match="invalid for input"):
        list(Pieces()(lambda piece: torch.zeros(8)[piece].view(3), 8))
    with pytest.warns(UserWarning, match="at a time"), pytest.raises(RuntimeError, match="memory"):
        list(Pieces()(lambda _: torch.empty(2**58), 2))


def test_transfer(tmp_path):
    write_patterns(tmp_path)

    def score(most):
        model = Classifier(Matcher(Cramped(most)), size=12)
        options = {"target": 1, "iterations": 2, "eps": 3 / 255, "batch_size": 30}
        return evaluate("mim", data=tmp_path, victims=model, surrogate=model, **options)[0].victims

    expected = score(99)
    assert {found for size, found in CALLS[-2:]} == {("ieee", "ieee")}
    with pytest.warns(UserWarning, match="at a time"):
        assert score(8) == expected


def test_retrieval(tmp_path):
    random, split = np.random.default_rng(0), ["query"] * 20 + ["train"] * 40
    images, texts = random.random((2, 60, 6), np.float32)
    pairs = Pairs.from_arrays(images, texts, np.arange(60) % 3, split=split)
    linear = nn.Linear(6, 16)

    def score(most):
        encoder = nn.Sequential(Cramped(most), linear)
        options = {"iterations": [1, 3], "query_labels": "given", "modalities": "image"}
        out = tmp_path / str(most)
        (task,) = attack("pgd", Encoders(encoder, encoder), data=pairs, out=out, **options).tasks
        return [(row.map, round(row.per, 5)) for row in task.rows[:2]]

    expected = score(99)
    assert {found for size, found in CALLS if size == 40} == {("ieee", "ieee")}
    assert {found for size, found in CALLS[-3:]} == {("ieee", "ieee")}
    with pytest.warns(UserWarning, match="at a time"):
        assert score(6) == expected
