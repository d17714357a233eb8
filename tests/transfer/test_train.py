import json

import pytest
import torch
import torch.nn.functional as F

from advfast.errors import InputError
from advfast.models.classifier import FrozenClassifier
from advfast.ops import sample_views, sic_views
from advfast.settings.transfer import Recipe
from advfast.transfer import Attack, evaluate, train
from advfast.transfer.generator.model import Generator
from advfast.transfer.methods.cbla import Cbla
from tests.toys import SIZE, colour_classifier

FORMULAS = {
    "cosine": lambda z: 1 - F.cosine_similarity(z, torch.eye(4)[1:2]).mean(),
    "ce": lambda z: F.cross_entropy(z, torch.ones(len(z), dtype=torch.long)),
    "logit": lambda z: -z[:, 1].mean(),
}


@pytest.mark.parametrize("loss", FORMULAS)
@pytest.mark.parametrize("views", ["sic", "none"])
def test_loss_is_the_sum_over_views(loss, views):
    recipe, model = Recipe(loss=loss, views=views, width=2), colour_classifier(10)
    generator, clean = Generator(recipe, SIZE), torch.rand(3, 3, SIZE, SIZE)
    method = Cbla(generator, FrozenClassifier(model, torch.device("cpu")), 1, recipe)
    torch.manual_seed(1)
    ((_, actual, _),) = method.losses(clean, 0.0)
    torch.manual_seed(1)
    batches = sic_views(generator(clean, 10 / 255), sample_views(3)).chunk(3)
    terms = [FORMULAS[loss](model.module.eval()(batch)) for batch in batches]
    torch.testing.assert_close(actual, sum(terms) if views == "sic" else terms[0])


@pytest.mark.parametrize("generator", ["unet", "resnet"])
@pytest.mark.parametrize("recipe", ["paper", "fast"])
def test_every_recipe_learns(quick_train, photos, recipe, generator):
    rate = {"lr": 0.02} if recipe == "paper" else {}
    attack = quick_train(
        recipe=recipe, generator=generator, width=4, steps=40, batch_size=4, eps=16 / 255, **rate
    )
    (result,) = evaluate(attack, data=photos, victims=colour_classifier(2), progress=False)
    assert result.black_box_mean == 1


def test_a_seed_repeats(quick_train):
    surrogate = colour_classifier()
    runs = [quick_train(seed=seed, surrogate=surrogate, device="cpu") for seed in (5, 5, 6)]
    first, again, other = ((run.folder / "weights.safetensors").read_bytes() for run in runs)
    assert first == again != other


def test_the_run_records_its_recipe(quick_train):
    attack = quick_train(loss="ce", views="none")
    assert Attack(attack.folder).recipe == "paper (width=2, loss=ce, views=none)"
    settings = json.loads((attack.folder / "settings.json").read_text())
    paper = {"eps": 10 / 255, "lr": 5e-4, "betas": [0.5, 0.999], "batch_size": 16, "crop": None}
    assert settings["format_version"] == 1
    assert settings["recipe"].items() >= paper.items()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"eps": 16}, "/255"),
        ({"target": 4}, "outside 0 to 3"),
        ({"recipe": "slow"}, "recipe must"),
        ({"loss": "hinge"}, "loss must"),
        ({"colour": 1}, "unknown setting"),
        ({"batch_size": 0}, "above 0"),
        ({"steps": 1, "epochs": 1}, "only one"),
        ({"device": "tpu"}, "device"),
    ],
)
def test_bad_settings_leave_no_folder(photos, tmp_path, change, message):
    good = {"data": photos, "target": 0, "surrogate": colour_classifier(), "out": tmp_path / "run"}
    with pytest.raises(InputError, match=message):
        train("cbla", **good | change)
    assert not (tmp_path / "run").exists()
