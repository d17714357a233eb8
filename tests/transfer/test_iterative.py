import pytest
import torch
from torch import nn

from advfast.errors import InputError
from advfast.transfer import Classifier, Iterative, evaluate, generate
from advfast.transfer.defences import Defence, load_defence
from tests.toys import SIZE, colour_classifier, read_pixels


def small_net():
    layers = (nn.Conv2d(3, 8, 3, stride=2), nn.Tanh(), nn.Flatten(), nn.Linear(8 * 15 * 15, 5))
    return nn.Sequential(*layers).eval()


def make(method, model, target, iterations=12):
    surrogate = Classifier(model, size=SIZE)
    return Iterative(
        method, target=target, surrogate=surrogate, iterations=iterations, precision="fp32"
    )


@pytest.mark.parametrize("target", [2, None])
def test_mim_agrees_with_torchattacks(target):
    torchattacks = pytest.importorskip("torchattacks")
    model, clean = small_net(), torch.randint(256, (4, 3, SIZE, SIZE)) / 255
    labels = torch.tensor([0, 1, 3, 4])
    theirs = torchattacks.MIFGSM(model, eps=16 / 255, alpha=2 / 255, steps=12, decay=1.0)
    if target is not None:
        theirs.set_mode_targeted_by_label(quiet=True)
    expected = theirs(clean, labels if target is None else torch.full((4,), target))
    ours = make("mim", model, target)(clean, 16 / 255, labels)
    assert ((ours - expected).abs() < 1e-5).float().mean() > 0.999


def test_dim_differs_from_mim_and_not_by_batch():
    model, clean = small_net(), torch.randint(256, (4, 3, SIZE, SIZE)) / 255
    dim = make("dim", model, 2)
    whole = dim(clean)
    assert (model(whole).argmax(1) == 2).all()
    assert (whole != make("mim", model, 2)(clean)).float().mean() > 0.1
    assert (whole[2:] == dim(clean[2:])).float().mean() > 0.999


@pytest.mark.parametrize("transform", [lambda x: x.flip(1), None])
def test_gradients_pass_through_a_defence(transform):
    model, clean = small_net(), torch.randint(20, 230, (2, 3, SIZE, SIZE)) / 255
    attack = make("mim", model, 2, iterations=1)
    aware = attack.adapted(
        Defence("test", transform) if transform else load_defence("rp", torch.device("cpu"))
    )
    assert attack.defence.name == "none"
    if transform:  # straight-through: the gradient at the defended image
        torch.testing.assert_close(aware(clean) - clean, attack(clean.flip(1)) - clean.flip(1))
    assert not torch.equal(aware(clean), attack(clean))
    assert not torch.equal(aware(clean), clean)


def test_broken_gradients_are_an_error():
    with pytest.raises(FloatingPointError):
        make("mim", colour_classifier(float("nan")).module, 0, 1)(torch.rand(1, 3, SIZE, SIZE))


def test_named_methods_follow_the_first_run(attack, photos):
    victims = [colour_classifier(), colour_classifier(2, "other")]
    results = evaluate(attack, "clean", "NOISE", data=photos, victims=victims)
    assert [(r.method, r.target, r.black_box_mean) for r in results] == [
        ("cbla", 0, 1), ("clean", 0, 0), ("noise", 0, 0),
    ]  # fmt: skip
    assert all(result.victims[0].white_box for result in results)
    with pytest.raises(InputError, match="needs a target"):
        evaluate("mim", data=photos, victims=victims)
    with pytest.raises(InputError, match="was trained for"):
        evaluate(attack, data=photos, victims=victims, target=1)


def test_only_iterative_attacks_adapt(attack, photos):
    options = {"data": photos, "victims": colour_classifier(), "defences": "rp", "adapt": True}
    results = evaluate(attack, "mim", surrogate=colour_classifier(), iterations=2, **options)
    assert [(r.defence, r.adapted) for r in results] == [
        ("none", False), ("rp", False), ("none", False), ("rp", True),
    ]  # fmt: skip
    with pytest.raises(InputError, match="only iterative attacks"):
        evaluate(attack, **options)


@pytest.mark.parametrize(("method", "target"), [("noise", 0), ("dim", "none")])
def test_saved_images_of_named_methods_are_the_scored_ones(photos, tmp_path, method, target):
    model = Classifier(small_net(), size=SIZE)
    options = {"data": photos, "target": target, "surrogate": model}
    options |= {"iterations": 3} if method == "dim" else {}
    paths = generate(method, out=tmp_path, batch_size=3, **options)
    change = read_pixels(paths[0]).int() - read_pixels(photos / "0/a.png")
    assert change.abs().max() == 16
    direct = evaluate(method, victims=model, batch_size=4, **options)
    assert direct == evaluate(method, victims=model, saved=tmp_path, **options)
