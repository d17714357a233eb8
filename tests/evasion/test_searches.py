import pytest
import torch
import torch.nn.functional as F
from scipy.optimize import linprog, minimize
from torch import nn

from advfast.evasion import losses
from advfast.evasion.batch import Ball, Rows, run
from advfast.evasion.fab import FAB, to_plane
from advfast.evasion.gradient import APGD, PGD
from advfast.evasion.objective import Objective
from advfast.evasion.square import Square


def rows_of(images, labels):
    index = torch.arange(len(images))
    return Rows(clean=images, label=labels, index=index, seed=1000 * index)


def never(rows):
    return rows.index < 0


def in_order(steps):
    ended = [rows for rows in steps if rows]
    rows = sum(ended[1:], ended[0])
    return rows[rows.index.argsort()]


def bumpy(values, classes=5):
    layers = nn.Flatten(), nn.Linear(values, 32), nn.Tanh(), nn.Linear(32, classes)
    model = nn.Sequential(*layers).double().requires_grad_(False)
    model[1].weight *= 20
    return model


def apgd_of_one_image(model, clean, label, x, eps, steps):
    """The paper's algorithm with plain cross-entropy. Yields each iterate."""

    def look(x):
        x = x.clone().requires_grad_()
        loss = F.cross_entropy(model(x), label)
        return loss.item(), torch.autograd.grad(loss, x)[0]

    def inside(x):
        return (clean + (x - clean).clamp(-eps, eps)).clamp(0, 1)

    loss, grad = look(x)
    best, history, last, rate = (loss, x, grad), [loss], x, 2 * eps
    window, since, halved, checked = 22, 0, True, loss
    for step in range(steps):
        z = inside(x + rate * grad.sign())
        x, last = inside(x + 0.75 * (z - x) + 0.25 * (x - last)) if step else z, x
        yield x
        loss, grad = look(x)
        history.append(loss)
        best = (loss, x, grad) if loss > best[0] else best
        if (since := since + 1) == window:
            rises = sum(history[-k] > history[-k - 1] for k in range(1, window + 1))
            halved = rises <= 0.75 * window or (not halved and best[0] <= checked)
            checked, since, window = best[0], 0, max(window - 3, 6)
            if halved:
                rate, (_, x, grad) = rate / 2, best


def test_apgd_takes_the_papers_steps():
    model, clean, seen = bumpy(48), torch.rand(4, 3, 4, 4, dtype=torch.float64), []
    labels = model(clean).argmax(1)

    class Exact(Objective):
        def gradient(self, images, loss):
            seen.append(images.clone())
            with torch.enable_grad():
                logits = model(x := images.clone().requires_grad_())
                return logits.detach(), torch.autograd.grad(loss(logits).sum(), x)[0]

    search = APGD(Exact(model), Ball("linf", 0.125), 100)
    ended = in_order(run(search, [rows_of(clean, labels)], 4, never))
    assert ended.step.max() < 0.125 / 4  # it has halved often
    for row, (start, *ours) in enumerate(torch.stack(seen, 1)[:, :, None]):
        expected = apgd_of_one_image(model, clean[row], labels[row, None], start, 0.125, 100)
        torch.testing.assert_close(ours, list(expected), atol=1e-7, rtol=0)


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.1), ("l2", 0.7)])
@pytest.mark.parametrize("kind", [PGD, APGD, Square])
@pytest.mark.parametrize("shape", [(1, 9, 14), (3, 2, 2)])
def test_the_budget_holds_and_batches_change_nothing(kind, norm, eps, shape):
    clean, weights = torch.rand(5, *shape), torch.randn(3, *shape)

    def model(x):  # sums whose order no batch changes
        return (x[:, None] * weights).flatten(2).cumsum(2)[:, :, -1]

    rows, search = (
        rows_of(clean, model(clean).argmax(1)),
        kind(Objective(model), Ball(norm, eps), 30),
    )
    whole, refilled = (
        in_order(run(search, [rows[:3], rows[3:]], size, lambda fooled: fooled.index % 2 == 0))
        for size in (5, 2)
    )
    torch.testing.assert_close(whole.closest, refilled.closest, atol=1e-6, rtol=0)
    order = torch.inf if norm == "linf" else 2
    assert (whole.closest - clean).flatten(1).norm(order, 1).max() <= eps + 1e-6
    assert 0 <= whole.closest.min() <= whole.closest.max() <= 1
    torch.testing.assert_close(whole.margin, losses.margin(model(whole.closest), rows.label))
    assert (whole.margin < losses.margin(model(clean), rows.label)).all()


def test_a_broken_image_leaves_at_once_and_the_batch_is_refilled():
    sizes = []

    def model(x):
        sizes.append(len(x))
        return torch.stack([x.mean((1, 2, 3)), torch.full((len(x),), 0.5)], 1)

    clean = torch.tensor([0.9, 0.58, 0.58, 0.58]).view(4, 1, 1, 1).repeat(1, 1, 8, 8)
    rows = rows_of(clean, torch.zeros(4, dtype=torch.long))
    search = PGD(Objective(model), Ball("linf", 0.1), 9)
    ended = in_order(run(search, [rows], 2, lambda fooled: fooled.index >= 0))
    assert ended.steps.tolist() == [10, 2, 2, 2]
    assert sizes == 6 * [2] + 4 * [1]


@pytest.mark.parametrize(("norm", "eps", "share"), [("linf", 0.05, 0.9), ("l2", 0.5, 0.7)])
def test_square_nears_the_optimum_of_a_linear_model(norm, eps, share):
    weight, clean = torch.randn(36), torch.full((4, 1, 6, 6), 0.5)

    def model(x):
        return F.pad(9 + (x.flatten(1) - 0.5) @ weight[:, None], (0, 1))

    rows = rows_of(clean, torch.zeros(4, dtype=torch.long))
    search = Square(Objective(model), Ball(norm, eps), 600)
    drop = 9 - in_order(run(search, [rows], 4, never)).margin
    most = eps * weight.norm(1 if norm == "linf" else 2)
    assert share * most < drop.min() <= drop.max() < 1.0001 * most


@pytest.mark.parametrize("gap", [-3.0, 0.5, 4.0])
def test_the_way_to_a_plane_is_the_shortest_within_the_box(gap):
    image, grad = torch.rand(1, 1, 5, 6), torch.randn(1, 1, 5, 6)
    w, box = grad.flatten().double(), [(-x, 1 - x) for x in image.flatten().tolist()]
    on_plane = {"type": "eq", "fun": lambda d: d @ w.numpy() - gap}
    l2 = minimize(lambda d: d @ d, [0] * 30, bounds=box, constraints=on_plane, tol=1e-12).x
    limits = F.pad(torch.cat([torch.eye(30), -torch.eye(30)]), (0, 1), value=-1)
    linf = linprog(
        [0] * 30 + [1], limits.tolist(), [0] * 60, [[*w.tolist(), 0]], [gap], [*box, (0, 1)]
    )
    ours = {x: to_plane(image, grad, torch.full((1, 1, 1, 1), gap), x) for x in ("l2", "linf")}
    assert ours["l2"].flatten().tolist() == pytest.approx(l2, abs=1e-4)
    assert float(ours["linf"].abs().max()) == pytest.approx(linf.fun, abs=1e-4)
    assert float((ours["linf"] * grad).sum()) == pytest.approx(gap, abs=1e-4)


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_fab_breaks_a_linear_model_just_within_its_radius(norm):
    weight, clean = torch.randn(36), torch.full((1, 1, 6, 6), 0.5)
    objective = Objective(lambda x: F.pad(1 + (x.flatten(1) - 0.5) @ weight[:, None], (0, 1)))
    rows = rows_of(clean, torch.tensor([0]))
    rows.rival, radius = torch.tensor([1]), 1 / float(weight.norm(1 if norm == "linf" else 2))
    for factor in (0.99, 1.02):
        search = FAB(objective, Ball(norm, factor * radius), 20)
        assert (in_order(run(search, [rows], 1, never)).margin < 0) == (factor > 1)


@pytest.mark.parametrize("classes", [2, 3, 6])
def test_targeted_dlr(classes):
    z = torch.tensor([[3.0, 1, -1, 0, 2, -4]])[:, :classes]
    expected = {2: -2, 3: -2, 6: -2 / (3 - (1 + 0) / 2)}[classes]
    assert losses.targeted_dlr(z, torch.tensor([0]), torch.tensor([1])) == pytest.approx(expected)
