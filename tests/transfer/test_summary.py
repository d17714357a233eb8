import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import ttest_rel

from advfast.errors import InputError
from advfast.transfer import paired_test, summarise
from advfast.transfer.evaluation.store import read_evaluations, write_evaluations
from tests.evaluations import made_up


def grid(method, chance, seed):
    """Successes as (targets, seeds, victims, images), and the evaluations that hold them."""
    hits = np.random.default_rng(seed).random((2, 3, 3, 40)) < chance
    return hits, [
        made_up(hits[target, run], method=method, target=target, seed=run)
        for target in range(2)
        for run in range(3)
    ]


@pytest.mark.parametrize("seed", range(3))
def test_means_spreads_and_tests_against_numpy_and_scipy(seed):
    (strong, first), (weak, second) = grid("cbla", 0.6, seed), grid("ttp", 0.5, seed + 9)
    ours, theirs = summarise(first + second)
    per_seed = strong[:, :, 1:].mean((0, 2, 3))
    assert ours.mean() == pytest.approx((per_seed.mean(), per_seed.std(ddof=1)))
    assert ours.mean(["v0"]).value == pytest.approx(strong[:, :, 0].mean())
    a, b = (hits[:, :, 1:].mean((0, 1, 2)) for hits in (strong, weak))
    assert paired_test(ours, theirs) == pytest.approx(((a - b).mean(), ttest_rel(a, b).pvalue, 40))


def test_images_of_the_target_class_are_not_paired():
    first, second = summarise([made_up(["1111", "-110"]), made_up(["1111", "-000"], method="b")])
    assert paired_test(first, second) == pytest.approx((2 / 3, ttest_rel([1, 1, 0], [0] * 3)[1], 3))
    assert paired_test(first, first) == (0, 1, 3)


def test_unlike_results_are_never_averaged():
    one = made_up(["11", "10"])
    others = [
        replace(one, **{field: value})
        for field, value in [
            ("eps", 0.1),
            ("images", "x"),
            ("length", (2, "steps")),
            ("run", "twin"),
        ]
    ]
    assert len(summarise([one, one, *others])) == 5
    (partial,) = summarise([made_up(["11", "10", "00"]), made_up(["11", "11"], target=5)])
    assert partial.mean() is None
    assert partial.mean(["v1"]) == (0.75, None)
    with pytest.raises(InputError, match="same images and targets"):
        paired_test(partial, *summarise([one]))


def test_stored_evaluations_come_back_whole(tmp_path):
    results, path = [made_up(["1-0", "0-1"])], tmp_path / "a.json"
    write_evaluations(path, results)
    assert read_evaluations(path) == results
    path.write_text(json.dumps({"format_version": 2}))
    with pytest.raises(InputError, match="newer"):
        read_evaluations(path)
    path.write_text(json.dumps({"format_version": 1, "evaluations": [{}]}))
    with pytest.raises(InputError, match=r"a\.json is damaged"):
        read_evaluations(path)


def test_evaluations_of_format_1_open():
    (result,) = read_evaluations(Path(__file__).with_name("evaluations_format_1.json"))
    assert (result.black_box_mean, result.length, result.quality["l2"]) == (0.5, (2, "epochs"), 19)
    assert (result.victims[0].outcomes, result.example.before) == ("1-0", "tench")
