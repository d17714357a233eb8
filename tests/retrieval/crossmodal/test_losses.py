"""Each loss against its formula, written out pair by pair."""

import itertools
import math

import numpy as np
import pytest
import torch

from advfast.retrieval.crossmodal import losses
from advfast.retrieval.crossmodal.networks import Gcn

RANDOM = np.random.default_rng(0)
F, G = RANDOM.normal(size=(2, 5, 8))
S = RANDOM.random((5, 5)) < 0.4
TENSORS = [torch.from_numpy(array) for array in (F, G, S)]
PAIRS = list(itertools.product(range(5), repeat=2))


def pair_term(i, j):
    theta = F[i] @ G[j] / 2
    return math.log(1 + math.exp(theta)) - S[i, j] * theta


def test_dcmh():
    b = np.sign(F + G)
    expected = sum(pair_term(i, j) for i, j in PAIRS)
    expected += 2 * (np.linalg.norm(b - F) ** 2 + np.linalg.norm(b - G) ** 2)
    expected += 3 * (np.linalg.norm(np.ones(5) @ F) ** 2 + np.linalg.norm(np.ones(5) @ G) ** 2)
    assert losses.dcmh(*TENSORS, gamma=2, eta=3).item() == pytest.approx(expected / 25)


def test_cmhh():
    x, y, beta, terms = np.tanh(F), np.tanh(G), 0.5, []
    for i, j in PAIRS:
        d = np.linalg.norm(x[i] - y[j]) ** 2
        p = math.exp(-beta * d)
        terms.append((1 - p) ** 2 * beta * d if S[i, j] else -(p**2) * math.log(1 - p))
    expected = np.mean(terms) + 0.3 * sum(((abs(h) - 1) ** 2).mean() for h in (x, y))
    assert losses.cmhh(*TENSORS, reach=beta * 8, weight=0.3).item() == pytest.approx(expected)


def test_cmhh_is_finite_for_equal_codes():
    codes = torch.ones(2, 8, requires_grad=True)
    losses.cmhh(codes, codes, torch.eye(2, dtype=torch.bool)).backward()
    assert codes.grad.isfinite().all()


def test_likelihood_balances_similar_and_dissimilar_pairs():
    expected = [
        sum(np.mean([pair_term(i, j) for j in range(5) if S[i, j] == s] or 0) for s in (0, 1)) / 2
        for i in range(5)
    ]
    assert losses.likelihood(*TENSORS).tolist() == pytest.approx(expected)


def test_gcn():
    gcn, unit = Gcn(8, 4).double(), G / np.linalg.norm(G, axis=1, keepdims=True)
    links = np.maximum(unit @ unit.T, 0) + np.eye(5)
    degrees = np.diag(links.sum(1) ** -0.5)
    a = degrees @ links @ degrees
    first, second = (layer.weight.detach().numpy().T for layer in (gcn.first, gcn.second))
    expected = np.tanh(a @ np.maximum(a @ F @ first, 0) @ second)
    assert gcn(*TENSORS[:2]).detach().numpy() == pytest.approx(expected)
