"""What `train` does when it is told nothing: its recipe, and its check on held-back images."""

import json
from unittest.mock import patch

import pytest
import torch

from advfast.data.held_back import held_count, split
from advfast.transfer import evaluate, train
from advfast.transfer.methods.cbla import Cbla
from advfast.transfer.white_box import WhiteBox
from tests.toys import SIZE, colour_classifier

IMAGES = 0.4 + 0.2 * torch.rand(80, 3, SIZE, SIZE, generator=torch.Generator().manual_seed(0))


def trained(out, **options):
    usual = {"data": IMAGES, "surrogate": colour_classifier(), "target": 0, "precision": "fp32"}
    return train("cbla", out=out, device="cpu", **usual | options)


@pytest.mark.parametrize("images", [1, 49, 50, 639, 100_000])
def test_each_image_is_on_one_side(images):
    kept, held = split(images, held_count(images))
    assert sorted(kept + held) == list(range(images))
    assert len(held) == {50: 5, 639: 63, 100_000: 64}.get(images, 0)


@pytest.mark.parametrize("target", [0, None])
def test_the_default_is_fast_and_reports_on_images_that_it_never_saw(tmp_path, capsys, target):
    seen, loss = set(), Cbla.loss

    def watched(self, batch, progress):
        seen.update(batch[:, 0, 0, 0].tolist())
        return loss(self, batch, progress)

    with patch.object(Cbla, "loss", watched):
        attack = trained(tmp_path, steps=80, target=target)
    held = IMAGES[[x not in seen for x in IMAGES[:, 0, 0, 0].tolist()]]
    model = colour_classifier().module.eval()
    before, after = (model(x).argmax(1) for x in (held, attack(held)))
    hits = int((after != before if target is None else after == target).sum())
    assert attack.recipe.startswith("fast")
    assert attack.white_box == WhiteBox(hits, 8, 16 / 255, held_back=True)
    printed = capsys.readouterr().err
    assert f"{hits} of 8 held-back images" in printed
    assert "too low" not in printed
    (result,) = evaluate(attack, data=(IMAGES, before[:1].expand(80)), victims=colour_classifier())
    assert result.training_images == 72


def test_a_weak_attack_is_called_so_even_without_progress(tmp_path, capsys):
    attack = trained(tmp_path, steps=1, eps=1 / 255, data=IMAGES[:9], progress=False)
    assert attack.white_box.too_low
    printed = capsys.readouterr().err
    assert "0 of 9 training images" in printed
    assert "too low to draw a conclusion" in printed
    assert "held_back" not in json.loads((tmp_path / "settings.json").read_text())["data"]
