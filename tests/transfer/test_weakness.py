"""PGD, APGD and Square as rows, and the mark on an attack that shows nothing."""

import pytest
import torch

from advfast.errors import InputError
from advfast.report.transfer import evaluation_text
from advfast.transfer import Classifier, Iterative, evaluate
from tests.robustness.models import Linear, data, radii


def score(*attacks, victims=None, **options):
    victims = victims or [Linear()]
    return evaluate(*attacks, data=data(count=200), victims=victims, progress=False, **options)


def marks(result):
    return [victim.too_weak for victim in result.victims]


@pytest.mark.parametrize(("method", "iterations"), [("pgd", 20), ("apgd", 20), ("square", 400)])
def test_rows_near_the_exact_robust_accuracy_and_are_not_marked(method, iterations):
    (result,) = score(method, eps=1 / 255, iterations=iterations)
    exact = int((radii(count=200) > 1 / 255).sum())
    assert (
        100 < exact <= result.victims[0].accuracy.hits <= exact + 12
    )  # they aim at one class only
    assert (result.target, marks(result)) == (None, [None])  # though it fails on most images
    (result,) = score(method, eps=60 / 255, iterations=iterations, target=1)
    assert result.victims[0].asr.value == 1


def test_only_square_does_without_a_gradient():
    rounding = Linear(5, lambda x: (255 * x).round() / 255)
    with pytest.raises(InputError, match="no gradient"):
        score("apgd", victims=[rounding])
    assert score("square", victims=[rounding], eps=40 / 255)[0].victims[0].accuracy.hits == 0


def test_no_better_than_noise():
    def shake(images, labels, eps):
        return images + eps * torch.randn_like(images).sign()

    shaken, noise = score(shake, "noise")
    assert (marks(shaken), marks(noise)) == (["it does no better than noise"], [None])
    assert "too weak to tell anything about Linear" in evaluation_text([shaken])
    rows = evaluation_text([shaken, noise]).splitlines()
    assert ["†" in row for row in rows[3:6]] == [True, False, True]  # the last is the note


@pytest.mark.parametrize("among_victims", [True, False])
def test_failing_on_its_own_surrogate(among_victims):
    class Timid(Iterative):
        def perturb(self, clean, eps, labels):
            return super().perturb(clean, eps / 5, labels)

    twin = Linear()
    twin.weight.data *= 1.001
    attack = Timid("mim", target=None, surrogate=Classifier(Linear(), 4), iterations=3)
    (result,) = score(attack, victims=[twin, *[Linear()] * among_victims], eps=5 / 255)
    assert set(marks(result)) == {"it fails on its own surrogate"}
