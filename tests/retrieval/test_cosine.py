import itertools

import numpy as np
import pytest

from advfast.errors import InputError
from advfast.retrieval import cosine
from advfast.retrieval.cosine import CosineIndex
from tests.retrieval import oracle


def cosines(queries, items):
    return (queries @ items.T) / np.outer(*(np.linalg.norm(x, axis=1) for x in (queries, items)))


@pytest.mark.parametrize("classes", [None, 5])
@pytest.mark.parametrize("seed", range(3))
def test_against_sorting(monkeypatch, seed, classes):
    monkeypatch.setattr(cosine, "_PIECE", 500)
    monkeypatch.setattr(cosine, "_GROUPS", 200)
    *_, asked, held = oracle.problem(seed, 23, 70, 1, classes)
    random = np.random.default_rng(seed)
    queries, items = (random.normal(size=(n, 9)) * random.lognormal(0, 9, (n, 1)) for n in (23, 70))
    order = np.argsort(-cosines(queries, items), axis=1)
    ranked = np.take_along_axis(oracle.relevance(asked, held), order, 1)
    index = CosineIndex(items, labels=held)
    precision, recall = index.scores(queries, asked, (1, 5, 10, 999))
    assert precision == pytest.approx(np.mean([*map(oracle.average_precision, ranked)]))
    assert recall == pytest.approx([ranked[:, :k].any(1).mean() for k in (1, 5, 10, 999)])
    assert np.array_equal(index.search(queries, 4)[1], order[:, :4])


@pytest.mark.parametrize("seed", range(8))
def test_ties_count_as_the_mean_over_their_orders(seed):
    random = np.random.default_rng(seed)
    items, labels = np.eye(3)[random.integers(0, 3, 6)], random.integers(0, 2, 6)
    query, found = np.array([[3.0, 2, 1]]) * (seed > 0), []
    for shuffle in map(list, itertools.permutations(range(6))):
        ranked = labels[shuffle][np.argsort(-items[shuffle] @ query[0], kind="stable")] == 1
        found.append([oracle.average_precision(ranked), *(ranked[:k].any() for k in (1, 2, 3))])
    precision, recall = CosineIndex(items, labels=labels).scores(query, [1], (1, 2, 3))
    assert [precision, *recall] == pytest.approx(np.mean(found, 0))


def test_bad_input():
    index = CosineIndex(np.eye(3), labels=[0, 1, 1])
    for queries, labels, message in [
        (np.full((1, 3), np.nan), [0], "finite"),
        (np.ones((1, 4)), [0], "4 values"),
        (np.ones((1, 3)), [[0, 1]], "form"),
    ]:
        with pytest.raises(InputError, match=message):
            index.scores(queries, labels)
