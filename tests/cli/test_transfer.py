import json
import subprocess
import sys

import pytest
import timm
import torch
from safetensors.torch import save_file

from advfast import check
from tests.toys import read_pixels, write_images


def test_train_generate_evaluate(cli, tmp_path):
    write_images(tmp_path / "data", ["0/a.jpg", "1/b.jpg", "1/c.jpg"], (60, 40))
    save_file(timm.create_model("test_resnet", num_classes=3).state_dict(), "mine.safetensors")
    model = "test_resnet=mine.safetensors"
    cli(f"train cbla --recipe fast --steps 2 --data data --target 0 --surrogate {model} --out run")
    assert "3 images" in cli("generate run --data data --out out --eps 8/255")
    assert read_pixels(tmp_path / "out/1/c.png").shape == (3, 160, 160)
    cli("export run --out owl.pt2 --eps 8/255 --size 24")
    change = torch.export.load("owl.pt2").module()(torch.full((1, 3, 24, 24), 0.4)) - 0.4
    assert 0 < (255 * change).round().abs().max() <= 8
    table = cli(f"evaluate run --data data --victims {model}")
    assert "recipe fast" in table
    assert "(white-box)" in table
    (result,) = json.loads(cli(f"evaluate run --data data --victims {model} --saved out --json"))
    assert result["victims"][0]["asr"]["total"] == 2
    assert "did not adapt" in cli(
        f"evaluate run noise dim --iterations 1 --data data --victims {model} --defences fd"
        " --eps 4/255,8/255"
    )
    kept = cli("report run --tables tables")
    assert [kept.count(text) for text in ("AASR (%) at", "under defences", "dim 1 iter")] == [
        3,
        2,
        4,
    ]
    assert "Training cost" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train cbla --data absent --target 1 --out run", "no folder absent"),
        ("train cbla --data data --target 1 --out run --surrogate resnot", "unknown model"),
        ("train cbla --data data --target 1 --out run --eps 16", "16/255"),
        ("train cbla --data data --target 1 --out data", "other files"),
        ("train other --data data --target 1 --out run", "method must"),
        ("generate run --data data --out out --eps 1/0", "eps must be a number"),
        ("generate run --data data --out out --eps 0.001", "below 1/255"),
        ("evaluate run --data data --victims resnet50", "no run in"),
        ("study absent --out out", "cbla-table1"),
        ("import gap netG.pth --target 1 --surrogate resnet50 --out run", "method must"),
        ("demo --out data", "not empty"),
    ],
)
def test_mistakes_get_one_line(cli, tmp_path, line, message):
    write_images(tmp_path / "data", ["a.png"])
    with pytest.raises(SystemExit, match=rf"^error: [^\n]*{message}[^\n]*$"):
        cli(line)


def test_doctor(cli):
    assert "sic_views" in cli("doctor")


def test_doctor_checks_the_kernels(cli, monkeypatch):
    assert cli("doctor --check").count("\nok ") == len(check._CHECKS)
    monkeypatch.setattr("advfast.check.smooth_project", None)
    with pytest.raises(SystemExit, match="1"):
        cli("doctor --check")


def test_help_imports_nothing_heavy():
    code = "import sys, advfast.cli; sys.exit(bool({'torch', 'numpy'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.hub
@pytest.mark.slow
def test_demo(cli, tmp_path):
    assert "black-box mean" in cli("demo --minutes 0.01")
    assert read_pixels(tmp_path / "runs/demo-1/examples.png").float().std() > 10
