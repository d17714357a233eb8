"""No form of a model's output or gradient may make a weak model look robust."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from advfast.errors import InputError
from advfast.transfer import Classifier, Iterative, evaluate, generate, train
from advfast.transfer.method import log_odds_against
from tests.toys import Matcher, write_patterns

EPS = 8 / 255


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_patterns(tmp_path_factory.mktemp("patterns"))


def score(module, data, run="mim", **options):
    model = Classifier(module, 12)
    if run == "mim":
        options = {"surrogate": model, "iterations": 8, "target": None} | options
    (result,) = evaluate(run, data=data, victims=model, eps=EPS, progress=False, **options)
    return result.victims[0]


def trained(method, module, data, out, **options):
    options = {"target": None, "recipe": "fast", "steps": 30, "batch_size": 5, "eps": EPS} | options
    model = Classifier(module, 12)
    return train(method, data=data, surrogate=model, out=out, progress=False, fade=1, **options)


def test_the_loss_has_the_direction_of_the_cross_entropy():
    logits, classes = (3 * torch.randn(50, 7)).requires_grad_(), torch.randint(7, (50,))
    (ours,) = torch.autograd.grad(log_odds_against(logits, classes).sum(), logits)
    (theirs,) = torch.autograd.grad(F.cross_entropy(logits.double(), classes), logits)
    torch.testing.assert_close(F.normalize(ours), F.normalize(theirs))


@pytest.mark.parametrize("gain", [1e-9, 1, 1e5])
@pytest.mark.parametrize("squash", [lambda z: z, torch.nn.Softmax(1), torch.nn.LogSoftmax(1)])
@pytest.mark.parametrize("target", [None, 2])
def test_mim_fools_at_any_scale(data, gain, squash, target):
    victim = score(Matcher(after=lambda z: squash(gain * z)), data, target=target)
    assert (victim.clean_accuracy.value, victim.asr.value) == (1, 1)


@pytest.mark.parametrize("gain", [1e-15, 1e4])
@pytest.mark.parametrize(("method", "target"), [("gap", None), ("cda", None), ("m3d", 1)])
def test_trainings_fool_at_any_scale(data, tmp_path, method, target, gain):
    module = Matcher(after=lambda z: gain * z)
    steps = 8 if method == "m3d" else 30
    attack = trained(method, module, data, tmp_path, target=target, steps=steps, width=2)
    assert score(module, data, attack).asr.value >= 0.8


def test_a_binary_model_is_attacked_and_trained_against(tmp_path):
    data = write_patterns(tmp_path / "data", 2)
    module = Matcher(after=lambda z: (z[:, 1] - z[:, 0]).sigmoid(), classes=2)
    assert score(module, data).accuracy.value == 0
    attack = trained("pattern", module, data, tmp_path / "run", target=0)
    assert score(module, data, attack).asr.value == 1


@pytest.mark.parametrize("before", [torch.Tensor.detach, lambda x: (255 * x).floor() / 255])
def test_no_gradient_stops_attacks_and_trainings(data, tmp_path, before):
    with pytest.raises(InputError, match="no gradient"):
        score(Matcher(before), data)
    ensemble = [Classifier(module, 12) for module in (Matcher(), Matcher(before))]
    with pytest.raises(InputError, match="no gradient"):
        score(Matcher(), data, surrogate=ensemble)
    with pytest.raises(InputError, match="no gradient"):
        trained("pattern", Matcher(before), data, tmp_path / "run")
    assert not (tmp_path / "run").exists()
    assert score(Matcher(before), data, surrogate=ensemble[0]).accuracy.value == 0


def test_a_gradient_that_only_training_lacks(data, tmp_path):
    module = Matcher(lambda x: x + (x.round() - x) * (len(x) != 8))  # 8 images are tried first
    with pytest.raises(InputError, match="every gradient"):
        trained("pattern", module, data, tmp_path, steps=2, views="none")
    assert not (tmp_path / "weights.safetensors").exists()


def test_one_image_without_a_gradient_stops_the_attack_unless_it_is_wrong_anyway():
    images = torch.cat([torch.rand(2, 3, 12, 12), torch.zeros(1, 3, 12, 12)])
    module = Matcher(lambda x: (x - 0.1).relu())
    attack = Iterative("mim", target=None, surrogate=Classifier(module, 12), iterations=2)
    labels = module(images).argmax(1)
    with pytest.raises(InputError, match="on 1 of a batch of 3"):
        attack(images, labels=labels)
    assert attack(images, labels=(labels + 1) % 5)[2].max() == 0


def test_infinite_logits_are_refused_and_a_masked_class_is_not(data, tmp_path):
    infinite = Matcher(after=lambda z: 1e38 * z.square())
    with pytest.raises(InputError, match="infinite"):
        score(infinite, data)
    with pytest.raises(InputError, match="infinite"):
        trained("pattern", infinite, data, tmp_path)
    masked = Matcher(after=lambda z: F.pad(z, (0, 1), value=-torch.inf))
    assert score(masked, data).accuracy.value == 0


@pytest.mark.parametrize(
    "noise",
    [
        lambda z: torch.randn_like(z),
        lambda z: torch.from_numpy(np.random.randn(*z.shape)).float(),
        lambda z: torch.tensor([[random.gauss(0, 1) for _ in row] for row in z]),
    ],
)
def test_a_seed_repeats_a_random_victim(data, noise):
    module = Matcher(after=lambda z: z + 4 * noise(z))
    state = torch.get_rng_state()
    results = [score(module, data, iterations=1, seed=seed) for seed in (1, 1, 2, 3, 4)]
    assert results[0] == results[1]
    assert len(set(results)) > 1
    assert torch.equal(state, torch.get_rng_state())


def test_within_inference_mode(data, tmp_path):
    with torch.inference_mode():
        module, images = Matcher(), torch.rand(2, 3, 12, 12)
        assert score(module, data).accuracy.value == 0
        assert score(module, data, trained("pattern", module, data, tmp_path, target=0)).asr.hits
        attack = Iterative("mim", target=None, surrogate=Classifier(module, 12), iterations=1)
        assert not torch.equal(attack(images, labels=torch.tensor([0, 1])), images)


def test_labels_of_any_integer_type_and_round_off_beyond_the_range():
    attack = Iterative("mim", target=None, surrogate=Classifier(Matcher(), 12), iterations=2)
    images, labels = torch.rand(3, 3, 12, 12).round(), torch.tensor([4, 0, 2])
    expected = attack(images, labels=labels)
    for given in (labels.int(), labels.numpy().astype("u1"), labels.tolist(), labels[:, None]):
        assert torch.equal(attack(images * (1 + 1e-6) - 5e-7, labels=given), expected)
    for bad in ([1, 2], [1, 2, 5], [1, 2, -1], [1, 2, 0.5], [*"abc"]):
        with pytest.raises(InputError, match="labels must"):
            attack(images, labels=bad)


def test_controls_need_no_surrogate(data, tmp_path):
    victim = score(Matcher(), data, "noise")
    assert (victim.white_box, victim.clean_accuracy.value) == (False, 1)
    assert len(generate("clean", data=data / "0", out=tmp_path, progress=False)) == 6
