import pytest
import timm
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from advfast.data.folder import ImageFolder
from advfast.data.loader import load_batches
from advfast.errors import InputError
from advfast.models.classifier import FrozenClassifier
from advfast.models.generators import ResNetGenerator
from advfast.ops import sample_views, sic_views
from advfast.transfer import Classifier, evaluate, import_checkpoint
from advfast.transfer.generator.model import Generator
from advfast.transfer.methods.recipes import choose_recipe
from advfast.transfer.methods.registry import METHODS
from tests.toys import SIZE, colour_classifier, write_images

CPU, ONES = torch.device("cpu"), torch.ones(3, dtype=torch.long)


class Case:
    """A method on three images, with what its formula needs."""

    def __init__(self, name, target=1):
        recipe = choose_recipe(name, {"recipe": "paper", "width": 2, "dropout": 0.0}).recipe
        source = colour_classifier(30)
        self.model, self.generator = source.module.eval(), Generator(recipe, SIZE)
        self.method = METHODS[name](self.generator, FrozenClassifier(source, CPU), target, recipe)
        self.clean, self.examples = torch.rand(2, 3, 3, SIZE, SIZE) * torch.rand(2, 3, 3, 1, 1)

    def losses(self, batch):
        torch.manual_seed(1)
        return [loss for _, loss, _ in self.method.losses(batch, 0.0)]

    def views(self):
        torch.manual_seed(1)
        return sic_views(self.clean, sample_views(3, strength=1.0, crop=0.08))

    def adversarial(self, images):
        return self.generator(images, 10 / 255)


@pytest.mark.parametrize("target", [1, None])
def test_gap_and_cda_losses(target):
    for name in ("gap", "cda"):
        case = Case(name, target)
        before, after = case.model(case.clean), case.model(case.adversarial(case.clean))
        own = before.argmax(1)
        expected = {
            ("gap", 1): F.cross_entropy(after, ONES).log(),
            ("gap", None): -F.cross_entropy(after, own).log(),
            ("cda", 1): F.cross_entropy(after - before, ONES)
            + F.cross_entropy(before - after, own),
            ("cda", None): -F.cross_entropy(after - before, own),
        }
        torch.testing.assert_close(case.losses(case.clean), [expected[name, target]])


def test_cbla_counts_an_unturned_view_that_it_does_not_compute():
    recipe = choose_recipe("cbla", {"recipe": "paper", "width": 2}).recipe
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * SIZE**2, 4))
    generator, clean = Generator(recipe, SIZE), torch.rand(8, 3, SIZE, SIZE)
    method = METHODS["cbla"](generator, FrozenClassifier(Classifier(model, SIZE), CPU), 1, recipe)
    torch.manual_seed(1)
    ((_, actual, _),) = method.losses(clean, 0.0)
    torch.manual_seed(1)
    params = sample_views(8)
    assert 0 < (params[:, 6] == 0).sum() < 8
    logits = model(sic_views(generator(clean, recipe.eps), params))
    expected = 3 * (1 - F.normalize(logits)[:, 1]).mean()
    torch.testing.assert_close(actual, expected)
    head = generator.network.head.weight
    torch.testing.assert_close(*(torch.autograd.grad(loss, head) for loss in (actual, expected)))


def test_gap_stretches_each_channel_to_the_budget():
    case, clean = Case("gap"), 0.25 + torch.rand(2, 3, SIZE, SIZE) / 2
    peaks = (case.adversarial(clean) - clean).abs().amax((2, 3))
    torch.testing.assert_close(peaks, torch.full((2, 3), 10 / 255))


def test_ttp_loss():
    def both_ways(a, b):
        return sum(
            F.kl_div(p.log_softmax(1), q.softmax(1), reduction="batchmean")
            for p, q in [(a, b), (b, a)]
        )

    def cosines(a, b):
        return F.cosine_similarity(a[:, None], b[None], dim=2)

    case = Case("ttp")
    views, real = case.model(case.adversarial(case.views())).chunk(3), case.model(case.examples)
    expected = sum(both_ways(view, real) for view in views)
    expected += sum(both_ways(cosines(views[0], view), cosines(real, real)) for view in views[1:])
    torch.testing.assert_close(case.losses((case.clean, case.examples)), [expected])


def test_m3d_losses():
    case, labels = Case("m3d"), torch.tensor([0, 2, 3])
    copies = case.method.copies
    copies[1][-1].weight.data.mul_(0.5)

    def apart(images):
        pairs = zip(*(model(images).chunk(3) for model in copies), strict=True)
        return sum(F.l1_loss(a.softmax(1), b.softmax(1)) for a, b in pairs)

    *generator_losses, surrogate_loss = case.losses((case.clean, case.examples, labels))
    evaluating = case.generator.eval()(case.views(), 10 / 255)
    real, truth = torch.cat([case.clean, case.examples]), torch.cat([labels, ONES])
    expected = sum(F.cross_entropy(model(real), truth) for model in copies) - apart(evaluating)
    torch.testing.assert_close(surrogate_loss, expected)
    adversarial = case.generator.train()(case.views(), 10 / 255)
    fooling = sum(F.cross_entropy(z, ONES) for model in copies for z in model(adversarial).chunk(3))
    torch.testing.assert_close(generator_losses, [fooling + apart(adversarial)] * 4)


def test_m3d_trains_two_different_copies_and_not_the_users_model(quick_train):
    first, second = Case("m3d").method.copies
    assert not torch.equal(first[0].weight, second[0].weight)
    mine = colour_classifier()
    quick_train("m3d", surrogate=mine)
    torch.testing.assert_close(mine.module.state_dict(), colour_classifier().module.state_dict())


@pytest.fixture(scope="module")
def reds(tmp_path_factory):
    from PIL import Image

    root = tmp_path_factory.mktemp("reds")
    for index in range(2):
        Image.new("RGB", (SIZE, SIZE), (200 + 50 * index, 60, 60)).save(root / f"{index}.png")
    return root


@pytest.mark.parametrize("method", ["gap", "cda", "ttp", "m3d", "pattern"])
@pytest.mark.parametrize("recipe", ["paper", "fast"])
def test_every_method_learns(quick_train, photos, reds, method, recipe):
    examples = {"target_data": reds} if method in ("ttp", "m3d") else {}
    options = {"recipe": recipe, "steps": 10 if method == "m3d" else 40, "batch_size": 2}
    if recipe == "paper" and method != "pattern":
        options |= {"lr": 0.02, "width": 4, "eps": 16 / 255}
    attack = quick_train(method, precision="fp32", **options, **examples)
    (result,) = evaluate(attack, data=photos, victims=colour_classifier(2), progress=False)
    assert result.black_box_mean == 1


def test_untargeted_training_is_scored_by_accuracy(quick_train, photos):
    attack = quick_train("pattern", recipe="fast", steps=25, target="None", fade=1, loss="ce")
    (result,) = evaluate(attack, data=photos, victims=colour_classifier(2), progress=False)
    (victim,) = result.victims
    assert result.target is None
    assert victim.accuracy.hits <= 2 < victim.clean_accuracy.hits
    assert victim.asr.hits == 10 - victim.accuracy.hits


def test_an_ensembles_members_are_white_box(quick_train, photos):
    members = [colour_classifier(1, "a"), colour_classifier(2, "b")]
    attack = quick_train(surrogate=members)
    (result,) = evaluate(attack, data=photos, victims=[*members, colour_classifier(3)])
    assert result.surrogate == "a,b"
    assert [victim.white_box for victim in result.victims] == [True, True, False]


def test_missing_inputs_are_named(quick_train, tmp_path, reds):
    flat = write_images(tmp_path, ["a.png", "b.png"])
    for method, options, message in [
        ("ttp", {"data": flat}, "needs images of the target class"),
        ("ttp", {"target": 2}, "needs images of the target class"),
        ("ttp", {"target": None}, "needs a target"),
        ("m3d", {"data": flat, "target_data": reds}, "needs labels"),
        ("m3d", {"surrogate": [colour_classifier()] * 2}, "no ensemble"),
        ("cbla", {"target_data": reds}, "takes no images"),
        ("gap", {"loss": "ce"}, "unknown setting"),
    ]:
        with pytest.raises(InputError, match=message):
            quick_train(method, **options)


@pytest.mark.parametrize(("method", "prefix"), [("ttp", ""), ("m3d", "module."), ("cda", "")])
def test_published_checkpoints_import_with_their_smoothing(tmp_path, method, prefix):
    network, clean = ResNetGenerator().eval(), torch.randint(256, (2, 3, 16, 16)) / 255
    torch.save({prefix + k: v for k, v in network.state_dict().items()}, tmp_path / "netG.pth")
    options = {"target": 1, "surrogate": colour_classifier(), "out": tmp_path / "run"}
    attack = import_checkpoint(method, tmp_path / "netG.pth", **options)
    image = (network(clean).tanh() + 1) / 2
    if method != "cda":
        taps = torch.tensor([-0.5, 0, -0.5]).softmax(0)
        image = F.conv2d(image, taps.outer(taps).expand(3, 1, 3, 3), padding=1, groups=3)
    expected = image.clamp(clean - 64 / 255, clean + 64 / 255)
    torch.testing.assert_close(attack(clean, 64 / 255), expected, atol=0.51 / 255, rtol=0)


@pytest.mark.parametrize("published", [True, False])
def test_only_published_generators_drop_the_top_row(tmp_path, quick_train, published):
    if published:
        torch.save(ResNetGenerator().state_dict(), tmp_path / "netG.pth")
        options = {"target": 1, "surrogate": colour_classifier(), "out": tmp_path / "run"}
        attack = import_checkpoint("cda", tmp_path / "netG.pth", **options)
    else:
        attack = quick_train("cda")
    clean = torch.rand(2, 3, 15, 15)  # like 299, one less than a multiple of 4
    whole = (torch.nn.Sequential(*attack.generator.network)(clean).tanh() + 1) / 2
    expected = F.pad(whole, (0, -1, -1, 0) if published else (0, -1, 0, -1))
    torch.testing.assert_close(attack(clean, 1.0), expected, atol=0.51 / 255, rtol=0)


def test_other_files_do_not_import(tmp_path):
    torch.save(torch.nn.Linear(1, 1), tmp_path / "pickled.pth")
    save_file({"weight": torch.zeros(1)}, tmp_path / "other.safetensors")
    options = {"target": 1, "surrogate": colour_classifier(), "out": tmp_path / "run"}
    for file, message in [("pickled.pth", "plain tensors"), ("other.safetensors", "does not hold")]:
        with pytest.raises(InputError, match=message):
            import_checkpoint("ttp", tmp_path / file, **options)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize(("method", "steps"), [("gap", 150), ("cda", 150), ("ttp", 80), ("m3d", 8)])
def test_every_loss_learns_with_a_real_surrogate(quick_train, real_data, method, steps):
    surrogate = Classifier(timm.create_model("resnet50.tv_in1k", pretrained=True), size=64)
    options = {"surrogate": surrogate, "data": real_data / "imagenet", "target": 109}
    attack = quick_train(method, recipe="fast", steps=steps, fade=1, eps=32 / 255, **options)
    (pixels,) = load_batches(ImageFolder(real_data / "nips2017").read, [range(32)], 64)
    logits = map(FrozenClassifier(surrogate, CPU), (pixels / 255, attack(pixels / 255, 32 / 255)))
    before, after = ((z > z[:, [109]]).sum(1).median() for z in logits)  # the target's rank
    assert after < before / 2
