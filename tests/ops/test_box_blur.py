import pytest
import torch
from scipy.ndimage import uniform_filter

from advfast.ops import use_backend
from advfast.ops.box_blur import box_blur


@pytest.mark.parametrize("backend", ["cpp", "reference"])
@pytest.mark.parametrize("width", [1, 3, 9, 25])
@pytest.mark.parametrize("shape", [(2, 3, 30, 17), (1, 1, 1, 5)])
def test_it_is_the_mean_of_the_pixels_that_there_are(backend, width, shape):
    images = torch.rand(shape)
    total, count = (
        uniform_filter(x.numpy(), (1, 1, width, width), mode="constant")
        for x in (images, torch.ones(shape))
    )
    with use_backend(backend):
        torch.testing.assert_close(box_blur(images, width), torch.from_numpy(total / count))
