import pytest
import torch
from torch import nn

from advfast.bench import plain_attacks
from advfast.errors import InputError
from advfast.models.classifier import FrozenClassifier
from advfast.ops import use_backend
from advfast.transfer import Classifier, Iterative, evaluate, generate
from advfast.transfer.attacks.mixup import Mixup
from advfast.transfer.defences import Defence, load_defence
from tests.toys import SIZE, colour_classifier, read_pixels, with_statistics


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


def deep_net(channels=3):
    """Smooth, so that round-off flips no ReLU."""
    layers = [nn.Conv2d(channels, 8, 3, 2, 1), nn.GELU(), nn.Conv2d(8, 8, 3, 2, 1), nn.GELU()]
    for _ in range(6):
        layers += [nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.GELU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5))
    return with_statistics(model).eval()


@pytest.mark.parametrize(
    ("method", "shape", "members", "targeted"),
    [("dim", (3, 32, 32), 1, True)]
    + [
        (method, *case)
        for method in ("logit", "cfm", "s4st")
        for case in [((3, 32, 32), 2, True), ((1, 20, 28), 1, False)]
    ],
)
@pytest.mark.parametrize("backend", ["cpp", "reference"])
def test_attacks_agree_with_plain_pytorch(method, shape, members, targeted, backend):
    models, classes = [deep_net(shape[0]) for _ in range(members)], torch.tensor([0, 3, 4])
    clean = 0.1 + 0.8 * torch.rand(3, *shape)  # no two channels tie, where the hue has a corner
    surrogate = [Classifier(m, size=shape[1:], mean=0, std=1, channels=shape[0]) for m in models]
    attack = Iterative(method, target=None, surrogate=surrogate, iterations=15, precision="fp32")
    with use_backend(backend):
        ours = attack(clean, 16 / 255, **{"targets" if targeted else "labels": classes})
    plain = [plain_attacks.Member(model, model) for model in models]
    expected = plain_attacks.attack(method, plain, clean, 16 / 255, 15, classes, targeted)
    assert ((ours - expected).abs() < 1.5 / 255).float().mean() > 0.99


@pytest.mark.parametrize("method", ["logit", "cfm", "s4st"])
@pytest.mark.parametrize("shape", [(1, 5, 6, 9), (9, 2, 1, 2)])
def test_any_batch_and_shape_is_attacked(method, shape):
    model, clean = deep_net(shape[1]), torch.randint(256, shape) / 255
    surrogate = Classifier(model, size=shape[2:], mean=0, std=1, channels=shape[1])
    attack = Iterative(method, target=1, surrogate=surrogate, iterations=30, precision="fp32")
    gain = (model(attack(clean)) - model(clean)).detach()
    assert (gain[:, 1] - gain.mean(1)).mean() > 0


@pytest.mark.parametrize("method", ["dim", "logit", "cfm", "s4st"])
def test_a_small_member_does_not_blur_what_a_large_one_sees(method):
    members = [Classifier(deep_net(), size=size) for size in (4, 32)]
    attack, seen = Iterative(method, target=1, surrogate=members, iterations=6), []
    member = attack.model.members[1]
    member.normalise = lambda x: seen.append(x.detach()) or x
    attack(torch.rand(2, 3, 32, 32))
    assert len(seen) >= 6
    assert min(x.diff(n=2).abs().mean() / x.std() for x in seen) > 0.3


def test_the_logit_loss_ignores_what_raises_all_logits():
    class Drifting(nn.Sequential):
        def forward(self, x):
            logits = super().forward(x) + 9 * x.mean((1, 2, 3))[:, None]
            return logits.masked_fill(torch.arange(5) == 4, -torch.inf)

    model, clean = small_net(), torch.randint(256, (2, 3, SIZE, SIZE)) / 255
    drifting = make("logit", Drifting(*model), 2)(clean)
    model[-1].weight.data, model[-1].bias.data = model[-1].weight[:4], model[-1].bias[:4]
    assert (drifting == make("logit", model, 2)(clean)).float().mean() > 0.99


def test_cfm_never_mixes_nothing():
    class Moody(nn.Sequential):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x) + (super().forward(x) if self.calls % 2 else 0)

    clean = torch.rand(2, 3, SIZE, SIZE)
    with pytest.raises(InputError, match="no hidden"):
        make("cfm", nn.Sequential(nn.Flatten(), nn.Linear(3 * SIZE**2, 5)), 0)(clean)
    with pytest.raises(InputError, match="other layers"):
        make("cfm", Moody(*small_net()), 0)(clean)
    # No map is small enough, so it takes the smallest. And a lone image gets rivals.
    model = FrozenClassifier(Classifier(small_net(), size=SIZE), torch.device("cpu"))
    mixup, lone = Mixup(model, clean[:1], torch.Generator()), clean[:1].requires_grad_()
    grads = [torch.autograd.grad(mixup(lone)[0, 0], lone)[0].flatten() for _ in range(60)]
    assert torch.corrcoef(torch.stack(grads)).min() < 0.99
    assert max((mixup(lone) - model(lone)).abs().max() for _ in range(30)) > 0.01


@pytest.mark.parametrize("method", ["logit", "cfm", "s4st"])
def test_stronger_attacks_adapt_and_are_timed(attack, photos, method):
    options = {"data": photos, "victims": colour_classifier(), "defences": "rp", "adapt": True}
    results = evaluate(attack, method, surrogate=colour_classifier(), iterations=8, **options)
    assert [(r.adapted, r.victims[0].asr.value) for r in results[2:]] == [(False, 1), (True, 1)]
    assert all(result.seconds_per_image > 0 for result in results)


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
