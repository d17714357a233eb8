import json

import pytest
import timm
from safetensors.torch import save_file

from tests.toys import read_pixels, write_images


def test_train_and_attack(cli, tmp_path):
    write_images(tmp_path, [f"{row}.jpg" for row in range(8)])
    rows = [
        f"{row}.jpg;costs $5^ or $6 for a {name};{name}"
        for row, name in enumerate(["cat", "dog"] * 4)
    ]
    (tmp_path / "pairs.csv").write_text("\n".join(["Image;Text;Labels", *rows]))
    save_file(timm.create_model("test_resnet").state_dict(), "mine.safetensors")
    backbone = "--backbone test_resnet=mine.safetensors"
    cli(f"retrieval train dcmh --data pairs.csv {backbone} --split 2,6 --steps 2 --out model")
    common = "model --data pairs.csv --iterations 1,2 --words 1"
    table = cli(f"retrieval attack regenet,dacm {common} --steps 1 --no-gcn --out a")
    for part in ("I→T", "T→I", "clean", "chance", "noise", "DACM-style", "inferred", "PER"):
        assert part in table
    assert read_pixels(tmp_path / "a/top-results.png").float().std() > 10
    result = json.loads(cli(f"retrieval attack regenet {common} --generator a --out b --json"))
    assert [task["budget"] for task in result["tasks"]] == ["8/255", "1 word"]
    with pytest.raises(SystemExit, match="not empty"):
        cli(f"retrieval attack pgd {common} --out a")


@pytest.mark.hub
@pytest.mark.slow
def test_demo(cli):
    assert "This data is generated" in cli("demo retrieval --minutes 0.01")


OWN = """
import torch
from advfast.retrieval.crossmodal import Encoders

def pairs():
    for row in range(20):
        yield torch.eye(2)[row % 2] + row / 99, ["a red cat", "a blue dog"][row % 2], "xy"[row % 2]

def _text(texts):
    return torch.tensor([[text.count("cat"), text.count("dog")] for text in texts]) + 0.1

def model():
    return Encoders(torch.nn.Identity(), _text, outputs="embeddings")
"""


def test_own_code_in_three_calls(cli, tmp_path):
    (tmp_path / "mine.py").write_text(OWN)
    data = "--data mine.py:pairs"
    cli(f"retrieval train regenet --model mine.py:model {data} --target y --steps 2 --out run")
    cli(f"retrieval train cmhh {data} --steps 2 --out hashing")
    options = f"{data} --iterations 4 --eps 2 --modalities image --victims hashing"
    table = cli(f"retrieval evaluate run,dhta mine.py:model {options}")
    for part in ("mine.py:model; embeddings", "target y", "t-MAP of unseen", "DHTA", "32 bits"):
        assert part in table
    assert "wrote 2 file(s)" in cli(f"retrieval generate run {data} --words 1 --out new")
    with pytest.raises(SystemExit, match="attack only the modality image"):
        cli(f"retrieval evaluate pgd mine.py:model {data} --victims hashing")
