"""A user's Python file and .npz, on the command line and in a study."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

from advfast.report.page import report
from advfast.study import run_study
from advfast.transfer.evaluation.store import read_evaluations
from tests.transfer.test_own import IMAGES, LABELS, TARGETS, fgsm

CODE = """
from pathlib import Path
from tests.transfer.test_own import Network, Patterns, Plain, fgsm

Path("ran").touch()

def mirror(images):
    return images.flip(3)

def loss(logits, targets):
    return -logits.gather(1, targets[:, None])
"""
STUDY = """
methods = ["mim", "mine.py:fgsm", { method = "cbla", loss = "mine.py:loss" }]
surrogates = "mine.py:Patterns"
victims = "mine.py:Patterns@size=10x14"
targets = ["none", "each:aim"]
training_sets = "set.npz"
data = "set.npz"
defences = ["jpeg=90", "mine.py:mirror"]
eps = "8/255"
train = { recipe = "fast", steps = 1 }
"""


@pytest.fixture(autouse=True)
def files(cli, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("mine.py").write_text(CODE)
    np.savez("set.npz", images=IMAGES, labels=LABELS, aim=TARGETS)


def test_commands(cli):
    model = "mine.py:Patterns@mean=0@std=1"
    cli(
        "train mine.py:Plain --generator mine.py:Network --data set.npz --target 1 --steps 2"
        f" --surrogate {model} --recipe fast --out run"
    )
    own = "--data set.npz --generator mine.py:Network"
    cli(f"generate run {own} --out png")
    results = json.loads(
        cli(f"evaluate run mine.py:fgsm {own} --victims {model} --saved theirs=png --json")
    )
    assert [result["method"] for result in results] == ["Plain", "fgsm", "theirs"]
    assert results[0]["victims"][0]["asr"] == results[2]["victims"][0]["asr"]

    # The run names its surrogate's file, which only the user may have loaded.
    Path("mine.py").write_text(CODE + "\n")
    Path("other.py").write_text("from tests.transfer.test_own import *\nother = Patterns(gain=2)")
    Path("ran").unlink()
    with pytest.raises(SystemExit, match=r"give a surrogate.*can run code"):
        cli(f"evaluate run mim {own.replace('mine', 'other')} --victims other.py:other")
    assert not Path("ran").exists()


@pytest.mark.parametrize("kept", range(4))
def test_a_study_file_alone_runs_no_code(cli, kept):
    Path("other.py").write_text("from tests.transfer.test_own import *\nloss = mirror = fgsm")
    names = ["fgsm", "loss", "Patterns", "mirror"]
    study = STUDY.replace("mine.py", "other.py")
    Path("study.toml").write_text(
        study.replace(f"other.py:{names[kept]}", f"mine.py:{names[kept]}")
    )
    with pytest.raises(SystemExit, match=r"mine\.py can run code"):
        cli("study study.toml --out out --code other.py")
    assert not Path("ran").exists()


def test_a_study_redoes_only_what_changed_code_made():
    def study(attack=fgsm):
        options = {"code": "mine.py", "attacks": {"Given": attack}, "progress": False}
        return set(run_study("study.toml", out="out", **options))

    Path("study.toml").write_text(STUDY)
    parts = study()
    results = [r for path in parts if path.is_file() for r in read_evaluations(path)]
    found = {
        (r.method, r.per_image): r.victims[0].asr.value for r in results if r.defence == "none"
    }
    assert {r.defence for r in results} == {"none", "jpeg=90", "mirror"}
    assert found["mim", True] == found["fgsm", False] == found["Given", False] == 1
    assert ("cbla", True) in found
    assert any("each image's aim" in table.text() for table in report(*parts))
    assert study() == parts
    assert {path.name[:5] for path in study(lambda images, *_: images) - parts} == {"given"}
