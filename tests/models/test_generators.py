import copy
from functools import partial

import pytest
import torch

from advfast import freeze
from advfast.engine.fused import fused
from advfast.models.generators import ResNetGenerator, UNet
from advfast.native import extension


def count(model):
    return sum(parameter.numel() for parameter in model.parameters())


def test_sizes_are_the_published_ones():
    assert round(count(UNet()) / 1e6, 1) == 7.8
    resnet = ResNetGenerator()
    assert (count(resnet), len(resnet.state_dict())) == (7_841_411, 104)
    keys = {"block1.1.weight", "resblock6.block.7.bias", "upsampl2.0.weight", "blockf.1.bias"}
    assert keys <= resnet.state_dict().keys()


@pytest.mark.parametrize("network", [UNet, ResNetGenerator])
@pytest.mark.parametrize("size", [(32, 32), (37, 18)])
def test_images_keep_their_shape_and_range(network, size):
    image = network.image(network(4)(torch.rand(2, 3, *size)))
    assert image.shape == (2, 3, *size)
    assert 0 <= image.min() <= image.max() <= 1


@pytest.mark.parametrize("network", [UNet, ResNetGenerator])
@pytest.mark.parametrize("size", [(32, 32), (37, 18)])
def test_fused_training_follows_torch(network, size):
    ours = network(16).to(memory_format=torch.channels_last)
    theirs = copy.deepcopy(ours)
    for seed, batch in enumerate((2, 3, 2)):
        x, outputs = torch.rand(batch, 3, *size), []
        for model, run in ((ours, partial(fused, ours)), (theirs, theirs)):
            torch.manual_seed(seed)  # for the dropout
            outputs.append(run(x.contiguous(memory_format=torch.channels_last)))
            model.zero_grad()
            outputs[-1].square().mean().backward()
        torch.testing.assert_close(*outputs, atol=1e-3, rtol=1e-3)
        uncropped = outputs[0] if outputs[0]._base is None else outputs[0]._base
        assert ("_Function" in uncropped.grad_fn.name()) == extension.has_layers(False)
        grads = [torch.cat([p.grad.flatten() for p in m.parameters()]) for m in (ours, theirs)]
        assert (grads[0] - grads[1]).norm() < 2e-2 * grads[1].norm()
        with torch.no_grad():  # the next step must see new weights
            for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
                mine.copy_(other.add_(other.grad, alpha=-0.1))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(freeze(ours)(x), theirs.eval()(x), atol=1e-3, rtol=1e-3)
