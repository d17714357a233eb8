"""A user's own data, model, attack, defence, loss and network, judged by plain PyTorch."""

import io
import pickle
from base64 import b64decode

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from advfast.errors import InputError
from advfast.transfer import (
    Attack,
    Classifier,
    GeneratorMethod,
    Iterative,
    evaluate,
    export,
    generate,
    summarise,
    train,
)
from advfast.transfer.defences import load_defence
from tests.toys import write_images

EPS, CPU = 8 / 255, torch.device("cpu")
QUIET = {"progress": False, "device": "cpu"}
LABELS = torch.arange(20) % 4
TARGETS = (LABELS + 1 + torch.arange(20) % 3) % 4


class Patterns(nn.Module):
    """Names the faint pattern in an image. A working attack at EPS makes it name any other."""

    def __init__(self, channels=1, mean=0.5, gain=1.0):
        super().__init__()
        signs = torch.randn(4, channels, 10, 14, generator=torch.Generator().manual_seed(1)).sign()
        self.weight, self.mean = nn.Parameter(gain * signs), mean

    def forward(self, x):
        return (x - self.mean).view(len(x), -1) @ self.weight.flatten(1).T


def images_of(model, levels=2.0):
    noise = torch.rand(20, *model.weight.shape[1:], generator=torch.Generator().manual_seed(2))
    return 0.5 + (levels * model.weight.detach().sign()[LABELS] + noise - 0.5) / 255


MODEL = Patterns()
IMAGES = images_of(MODEL)
DATA = IMAGES, LABELS


def scored(*attacks, **options):
    return evaluate(*attacks, **{"data": DATA, "victims": MODEL, "eps": EPS} | QUIET | options)


def trained(out, method="cbla", **options):
    defaults = {"data": IMAGES, "target": 1, "surrogate": MODEL, "recipe": "fast", "steps": 2}
    return train(method, out=out, precision="fp32", **defaults | QUIET | options)


def fgsm(images, labels, eps):
    F.cross_entropy(MODEL(images.requires_grad_()), labels).backward()
    return images + eps * images.grad.sign()


def test_clean_accuracy_is_that_of_the_floats():
    faint = 0.5 + 0.5 / 255 + (IMAGES - 0.5) / 10  # which rounding would erase
    right = int((MODEL(faint).argmax(1) == LABELS).sum())
    assert right > (MODEL((255 * faint).round() / 255).argmax(1) == LABELS).sum()
    loader = DataLoader(list(zip(faint, LABELS, strict=True)), 3, shuffle=True)
    for data in ((faint, LABELS), loader, iter(loader)):
        (result,) = scored("clean", data=data)
        assert result.victims[0].clean_accuracy.hits == result.victims[0].accuracy.hits == right


@pytest.mark.parametrize("channels", [1, 5])
def test_any_shape_from_training_to_saved_images(channels, tmp_path):
    model = Patterns(channels)
    images = (255 * images_of(model)).round() / 255
    options = {"data": TensorDataset(images, LABELS), "eps": EPS}
    trained(tmp_path / "run", surrogate=model, steps=50, views="none", loss="ce", **options)
    attack = pickle.loads(pickle.dumps(Attack(tmp_path / "run")))
    assert (model(attack(images, EPS)).argmax(1) == 1).all()
    paths = generate(attack, out=tmp_path / "out", **options, **QUIET)
    saved = torch.tensor(np.stack([Image.open(path) for path in paths])).view(images.shape)
    assert torch.equal(saved / 255, attack(images, EPS))
    assert generate(attack, out=tmp_path / "out", **options, **QUIET) == paths

    results = scored(attack, victims=model, defences="jpeg=90,fd,rp,bit-red", **options)
    assert (results[0].victims[0].asr.value, results[0].training_images) == (1, 20)
    assert scored(attack, victims=model, saved=tmp_path / "out", **options) == results[:1]


@pytest.mark.parametrize("method", ["cbla", "gap", "cda", "ttp", "m3d", "pattern"])
def test_every_paper_recipe_takes_oblong_grey_images(method, tmp_path):
    width = {} if method == "pattern" else {"width": 2}
    data = torch.rand(IMAGES.shape, generator=torch.Generator().manual_seed(0)), LABELS
    attack = trained(tmp_path, method, data=data, recipe="paper", steps=1, batch_size=2, **width)
    assert 0 < (attack(IMAGES, EPS) - IMAGES).abs().max() < EPS + 1e-6


@pytest.mark.slow
def test_a_grey_generator_is_exported(tmp_path):
    attack = trained(tmp_path / "run")
    program = torch.export.load(export(attack, tmp_path / "g.pt2")).module()
    torch.testing.assert_close(program(IMAGES), attack(IMAGES), atol=1.1 / 255, rtol=0)


def test_a_folder_is_fitted_as_asked(tmp_path):
    for index, image in enumerate((255 * IMAGES).round().byte()):
        (folder := tmp_path / str(int(LABELS[index]))).mkdir(exist_ok=True)
        Image.fromarray(image[0].numpy().repeat(2, 0).repeat(2, 1)).save(folder / f"{index}.png")
    mine = Classifier(MODEL, (10, 14))
    results = [
        scored("clean", data=tmp_path, victims=mine, fit=fit, check_accuracy=False)[0]
        for fit in ("resize", "none", None)
    ]
    assert [result.victims[0].clean_accuracy.hits for result in results[:2]] == [20, 20]
    shown = [Image.open(io.BytesIO(b64decode(result.example.clean))) for result in results]
    assert [picture.size for picture in shown] == [(14, 10), (28, 20), (14, 10)]
    assert shown[0].tobytes() != shown[2].tobytes()
    assert len({result.images for result in results}) == 3


def test_a_function_is_a_row_within_the_budget():
    def greedy(images, labels, eps):
        return fgsm(images, labels, 9 * eps).detach().numpy()

    victims = [MODEL, Patterns(gain=2)]
    with pytest.warns(UserWarning, match="greedy changes pixels by up to 72/255"):
        results = scored(fgsm, greedy, {"mine": fgsm}, lambda x, *_: x, fgsm, victims=victims)
    assert [r.method for r in results] == ["fgsm", "greedy", "mine", "lambda", "fgsm (2)"]
    assert [r.victims[0].accuracy.hits for r in results] == [0, 0, 0, 20, 0]
    assert results[0].example.adversarial == results[1].example.adversarial
    assert [victim.white_box for victim in results[0].victims] == [True, False]
    assert len(summarise(results)) == 5


@pytest.mark.parametrize(
    ("attack", "message"),
    [
        (lambda images: images, "must take"),
        (lambda x, y, eps: x[0], "must return"),
        (3, "an attack"),
    ],
)
def test_what_is_no_attack(attack, message):
    with pytest.raises(InputError, match=message):
        scored(attack)


def test_torchattacks_gets_the_budget_the_target_and_the_normalisation():
    torchattacks = pytest.importorskip("torchattacks")
    net = nn.Sequential(nn.Hardtanh(-0.3, 0.3), Patterns(mean=0))  # no gradient unless normalised
    mine = Classifier(net, mean=0.5, std=0.5)
    pgd = torchattacks.PGD(net, eps=1 / 255, alpha=0.3 / 255, steps=8)
    (untargeted,), (each,) = scored(pgd, victims=mine), scored(pgd, victims=mine, targets=TARGETS)
    assert (untargeted.method, untargeted.victims[0].white_box) == ("PGD", True)
    assert (untargeted.victims[0].accuracy.hits, each.victims[0].asr.hits) == (0, 20)
    assert (pgd.eps, pgd.targeted, pgd.normalization_used) == (1 / 255, False, None)
    with pytest.raises(InputError, match="cannot aim"):
        scored(torchattacks.APGD(net), victims=mine, target=1)


def test_another_tools_images_are_scored_as_they_are(tmp_path):
    made = fgsm(IMAGES.clone(), LABELS, EPS / 2).detach()
    made[:5] = IMAGES[:5]
    for index, image in enumerate((255 * made).round().byte()):
        Image.fromarray(image[0].numpy()).save(tmp_path / f"adv_{index}.bmp")
    results = scored(saved={"floats": made, "files": tmp_path})
    assert [(r.method, r.victims[0].accuracy.hits) for r in results] == [
        ("floats", 5),
        ("files", 5),
    ]
    assert scored("noise", saved=f"theirs={tmp_path}", max_images=9)[1].run == "theirs"
    with pytest.raises(InputError, match="beyond eps"):
        scored(saved={"floats": made}, eps=EPS / 4)


def test_a_target_for_each_image(tmp_path):
    mim = pickle.loads(
        pickle.dumps(
            Iterative("mim", target=None, surrogate=Classifier(MODEL, (10, 14)), iterations=5)
        )
    )
    assert torch.equal(MODEL(mim(IMAGES, EPS, targets=TARGETS)).argmax(1), TARGETS)
    attack = trained(tmp_path, target=[3, 1, 0, 2], steps=40, views="none", eps=EPS)
    assert torch.equal(MODEL(attack(IMAGES, EPS, targets=TARGETS)).argmax(1), TARGETS)

    targets = torch.cat([LABELS[:2], TARGETS[2:]])  # two that do not count
    results = scored(attack, "mim", "clean", surrogate=MODEL, targets=targets, iterations=5)
    assert [r.victims[0].outcomes for r in results] == ["--" + 18 * x for x in "110"]
    options = {"data": {"x": IMAGES, "aim": TARGETS}, "targets": "aim", "eps": EPS} | QUIET
    saved = np.stack(list(map(Image.open, generate(mim, out=tmp_path / "png", **options))))
    assert torch.equal(MODEL(torch.tensor(saved)[:, None] / 255).argmax(1), TARGETS)
    with pytest.raises(InputError, match="another attack"):
        generate(mim, out=tmp_path / "png", **options | {"targets": LABELS})
    with pytest.raises(InputError, match="trained for 1, not 0,2,3"):
        scored(trained(tmp_path / "one"), targets=TARGETS)


def test_defences_take_parameters():
    images = torch.randint(256, (2, 2, 9, 17)) / 255
    plane = Image.fromarray((255 * images[1, 1]).round().byte().numpy())
    plane.save(file := io.BytesIO(), "JPEG", quality=30)
    expected = torch.tensor(np.array(Image.open(file))) / 255
    assert torch.equal(load_defence("jpeg=30", CPU)(images)[1, 1], expected)
    assert torch.equal(load_defence("bit-red=1", CPU)(images), images.round())
    assert (load_defence("fd=1", CPU)(images) - images).abs().max() < 2 / 255
    assert load_defence("rp=100", CPU)(images).shape == (2, 2, 18, 34)
    for spec in ("jpeg=0", "jpeg=high", "bit-red=9"):
        with pytest.raises(InputError, match="from 1 to"):
            load_defence(spec, CPU)


def test_an_attack_adapts_to_a_function():
    def mirror(images):  # a straight-through gradient would point elsewhere
        return images.flip(3)

    def rounded(images):
        return images.mul_(255).round_().div_(255).numpy()

    options = {"target": 2, "iterations": 5, "adapt": True}
    results = scored("mim", defences=[mirror, rounded, "jpeg=99", "jpeg=98"], **options)
    assert [r.defence for r in results] == ["none", "mirror", "rounded", "jpeg=99", "jpeg=98"]
    assert [r.victims[0].asr.value for r in results[:3]] == [1, 1, 1]
    with pytest.raises(InputError, match="must return"):
        scored("noise", defences=lambda images: images.byte())


class Plain(GeneratorMethod):
    def loss(self, batch, progress):
        logits = self.surrogate(self.generated(batch))
        return (logits.logsumexp(1) - logits[:, self.target]).mean()


class Network(nn.Module):
    def __init__(self, activation=torch.tanh):
        super().__init__()
        self.activation, self.linear = activation, nn.Linear(140, 140)
        self.register_buffer("gain", torch.tensor(2.0), persistent=False)

    def forward(self, x):
        return self.gain * self.activation(self.linear(x.view(len(x), -1))).view(x.shape)


def test_own_method_loss_and_network(tmp_path):
    def next_class(logits, targets):
        return F.cross_entropy(logits, (targets + 1) % 4, reduction="none")

    attack = trained(tmp_path / "loss", loss=next_class, views="none", steps=25)
    assert (MODEL(Attack(tmp_path / "loss")(IMAGES)).argmax(1) == 2).all()
    assert "loss=next_class" in attack.recipe

    before = (network := Network()).linear.weight.clone()
    attack = trained(run := tmp_path / "network", Plain, generator=network, steps=25)
    assert torch.equal(network.linear.weight, before)
    assert torch.equal(Attack(run, generator=Network)(IMAGES), attack(IMAGES))
    (result,) = scored(run, generator=Network())
    assert (result.method, result.victims[0].asr.value) == ("Plain", 1)
    for given, message in [(None, "give it as"), (Network(torch.sigmoid), "something else")]:
        with pytest.raises(InputError, match=message):
            Attack(run, generator=given)


def test_only_the_same_code_and_data_resume(tmp_path):
    steps = []

    def loss(logits, targets):
        steps.append(0)
        if len(steps) == 4:
            raise KeyboardInterrupt
        return F.cross_entropy(logits, targets)

    options = {"data": list(IMAGES), "loss": loss, "steps": 5, "checkpoint_every": 0}
    with pytest.raises(KeyboardInterrupt):
        trained(tmp_path / "cut", **options)

    def other(logits, _):
        return logits.sum()

    other.__name__ = "loss"
    for change, message in [({"loss": other}, "loss_finger"), ({"data": list(1 - IMAGES)}, "data")]:
        with pytest.raises(InputError, match=message):
            trained(tmp_path / "cut", **options | change)
    resumed, whole = (trained(tmp_path / name, **options) for name in ("cut", "whole"))
    assert torch.equal(resumed(IMAGES), whole(IMAGES))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": lambda logits, _: logits.detach().sum()}, "with a gradient"),
        ({"loss": F.cross_entropy, "method": Plain}, "a loss of its own"),
        ({"loss": "own trick"}, "must be a function"),
        ({"generator": nn.Conv2d(1, 1, 3)}, "must map"),
        ({"generator": nn.Identity}, "no weights"),
        ({"method": nn.Linear}, "GeneratorMethod"),
        ({"method": GeneratorMethod}, "needs a method loss"),
        ({"surrogate": Classifier(MODEL, (14, 10)), "fit": "none"}, "fit by resize"),
        ({"device": "meta"}, "meta"),
    ],
)
def test_training_refuses(options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        trained(tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_training_refuses_a_root_of_splits(tmp_path):
    root = write_images(tmp_path / "root", ["train/0/a.png", "val/0/a.png"])
    with pytest.raises(InputError, match="parts of a data set"):
        trained(tmp_path / "run", data=root)
