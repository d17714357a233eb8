from collections import namedtuple
from dataclasses import make_dataclass

import pytest
import torch
from torch import nn

from advfast.errors import InputError
from advfast.models.classifier import Classifier, FrozenClassifier
from advfast.models.ensemble import load_surrogate
from tests.toys import Matcher

CPU = torch.device("cpu")
Pair = namedtuple("Pair", "hidden logits")
Result = make_dataclass("Result", ["loss", "prediction"])


def frozen(module):
    return FrozenClassifier(Classifier(module, 12), CPU)


@pytest.mark.parametrize(
    "after",
    [
        torch.squeeze,
        lambda z: z[:, :, None, None],
        lambda z: (z.argmax(1), z.sum(1), z),
        lambda z: [z, -z],
        lambda z: {"features": z.repeat(1, 2), "Logits": z},
        lambda z: {"head": {"out": z}, "maps": [z.repeat(1, 3)]},
        lambda z: Pair(-z, z),
        lambda z: Result(None, z),
        nn.Softmax(1),
        nn.LogSoftmax(1),
        torch.sigmoid,
        lambda z: z.softmax(-1).log(),
        lambda z: {"probs": z.softmax(1).squeeze()},
    ],
)
def test_the_logits_are_found(after):
    model = frozen(Matcher(after=after))
    for images in (torch.rand(3, 3, 12, 12), torch.rand(1, 3, 12, 12)):
        torch.testing.assert_close(model(images), Matcher()(images))


def test_probabilities_that_no_softmax_made():
    model = frozen(Matcher(after=lambda z: (z / 9).exp() / (z / 9).exp().sum(1, keepdim=True)))
    expected = Matcher()(images := torch.rand(3, 3, 12, 12)) / 9
    torch.testing.assert_close(model(images), expected - expected.mean(1, keepdim=True))


@pytest.mark.parametrize("squash", [nn.Identity(), torch.sigmoid, lambda z: 1 / (1 + (-z).exp())])
@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_one_output_is_class_1_against_class_0(squash, shape):
    model = frozen(Matcher(after=lambda z: squash(z[:, 0] / 20).reshape(shape)))
    expected = (Matcher()(images := torch.rand(6, 3, 12, 12))[:, 0] / 20).sigmoid()
    torch.testing.assert_close(model(images).softmax(1)[:, 1], expected)


class WithFeatures(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = Matcher(), nn.Linear(5, 3)

    def forward(self, x):
        return (features := self.body(x)), self.head(features)


def test_features_are_told_from_logits_or_else_refused():
    assert frozen(WithFeatures()).classes == 3
    for after in (lambda z: (z, z[:, :3]), lambda z: z.argmax(1), lambda z: None):
        with pytest.raises(InputError, match="cannot tell the logits"):
            frozen(Matcher(after=after))


def test_no_member_of_an_ensemble_drowns_another():
    loud = Matcher(after=lambda z: 400 * z.flip(1))
    ensemble = load_surrogate([Classifier(m, 12) for m in (Matcher(), loud)], CPU, torch.float32)
    z = Matcher()(images := torch.rand(3, 3, 12, 12))
    torch.testing.assert_close(ensemble(images), 10 * (z + z.flip(1)), atol=1e-2, rtol=1e-4)
