import numpy as np
import pytest
import torch
from torch import nn

from advfast.data.pairs import Pairs
from advfast.retrieval.crossmodal import Encoders, Target

CLASSES, WORDS, BITS, SIZE = 3, 12, 16, 20


@pytest.fixture(scope="session")
def pairs():
    """Class c tints channel c by 6/255, and has two of its own four words."""
    random = np.random.default_rng(0)
    labels = np.arange(60) % CLASSES
    images = random.integers(100, 150, (60, SIZE, SIZE, 3)) + 6 * np.eye(3)[labels][:, None, None]
    texts = np.zeros((60, WORDS))
    for row, label in enumerate(labels):
        texts[row, 4 * label + random.choice(4, 2, replace=False)] = 1
    split, words = ["query"] * 12 + ["train"] * 48, [f"w{index}" for index in range(WORDS)]
    return Pairs.from_arrays(images.astype(np.uint8), texts, labels, split=split, vocabulary=words)


@pytest.fixture(scope="session")
def encoders():
    """A module and a plain function, which hash the classes of `pairs` perfectly."""
    codes = torch.randn(CLASSES, BITS, generator=torch.Generator().manual_seed(0))
    codes -= codes.mean(0)
    linear = nn.Linear(3, BITS, bias=False)
    linear.weight.data = 40 * codes.T
    image = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), linear)
    return Encoders(image, lambda x: x @ codes.repeat_interleave(4, 0).to(x.device), size=SIZE)


@pytest.fixture(scope="session")
def target(encoders, pairs):
    return Target(encoders, pairs, device="cpu", precision="fp32", progress=False)
