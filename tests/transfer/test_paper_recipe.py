"""The paper's recipe: where it starts, and that advfast's layers train it as plain PyTorch does."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from advfast.bench import plain
from advfast.models.classifier import Classifier, FrozenClassifier
from advfast.ops import sample_views
from advfast.training.loop import step
from advfast.transfer.generator.model import Generator
from advfast.transfer.methods.cbla import Cbla
from advfast.transfer.methods.recipes import choose_recipe
from tests.toys import with_statistics

CPU, EPS = torch.device("cpu"), 10 / 255


def paper(**changes):
    return choose_recipe("cbla", {"recipe": "paper"} | changes).recipe


def smooth_images(count, side):
    return 0.1 + 0.8 * F.interpolate(torch.rand(count, 3, 3, 3), (side, side), mode="bilinear")


@pytest.mark.parametrize("generator", ["unet", "resnet"])
def test_most_pixels_pass_a_gradient_from_the_start(generator):
    clean, shares = smooth_images(4, 64), []
    for predicts in ("residual", "image"):
        made = Generator(paper(generator=generator, width=8, predicts=predicts), 64)(clean, EPS)
        shares.append(((made - clean).abs() < 0.99 * EPS).float().mean())
    assert shares[0] > 0.85
    assert shares[1] < 0.25


def plain_losses(network, model, batches):
    """The recipe written out, with none of advfast's layers or kernels."""
    optimizer = torch.optim.Adam(network.parameters(), 5e-4, (0.5, 0.999))
    for clean in batches:
        image = plain.residual_image(network, clean, EPS)
        image = plain.smooth_project(image, clean, EPS, plain.gaussian(CPU))
        logits = model(plain.sic_views(image, sample_views(len(clean)), torch.float32))
        loss = 3 * (1 - F.normalize(logits)[:, 1]).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


def test_the_loss_follows_plain_pytorchs():
    layers = nn.Conv2d(3, 16, 3, 2), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.ReLU()
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 5, False))
    model, recipe = with_statistics(model).eval(), paper(width=16)
    stated = Classifier(model, 32, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    generator, batches = Generator(recipe, 32), 8 * [smooth_images(4, 32)]
    network = copy.deepcopy(generator.network)
    method = Cbla(generator, FrozenClassifier(stated, CPU), 1, recipe)
    torch.manual_seed(0)
    ours = [step(method, batch)["loss"].item() for batch in batches]
    torch.manual_seed(0)
    assert ours == pytest.approx(list(plain_losses(network, model, batches)), abs=5e-3)
    for trained, expected in zip(
        generator.network.head.parameters(), network.head.parameters(), strict=True
    ):
        torch.testing.assert_close(trained, expected, atol=1e-3, rtol=0)
