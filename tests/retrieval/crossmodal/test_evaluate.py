import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from advfast.errors import InputError
from advfast.retrieval import mean_average_precision
from advfast.retrieval.crossmodal import Target, attack
from advfast.retrieval.crossmodal.budgets import Box
from advfast.retrieval.crossmodal.iterative import iterate
from advfast.retrieval.crossmodal.results import Row, TaskResult
from tests.toys import read_pixels

OBJECTIVES = ("cmla", "dacm", "pgd", "dim")


@pytest.mark.parametrize("method", OBJECTIVES)
def test_rows_describe_the_saved_queries(encoders, pairs, target, tmp_path, method):
    options = {"query_labels": "given", "iterations": [12, 1], "text_eps": 0.4}
    result = attack(method, encoders, data=pairs, out=tmp_path, **options)
    images = [
        read_pixels(tmp_path / f"queries/image-{method}-given/{row}.png") for row in pairs.query
    ]
    texts = np.load(tmp_path / f"queries/text-{method}-given.npz")["queries"]
    saved = {"image": torch.stack(images) / 255, "text": torch.from_numpy(texts)}
    for task, other, eps in zip(result.tasks, ("text", "image"), (8 / 255, 0.4), strict=True):
        m, (first, last, noise) = task.modality, task.rows
        (clean,), (database,) = target.load(m, [pairs.query]), target.load(other, [pairs.database])
        change = (saved[m] - clean).flatten(1)
        assert change.abs().max() <= eps + 1e-6
        assert 0 <= saved[m].min() <= saved[m].max() <= 1
        assert last.per == pytest.approx(np.sqrt(np.mean(change.numpy() ** 2, 1)).mean(), 1e-4)
        codes = [
            getattr(encoders, kind)(x).detach() for kind, x in ((m, saved[m]), (other, database))
        ]
        labels = pairs.labels[pairs.query], pairs.labels[pairs.database]
        assert last.map == mean_average_precision(*codes, *labels, ties="average")
        assert (first.iterations, last.iterations, noise.method) == (1, 12, "noise")
        # CMLA's two terms nearly cancel where both modalities have the same codes.
        assert last.map < (noise.map if method == "cmla" else 0.6)
    assert json.loads((tmp_path / "results.json").read_text()) == result.as_dict()


@pytest.mark.parametrize("method", OBJECTIVES)
def test_counts_and_batches_do_not_change_a_result(target, method):
    rows, budget = target.pairs.query, Box(0.3, bounded=True)
    (x,), y = target.load("text", [rows]), target.labels(rows)
    early, _ = iterate(method, target, "text", budget, [3, 8], x, y)
    (alone,) = iterate(method, target, "text", budget, [3], x[4:5], y[4:5])
    torch.testing.assert_close(early[4:5], alone)


def test_changed_words_are_listed(encoders, pairs, tmp_path):
    attack("pgd", encoders, data=pairs, out=tmp_path, words=2, modalities="text", max_queries=4)
    saved = np.load(tmp_path / "queries/text-pgd-inferred.npz")
    lines = (tmp_path / "queries/text-pgd-inferred.jsonl").read_text().splitlines()
    assert saved["rows"].tolist() == [0, 3, 6, 9]
    for record, query in zip(map(json.loads, lines), saved["queries"], strict=True):
        before, after = (
            {f"w{i}" for i in x.nonzero()[0]} for x in (pairs.texts[record["row"]], query)
        )
        assert (set(record["added"]), set(record["removed"])) == (after - before, before - after)
        assert len(before ^ after) == 2


def test_a_modules_method_is_frozen_like_the_module(encoders, pairs):
    model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(12, 16))
    methods = (replace(encoders, text=text) for text in (model, model.forward))
    first, second = (Target(each, pairs).train_codes["text"] for each in methods)
    assert torch.equal(first, second)
    assert model.training


def test_comparison_with_the_baselines():
    ours = Row("regenet", "given", 1, 0.2, 0, 0)
    pgd = [Row("pgd", "given", n, score, 0, n) for n, score in ((1, 0.5), (5, 0.15), (9, 0.1))]
    others = [Row("cmla", "given", 9, 0.3, 0, 9), Row("pgd", "inferred", 9, 0.0, 0, 9)]
    task = TaskResult("image", "", 1, 0.6, 0.1, [ours, *pgd, *others], [])
    assert task.share_of_drop(ours) == pytest.approx(0.8)
    assert task.equal_drop(ours) == {"pgd": pgd[1], "cmla": None}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (lambda x: (x @ torch.ones(12, 16, device=x.device)).sign(), "no gradient"),
        (lambda x: x, "both return"),
        (lambda x: torch.nn.functional.dropout(x + 1), "eval mode"),
        (torch.nn.Linear(5, 16), "fails on"),
    ],
)
def test_unfit_encoders(encoders, pairs, tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        attack("pgd", replace(encoders, text=text), data=pairs, out=tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": "fgsm"}, "methods must"),
        ({"eps": 8}, "8/255"),
        ({"text_eps": 0}, "text eps"),
        ({"words": 0}, "words must"),
        ({"iterations": [0]}, "iterations must"),
        ({"modalities": "sound"}, "modalities must"),
        ({"minutes": 1}, "no generator is to be trained"),
        ({"methods": "regenet", "width": 0}, "width must"),
    ],
)
def test_bad_settings_leave_no_folder(encoders, pairs, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        attack(**{"methods": "pgd"} | options, model=encoders, data=pairs, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
