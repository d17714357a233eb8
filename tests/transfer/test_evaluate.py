import pytest
import torch
from PIL import Image
from torch import nn

from advfast.data import images
from advfast.errors import InputError
from advfast.report.page import report
from advfast.transfer import Classifier, evaluate, generate
from advfast.transfer.evaluation.results import Rate
from advfast.transfer.evaluation.store import read_evaluations
from tests.toys import colour_classifier, read_pixels, write_images


def test_counts(attack, photos):
    never = colour_classifier(name="never")
    never.module[-1].bias.data[3] = 9
    larger = Classifier(colour_classifier(2).module, size=45)
    victims = [colour_classifier(name="renamed"), larger, never]
    (result,) = evaluate(attack, data=photos, victims=victims, batch_size=3)
    assert [victim.white_box for victim in result.victims] == [True, False, False]
    assert [victim.clean_accuracy for victim in result.victims] == [Rate(7, 10)] * 3
    assert [victim.asr for victim in result.victims] == [Rate(8, 8), Rate(8, 8), Rate(0, 8)]
    assert result.black_box_mean == 0.5


def test_several_runs_on_unlabelled_images(attack, quick_train, tmp_path):
    small = quick_train(surrogate=Classifier(colour_classifier().module, size=20), target=2)
    write_images(tmp_path, ["a.png", "b.jpg"], (50, 40))
    results = evaluate(attack, small, data=tmp_path, victims=colour_classifier())
    assert [(r.target, r.victims[0].asr) for r in results] == [(0, Rate(2, 2)), (2, Rate(0, 2))]
    assert results[0].victims[0].clean_accuracy is results[0].black_box_mean is None


def test_wilson_interval():
    assert Rate(81, 263).interval == pytest.approx((0.2553, 0.3662), abs=1e-4)  # Newcombe 1998


@pytest.mark.parametrize("levels", [3, 9, 16])
def test_saved_images_hold_the_budget_and_give_the_same_rates(attack, photos, tmp_path, levels):
    options = {"data": photos, "eps": (levels + 0.6) / 255}
    paths = generate(attack.folder, out=tmp_path / "out", clean_out=tmp_path / "clean", **options)
    assert paths[1] == tmp_path / "out/0/b.png"
    saved = torch.stack([read_pixels(path) for path in paths])
    clean = torch.stack([read_pixels(path) for path in sorted(photos.glob("*/*"))])
    assert (saved.int() - clean).abs().max() == levels
    assert torch.equal(read_pixels(tmp_path / "clean/0/b.png"), clean[1])
    assert torch.equal(attack(clean[:4] / 255, options["eps"]), saved[:4] / 255)

    victim = colour_classifier()
    (result,) = evaluate(attack, victims=victim, **options)
    assert [result] == evaluate(attack, victims=victim, saved=tmp_path / "out", **options)
    hits = victim.module.eval()(saved[2:] / 255).argmax(1) == 0
    assert result.victims[0].asr == Rate(hits.sum(), 8)
    with pytest.raises(InputError, match="beyond eps"):
        evaluate(attack, data=photos, victims=victim, saved=tmp_path / "out", eps=2 / 255)


def test_generate_replaces_nothing(attack, photos, tmp_path):
    write_images(tmp_path, ["3/6.png"])
    for out, message in [(tmp_path, "exists already"), (photos / "new", "lies within")]:
        with pytest.raises(InputError, match=message):
            generate(attack, data=photos, out=out)
    assert len(list(tmp_path.rglob("*.png"))) == 1


def test_refusals(attack, photos):
    other = Classifier(nn.Sequential(nn.Flatten(), nn.Linear(3, 9)), size=1)
    with pytest.raises(InputError, match="9 classes"):
        evaluate(attack, data=photos, victims=other)
    broken = colour_classifier(float("nan"))
    with pytest.raises(FloatingPointError, match="NaN"):
        evaluate(attack, data=photos, victims=broken)
    with pytest.raises(InputError, match="normalisation"):
        attack(torch.randn(1, 3, 32, 32))


@pytest.mark.slow
@pytest.mark.hub
def test_known_clean_accuracy(real_data, quick_train):
    attack = quick_train(surrogate="resnet50", target=24, steps=1, batch_size=1)
    (result,) = evaluate(attack, data=real_data / "nips2017", victims="resnet50.tv_in1k")
    assert result.victims[0].clean_accuracy == Rate(454, 500)
    assert result.victims[0].white_box


def test_an_unreadable_image_stops_the_scoring_unless_it_is_skipped(attack, tmp_path):
    data = write_images(tmp_path / "data", ["1/a.png", "3/b.png", "3/c.png"])
    (data / "1/a.png").write_bytes(b"not a picture")
    with pytest.raises(InputError, match=r"a\.png"):
        evaluate(attack, data=data, victims=colour_classifier())
    options = {"data": data, "skip_unreadable": True}
    with pytest.warns(UserWarning, match=r"a\.png"):
        (result,) = evaluate(attack, victims=colour_classifier(), **options)
    assert result.victims[0].clean_accuracy == result.victims[0].asr == Rate(2, 2)
    with pytest.warns(UserWarning, match=r"a\.png"):
        paths = generate(attack, out=tmp_path / "out", **options)
    assert paths == sorted(tmp_path.glob("out/*/*")) == [tmp_path / f"out/3/{n}.png" for n in "bc"]
    with pytest.warns(UserWarning, match=r"a\.png"):
        saved = evaluate(attack, victims=colour_classifier(), saved=tmp_path / "out", **options)
    assert saved == [result]


def test_labels_that_count_from_one_are_refused(attack, tmp_path):
    for index in range(30):
        (folder := tmp_path / str(index % 3 + 1)).mkdir(exist_ok=True)
        Image.new("RGB", (32, 32), ("red", "lime", "blue")[index % 3]).save(folder / f"{index}.png")
    with pytest.raises(InputError, match="off by one"):
        evaluate(attack, data=tmp_path, victims=colour_classifier())


def test_each_image_is_decoded_and_attacked_once(attack, photos, monkeypatch):
    decoded, attacked, read, perturb = [], [], images.read_image, attack.perturb
    monkeypatch.setattr(images, "read_image", lambda *a: decoded.append(a) or read(*a))
    monkeypatch.setattr(attack, "perturb", lambda x, *a: attacked.extend(x) or perturb(x, *a))
    victims = [colour_classifier(), colour_classifier(2)]
    results = evaluate(attack, "noise", data=photos, victims=victims, defences="jpeg,fd")
    assert len(decoded) == len(attacked) == 10
    assert [victim.name for victim in results[0].victims] == ["colour", "colour (2)"]


def test_other_pixels_under_the_same_names_are_other_images(attack, tmp_path):
    sizes = {"a": (32, 32), "copy": (32, 32), "larger": (40, 40)}
    folders = [write_images(tmp_path / name, ["3/x.png"], size) for name, size in sizes.items()]
    a, copy, larger = (evaluate(attack, data=f, victims=colour_classifier())[0] for f in folders)
    assert a.images == copy.images != larger.images


def test_results_in_out_make_a_report(attack, photos, tmp_path):
    options = {"data": photos, "victims": colour_classifier(2), "progress": False}
    results = evaluate(attack, "noise", out=tmp_path / "kept", **options)
    stored = [r for path in tmp_path.glob("kept/*/*.json") for r in read_evaluations(path)]
    assert sorted(stored, key=lambda result: result.method) == results
    assert report(tmp_path / "kept", out=tmp_path / "page.html")
    with pytest.raises(OSError, match="cannot write"):
        evaluate(attack, out=tmp_path / "page.html", **options)
