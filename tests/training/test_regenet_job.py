"""Attacks on retrieval, interrupted and shared among ranks."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from advfast.data.pairs import Pairs
from advfast.errors import InputError
from advfast.retrieval.crossmodal import Encoders, ReGeNet, attack, paper
from advfast.retrieval.crossmodal.scoring import Task
from advfast.training.run import read_settings
from tests.training.toy_job import Crash, crashing, weights


def system(pixels=True, seed=0):
    random, labels = np.random.default_rng(0), np.arange(16) % 3
    images = (
        random.integers(0, 256, (16, 16, 16, 3), np.uint8) if pixels else random.random((16, 3))
    )
    pairs = Pairs.from_arrays(
        images, random.random((16, 6)), labels, split=["query"] * 5 + ["train"] * 11
    )
    torch.manual_seed(seed)
    pool = [nn.AdaptiveAvgPool2d(1), nn.Flatten()] if pixels else []
    return Encoders(nn.Sequential(*pool, nn.Linear(3, 8)), nn.Linear(6, 8), size=16), pairs


def short(out, methods="regenet,pgd", *, pixels=True, model_seed=0, **options):
    encoders, pairs = system(pixels, model_seed)
    usual = {"iterations": [1, 2], "precision": "fp32", "progress": False, "device": "cpu"}
    if "regenet" in methods:
        usual |= {"steps": 5, "width": 2, "batch_size": 5, "checkpoint_every": 0}
    result = attack(methods, encoders, data=pairs, out=out, **usual | options)
    return [repr(replace(row, seconds_per_query=0)) for task in result.tasks for row in task.rows]


def crash_in_scoring(out, *args, **options):
    score = Task.score

    def images_only(task, trials):
        if task.modality == "text":
            raise Crash
        return score(task, trials)

    with pytest.raises(Crash), patch.object(Task, "score", images_only):
        short(out, *args, **options)


def files(folder):
    return sorted(path.relative_to(folder) for path in folder.rglob("*"))


@pytest.mark.slow
def test_carries_on_after_a_crash_in_training_and_in_scoring(tmp_path):
    whole, run = tmp_path / "whole", tmp_path / "run"
    expected = short(whole, snapshots=True)
    with pytest.raises(Crash), crashing(3):
        short(run, snapshots=True)
    with pytest.raises(InputError, match=r"encoders\.image gives other outputs"):
        short(run, snapshots=True, model_seed=1)
    with crashing(4):  # only three steps are left
        crash_in_scoring(run, snapshots=True)
    with pytest.raises(InputError, match="seed was 0, not 1"):
        short(run, snapshots=True, seed=1)
    with crashing(1):  # and now none
        assert short(run, snapshots=True) == expected
    assert weights(run) == weights(whole)
    assert files(run) == files(whole)
    assert ReGeNet(run / "epoch-1").shapes == ReGeNet(run).shapes


@pytest.mark.parametrize("methods", ["pgd", "regenet"])
def test_only_unfinished_queries_are_replaced(tmp_path, methods):
    crash_in_scoring(tmp_path, methods)
    short(tmp_path, methods)
    for _ in range(2):  # with its results, and then without
        before = files(tmp_path)
        with pytest.raises(InputError, match="not empty"):
            short(tmp_path, methods)
        assert files(tmp_path) == before
        (tmp_path / "results.json").unlink(missing_ok=True)


def descend(out, **options):
    """Two plain gradient steps. Vectors have neither batch norm nor random views."""

    def sgd(groups, *_, **__):
        return torch.optim.SGD(groups, 0.25)

    with patch.object(paper, "AdamW", sgd), patch.object(paper, "Adam", sgd):
        short(
            out, "regenet", recipe="paper", pixels=False, steps=2, eps=0.5, text_eps=0.5, **options
        )


@pytest.mark.slow
def test_ranks_and_pieces_give_the_whole_batchs_gradient(on_ranks, tmp_path):
    descend(tmp_path / "one")
    with patch("torch.optim.SGD.step"):
        descend(tmp_path / "start")
    assert on_ranks(2, descend, tmp_path / "two", accumulate=2) == [None] * 2
    start, one, two = (
        load_file(tmp_path / n / "weights.safetensors") for n in ("start", "one", "two")
    )
    for name, value in one.items():
        assert (two[name] - value).float().norm() <= 1e-2 * (value - start[name]).float().norm(), (
            name
        )


@pytest.mark.parametrize("count", [2, 4])
def test_ranks_share_the_scoring(on_ranks, tmp_path, count):
    expected = short(tmp_path / "one", "pgd")
    assert on_ranks(count, short, tmp_path / "many", "pgd") == [expected] * count
    assert files(tmp_path / "many") == files(tmp_path / "one")


def test_an_unfinished_run_keeps_its_recipe(tmp_path):
    with pytest.raises(Crash), crashing(3):
        short(tmp_path, "regenet", pixels=False, recipe="paper")
    # These keys are all that a run of format version 1 may have, and none names a recipe.
    known = {"label_network", "gcn", "decoys", "width", "depth", "gamma", "phi", "batch_size"}
    assert read_settings(tmp_path)["settings"].keys() == known
    with pytest.raises(InputError, match="recipe paper has no setting tile"):
        short(tmp_path, "regenet", pixels=False, tile=4)
    short(tmp_path, "regenet", pixels=False)
    assert ReGeNet(tmp_path).recipe.recipe == "paper"
