import pytest
import torch

from advfast.models.generators import ResNetGenerator, UNet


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
    image = network(4).image(torch.rand(2, 3, *size))
    assert image.shape == (2, 3, *size)
    assert 0 <= image.min() <= image.max() <= 1
