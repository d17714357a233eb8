import numpy as np
import pytest
import torch
from torch import nn

import advfast
from advfast.errors import InputError
from advfast.evasion.batch import Ball
from advfast.robustness import schedule
from advfast.robustness.judge import in_8_bits
from advfast.transfer import Classifier, Iterative
from tests.robustness.models import Linear, audit, data, radii
from tests.toys import trades_mnist

EPS = 4 / 255


def names(result):
    return [finding.name for finding in result.findings]


def survivors(result):
    return [eps is None for eps in result.broken_at]


@pytest.mark.parametrize(("norm", "eps"), [("linf", EPS), ("l2", 0.1)])
@pytest.mark.parametrize("classes", [2, 3, 12])
def test_it_finds_the_exact_robust_accuracy(classes, norm, eps):
    model, (images, labels) = Linear(classes), data(classes, 30)
    result, robust = audit(model, classes, 30, eps=eps, norm=norm), radii(classes, norm, 30) > eps
    assert 0 < robust.sum() < 28
    assert survivors(result) == robust.tolist()
    assert (result.clean_accuracy.hits, result.robust_accuracy.hits) == (28, robust.sum())
    assert torch.equal(model(result.adversarial).argmax(1) == labels, robust)
    assert torch.equal(result.adversarial[robust], images[robust])
    change = (result.adversarial - images).flatten(1)
    assert change.norm(torch.inf if norm == "linf" else 2, 1).max() <= eps + 1e-6
    assert sum(attack.broken for attack in result.curve[0].attacks) == 28 - robust.sum()
    assert not result.findings


@pytest.mark.slow
def test_a_curve_takes_up_what_smaller_budgets_left():
    result = audit(Linear(), eps="8/255,0.5/255,3/255")
    exact = [int((radii() > levels / 255).sum()) for levels in (0.5, 3, 8)]
    assert [point.robust_accuracy.hits for point in result.curve] == exact
    assert [point.attacks[0].attacked for point in result.curve] == [58, *exact[:2]]
    assert result.eps == 8 / 255
    for least, radius in zip(result.broken_at, radii(), strict=True):
        assert least == next(
            (eps for eps in (0, 0.5 / 255, 3 / 255, 8 / 255) if radius < eps), None
        )
    # Below one grey level, no saved image differs from the clean one.
    assert result.curve[0].broken > result.curve[0].broken_in_8_bits == 0
    assert result.curve[2].broken_in_8_bits == result.curve[2].broken - result.curve[0].broken


@pytest.mark.parametrize(("norm", "eps"), [("linf", 2.6 / 255), ("l2", 0.05)])
def test_8_bit_images_are_on_the_grid_and_within_the_budget(norm, eps):
    ball, clean = Ball(norm, eps), torch.randint(9, 240, (50, 3, 4, 4)) / 255
    saved, within = in_8_bits(clean + ball.filled(torch.randn_like(clean)), clean, ball)
    assert within.all()
    assert torch.equal(saved, (255 * saved).round() / 255)
    assert 0.5 * eps < ball.length(saved - clean).min() <= ball.length(saved - clean).max() <= eps


@pytest.mark.slow
def test_the_full_schedule_gives_every_survivor_every_attack():
    result = audit(Linear(), eps=EPS, schedule="full")
    left = int((radii() > EPS).sum())
    assert (result.robust_accuracy.hits, result.precision) == (left, "fp32")
    last = result.curve[0].attacks[-1]
    assert (last.name, last.attacked) == ("Square", left)


def test_the_fast_schedule_spares_far_images():
    attacked = {x.name: x.attacked for x in audit(Linear(), eps=2 / 255).curve[0].attacks}
    assert attacked["targeted APGD"] < attacked["APGD-CE"] < attacked["Square"]


def no_grad(x):
    with torch.no_grad():
        return x + 0


def outside_torch(x):
    return torch.from_numpy(x.detach().numpy())


def one_hot(logits):
    return nn.functional.one_hot(logits.argmax(1), 5).float()


@pytest.mark.parametrize(
    ("before", "after", "finding"),
    [
        (lambda x: (255 * x).round() / 255, None, "zero gradient"),
        (lambda x: (255 * x).round_().byte() / 255, None, "missing gradient"),
        (torch.Tensor.detach, None, "missing gradient"),
        (no_grad, None, "missing gradient"),
        (None, one_hot, "missing gradient"),
        (None, lambda y: (1e4 * (y - y.amax(1, True))).clamp(min=-1), "zero gradient"),
        (None, lambda y: 1000 * y, "saturated"),
        (None, lambda y: (1000 * y).softmax(1), "saturated"),
    ],
)
def test_a_hidden_gradient_is_no_defence(before, after, finding):
    result = audit(Linear(5, before, after), eps=30 / 255)
    assert (result.clean_accuracy.hits, result.robust_accuracy.hits) == (58, 0)
    assert names(result) == [finding]


def test_square_takes_over_where_no_gradient_can_be_had():
    result = audit(Linear(5, outside_torch), eps=30 / 255)
    assert (result.robust_accuracy.hits, names(result)) == (0, ["missing gradient"])


@pytest.mark.slow
def test_a_misleading_gradient_is_found_out():
    result = audit(Linear(5, lambda x: 2 * x.detach() - x), eps=EPS)
    assert names(result) == ["Square beats the gradients"]
    assert result.curve[0].attacks[-1].name == "Square in full"
    assert result.robust_accuracy.hits <= (radii() > EPS).sum() + 2


def test_bare_labels_need_a_surrogate():
    model = Linear(5, outside_torch, one_hot)
    with pytest.raises(InputError, match="logits, or give surrogates"):
        audit(model)
    surrogate = Classifier(Linear(), name="twin")
    attack = Iterative("mim", target=None, surrogate=Classifier(Linear(), 4), iterations=1)
    counts = audit(model, eps=40 / 255, surrogates=surrogate).curve[0].attacks
    assert [count.name for count in counts] == ["noise", "APGD from twin"]
    counts = audit(model, eps=40 / 255, surrogates=surrogate, attacks=attack).curve[0].attacks
    assert counts[1].name == "mim"
    assert counts[1].broken > 20


@pytest.mark.slow
def test_scores_that_nothing_moves_are_named():
    model = Linear(5, lambda x: (255 * outside_torch(x)).round() / 255)
    result = audit(model, count=8, eps=0.2 / 255)
    assert result.robust_accuracy == result.clean_accuracy
    assert names(result) == ["missing gradient", "flat scores"]


@pytest.mark.slow
def test_a_random_model_is_scored_by_its_mean_over_fresh_draws():
    model = Linear(2, lambda x: x + 0.05 * torch.randn_like(x))
    first, again = (audit(model, 2, 200, eps=EPS, draws=2) for _ in range(2))
    assert first == again
    assert (names(first), first.draws) == (["random"], 8)
    gap = model.weight.detach().diff(dim=0)
    for rate, eps in ((first.clean_accuracy, 0), (first.robust_accuracy, EPS)):
        leads = (radii(2, count=200) - eps) * gap.norm(1) / (0.05 * gap.norm())
        assert rate.value == pytest.approx(float(torch.special.ndtr(leads).mean()), abs=0.03)


def test_only_the_plain_module_can_break_an_image(monkeypatch):
    def with_a_wrong_search(exact, rough, *rest):
        return schedule.Schedule(exact, type(rough)(lambda x: -exact.model(x)), *rest)

    monkeypatch.setattr("advfast.robustness.auditing.Schedule", with_a_wrong_search)
    assert audit(Linear(), count=10, eps=1e-6).robust_accuracy.hits == 8


def test_bf16_is_left_where_it_would_find_less():
    fine = Linear(5, lambda x: x - 0.5 + 300, lambda y: y - 299.5 * Linear().weight.sum(1).detach())
    assert audit(fine, count=10, eps=30 / 255).precision == "fp32"
    assert audit(Linear(), count=10, eps=30 / 255, precision="bf16").precision == "bf16"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eps": 8}, "8/255"),
        ({"eps": 0}, "above 0"),
        ({"norm": "l2"}, "needs an eps"),
        ({"norm": "l1"}, "linf"),
        ({"data": data()[0]}, "needs labels"),
        ({"data": (data()[0], (data()[1] + 2) % 5)}, "order"),
        ({"surrogates": Linear(3)}, "classes"),
        ({"attacks": "nowhere"}, "no run"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(InputError, match=message):
        audit(Linear(), **options)


@pytest.mark.slow
def test_the_trades_model_on_200_digits(real_data):
    """torchattacks' APGD, APGDT, FAB and Square leave 182, and APGD alone 183."""
    digits = np.load(real_data / "mnist-trades/test.npz")
    given = digits["images"][:200], digits["labels"][:200]
    result = advfast.audit(trades_mnist(real_data), data=given, eps=0.3, progress=False)
    assert result.robust_accuracy.hits in (181, 182)
