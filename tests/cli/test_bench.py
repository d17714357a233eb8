import json

import pytest
import torch

QUICK = "--seconds 0 --processes 0"


@pytest.mark.slow
def test_table(cli):
    table = cli(f"bench --only advfast,eager --batch-size 1 --size 8 --classes 10 {QUICK}")
    assert "cosine_loss 1×10" in table
    assert [line.split()[3] for line in table.splitlines() if line[:9] == "advfast  "] == 4 * [
        "1.00"
    ]


def test_json_keeps_the_others_when_a_contender_fails(cli, capsys, monkeypatch):
    def no_compiler(*args, **kwargs):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(torch, "compile", no_compiler)
    with pytest.raises(SystemExit, match="1 of 2 contenders failed"):
        cli(f"bench freeze --surrogate test_resnet --size 16 --only eager,compile {QUICK} --json")
    printed = json.loads(capsys.readouterr().out)
    assert [row["case"] for row in printed["timings"]] == [
        "freeze test_resnet at 16 px, batch 8, with the gradient"
    ]
    assert [row["error"] for row in printed["failures"]] == ["no compiler"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("softmax", "no case 'softmax'"),
        ("--only jax", "no contender 'jax'"),
        ("map --size 32", "no setting 'size'"),
        ("--batch-size 0", "at least 1"),
        ("--seconds -1", "negative"),
        ("--processes -1", "negative"),
        ("regenet --surrogate resnot", "timm name"),
        ("cbla --recipe slow", "recipe must"),
        (f"freeze --surrogate resnot {QUICK}", "unknown model"),
    ],
)
def test_mistakes(cli, line, message):
    with pytest.raises(SystemExit, match=message):
        cli(f"bench {line}")
