import numpy as np
import pytest
import torch
import torch.nn.functional as F

from advfast.errors import InputError
from advfast.models.classifier import FrozenClassifier
from advfast.models.preprocessing import Preprocessing
from advfast.report.transfer import evaluation_text
from advfast.transfer import Classifier, evaluate
from advfast.transfer.evaluation import sanity
from advfast.transfer.evaluation.store import read_evaluations, write_evaluations
from tests.toys import Matcher, colour_classifier, write_images, write_patterns


def clean(victim, data, **options):
    (result,) = evaluate("clean", data=data, victims=victim, progress=False, **options)
    return result


def refusals(classes, count, accuracy, trials=200):
    random, refused = np.random.default_rng(0), 0
    for _ in range(trials):
        labels = random.integers(classes, size=count)
        wrong = (labels + random.integers(1, classes, count)) % classes
        predicted = np.where(random.random(count) < accuracy, labels, wrong).tolist()
        try:
            sanity.check_class_order("m", predicted, labels.tolist())
            sanity.check_above_chance("m", predicted, labels.tolist(), classes)
        except InputError:
            refused += 1
    return refused / trials


@pytest.mark.parametrize(
    ("classes", "count", "accuracy"),
    [
        (2, 6, 0.65),
        (2, 40, 0.65),
        (2, 1000, 0.58),
        (10, 5, 0.35),
        (10, 300, 0.2),
        (100, 500, 0.08),
    ],
)
def test_an_honest_weak_model_passes(classes, count, accuracy):
    assert refusals(classes, count, accuracy) <= 0.03


@pytest.mark.parametrize(
    ("classes", "count", "accuracy"),
    [(2, 10, 0), (2, 400, 0.5), (10, 100, 0.1), (10, 6000, 0.108), (1000, 20, 0.001)],
)
def test_chance_is_refused(classes, count, accuracy):
    assert refusals(classes, count, accuracy, 50) >= 0.9


def test_an_untrained_model_passes_only_on_purpose(tmp_path):
    data, constant = write_patterns(tmp_path, each=16), Matcher(after=lambda z: 0 * z)
    with pytest.raises(InputError, match=r"16 of 80.*chance is 20"):
        clean(Classifier(constant, 12), data)
    result = clean(Classifier(constant, 12), data, check_accuracy=False)
    assert result.victims[0].clean_accuracy.hits == 16


def test_two_exchanged_classes_are_refused(tmp_path):
    data = write_patterns(tmp_path, each=8, folder=[0, 3, 2, 1, 4].__getitem__)
    with pytest.raises(InputError, match=r"another class order.* 1 as 3"):
        clean(Classifier(Matcher(), 12), data)


def test_a_better_preprocessing_is_named(tmp_path):
    data = write_patterns(tmp_path)
    with pytest.raises(InputError, match=r"6 of 30.*but 30 with another .12 px, mean"):
        clean(Classifier(Matcher(lambda x: x / 2 + 0.5), 12), data)
    cropping = Matcher(lambda x: x[:, :, :12, :12])
    with pytest.raises(InputError, match="@size=12@mean=0@std=1"):
        clean(Classifier(cropping, 40), data)


def test_a_noisy_victim_is_not_told_to_drown_its_noise(tmp_path):
    victim = Classifier(Matcher(lambda x: x + 0.15 * torch.randn_like(x)), 12)
    (result,) = clean(victim, write_patterns(tmp_path, each=12)).victims
    assert 0.3 < result.clean_accuracy.value < 0.8


def test_results_keep_and_show_the_preprocessing(tmp_path):
    victim = Classifier(Matcher(lambda x: x / 2 + 0.5), 12, 0.5, 0.5, "mine")
    result = clean(victim, write_patterns(tmp_path / "data"), surrogate=victim)
    write_evaluations(tmp_path / "a.json", [result])
    (stored,) = read_evaluations(tmp_path / "a.json")
    expected = Preprocessing(12, (0.5,) * 3, (0.5,) * 3)
    assert stored.victims[0].preprocessing == stored.surrogate_preprocessing == expected
    assert stored.as_dict()["victims"][0]["preprocessing"]["size"] == 12
    for text in evaluation_text([stored]), evaluation_text([stored, stored]):
        assert text.count("preprocessing of mine: 12 px, mean 0.5, std 0.5") == 1


@pytest.mark.parametrize("fault", ["stale", "not random"])
def test_a_fast_form_that_differs_from_the_module_is_refused(tmp_path, monkeypatch, fault):
    kept = {}

    def fast(model, dtype):
        def stale(x):
            return kept.setdefault("first", model(x))

        return stale if fault == "stale" else Matcher()

    monkeypatch.setattr("advfast.models.classifier.Frozen", fast)
    noise = 0 if fault == "stale" else 1
    victim = Classifier(Matcher(after=lambda z: z + noise * torch.randn_like(z)), 12)
    with pytest.raises(InputError, match="% off" if fault == "stale" else fault):
        clean(victim, write_patterns(tmp_path), batch_size=10)


def test_a_background_class(tmp_path):
    def imagenet(background):
        return Classifier(Matcher(after=lambda z: F.pad(z, (background, 995), value=-99)), 12)

    wnids = ["n01440764", "n01443537", "n01484850", "n01491361", "n01494475"]
    data = write_patterns(tmp_path / "data", folder=wnids.__getitem__)
    rows = [f"{label}-{index},{label + 1}\n" for label in range(5) for index in range(6)]
    (tmp_path / "nips.csv").write_text("ImageId,TrueLabel\n" + "".join(rows))
    for background in (0, 1):
        for labels in (None, tmp_path / "nips.csv"):
            (result,) = evaluate(
                "mim", data=data, victims=[imagenet(0), imagenet(1)], labels=labels, iterations=8,
                surrogate=imagenet(background), target="goldfish", progress=False,
            )  # fmt: skip
            assert (result.target, result.target_name) == (1 + background, "goldfish")
            assert [(v.clean_accuracy.value, v.asr.value) for v in result.victims] == [(1, 1)] * 2


def test_training_images_are_marked(quick_train, tmp_path):
    names = [f"3/{index}.png" for index in range(6)]
    data = write_images(tmp_path / "data", [*names, "0/a.png"], (33, 33))
    copy, other = (write_images(tmp_path / str(n), [*names, "0/a.png"], (n, n)) for n in (33, 34))
    whole, part = quick_train(data=data, target=1), quick_train(data=data, target=1, max_images=3)

    def seen(run, folder, **options):
        return evaluate(run, data=folder, victims=colour_classifier(), **options)[0]

    assert [seen(whole, folder).training_images for folder in (copy, data / "3", other)] == [
        7,
        6,
        0,
    ]
    assert seen(whole, data, max_images=2).training_images == 2
    result = seen(part, data)
    assert "trained on 3 of the images" in evaluation_text([result])
    text = evaluation_text([result] * 2)
    assert "(not held out)" in text


def test_bf16_victims_pass_the_comparison():
    model = FrozenClassifier(colour_classifier(), torch.device("cpu"), torch.bfloat16)
    images = torch.rand(4, 3, 32, 32)
    sanity.check_against_plain(model, images, model(images))
    with pytest.raises(InputError, match="% off"):
        sanity.check_against_plain(model, images, -model(images))
