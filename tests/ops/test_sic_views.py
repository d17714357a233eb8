import pytest
import torch
import torchvision.transforms.functional as TF
from torchvision.transforms._functional_tensor import _hsv2rgb, _rgb2hsv

from advfast.errors import InputError
from advfast.ops import sample_views, sic_views
from advfast.ops.sample_views import COLUMNS
from tests.ops.helpers import LAYOUTS, assert_matches

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
IDENTITY = dict(zip(COLUMNS, [0, 1, 1, 1, 0, 0, 0, 0, 0, 1, 1], strict=True))


def appearance(x, p):
    height, width = x.shape[1:]
    rows, columns = max(int(p["height"] * height + 0.5), 1), max(int(p["width"] * width + 0.5), 1)
    top, left = int(p["top"] * (height - rows) + 0.5), int(p["left"] * (width - columns) + 0.5)
    x = TF.resized_crop(x, top, left, rows, columns, [height, width], antialias=False)
    x = TF.hflip(x) if p["flip"] else x
    x = TF.adjust_brightness(x, p["brightness"])
    x = TF.adjust_contrast(x, p["contrast"])
    x = TF.adjust_saturation(x, p["saturation"])
    if p["hue"]:  # adjust_hue itself would round to fp32
        h, s, v = _rgb2hsv(x)
        x = _hsv2rgb(torch.stack([(h + p["hue"]) % 1, s, v]))
    return TF.rgb_to_grayscale(x, 3) if p["grey"] else x


def oracle(images, params):
    rows = [dict(zip(COLUMNS, row, strict=True)) for row in params.tolist()]
    pairs = list(zip(images, rows, strict=True))
    views = [*images, *(appearance(x, p) for x, p in pairs)]
    views += [x.rot90(int(p["turns"]), (1, 2)) for x, p in pairs]
    return TF.normalize(torch.stack(views), MEAN, STD)


def rows(*changes):
    return torch.tensor([list((IDENTITY | change).values()) for change in changes]).float()


def rand(*shape, seed=0):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed))


def check(images, params, layout="channels_last"):
    outer = rand(3 * len(images), *images.shape[1:], seed=1) - 0.5
    assert_matches(
        lambda x: sic_views(x, params.to(x.device), mean=MEAN, std=STD),
        lambda x: oracle(x, params),
        [images],
        LAYOUTS[layout](outer.to(images.device)),
        atol=2e-5,
        rtol=1e-5,
    )


@pytest.mark.parametrize("size", [(33, 33), (36, 36), (9, 40), (1, 1), (18, 1)])
@pytest.mark.parametrize("crop", [None, 0.1])
def test_matches_torchvision(device, size, crop):
    generator = torch.Generator().manual_seed(sum(size))
    params = sample_views(4, square=size[0] == size[1], strength=1, crop=crop, generator=generator)
    check(rand(4, 3, *size).to(device), params)


@pytest.mark.parametrize(
    ("channels", "size", "layout"),
    [(1, (9, 36), "contiguous"), (2, (12, 12), "channels_last"), (5, (7, 7), "transposed")],
)
def test_other_channels_are_grey_images(device, channels, size, layout):
    draws = torch.Generator().manual_seed(channels)
    params = sample_views(4, square=size[0] == size[1], strength=1, crop=0.3, generator=draws)
    params[0, -2:] = 1
    mean, std = rand(channels).tolist(), (rand(channels, seed=2) + 0.5).tolist()

    def grey_views(x):
        settings = [dict(zip(COLUMNS, row, strict=True)) for row in params.tolist()]
        pairs = [(image, p | {"hue": 0, "grey": 0}) for image, p in zip(x, settings, strict=True)]
        lit = [torch.cat([appearance(plane, p) for plane in image.split(1)]) for image, p in pairs]
        turned = [image.rot90(int(p["turns"]), (1, 2)) for image, p in pairs]
        return TF.normalize(torch.stack([*x, *lit, *turned]), mean, std)

    images = LAYOUTS[layout](rand(4, channels, *size).to(device))
    assert_matches(
        lambda x: sic_views(x, params.to(x.device), mean=mean, std=std),
        grey_views,
        [images],
        LAYOUTS[layout](rand(12, channels, *size, seed=1).to(device) - 0.5),
        atol=2e-5,
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_and_turns(device, layout):
    params = rows(
        {"turns": 0, "flip": 1, "hue": 0.4, "contrast": 1.7},
        {"turns": 1, "flip": 1, "height": 0.6, "top": 1, "saturation": 1.8},
        {"turns": 2, "grey": 1, "width": 0.01, "left": 0.5},
        {"turns": 3, "brightness": 1.5, "hue": -0.2},
    )
    check(LAYOUTS[layout](rand(4, 3, 11, 11).to(device)), params, layout)


def test_black_grey_and_saturated_pixels(device):
    levels = torch.tensor([0, 0.25, 1])
    image = torch.cartesian_prod(levels, levels, levels).T.reshape(1, 3, 3, 9)
    params = rows(
        {},
        {"hue": 0.1},
        {"hue": -0.07, "brightness": 4},
        {"hue": 0.3, "saturation": 1.5, "contrast": 1.25},
        {"saturation": 0, "hue": 0.1, "grey": 1},
        {"brightness": 0, "hue": 0.1},
    )
    check(image.expand(6, -1, -1, -1).to(device), params)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_cast_is_the_last_step(device, dtype):
    images = rand(2, 3, 9, 9).to(device).requires_grad_()
    params = rows({"hue": 0.1, "turns": 1}, {"contrast": 0.5, "height": 0.5}).to(device)
    narrow, wide = (sic_views(images, params, mean=MEAN, dtype=kind) for kind in (dtype, None))
    assert narrow.dtype == dtype
    assert narrow.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(narrow.float(), wide, atol=1e-6, rtol=torch.finfo(dtype).eps)
    outer = torch.randn_like(narrow)
    torch.testing.assert_close(
        torch.autograd.grad(narrow, images, outer), torch.autograd.grad(wide, images, outer.float())
    )


def test_bf16_rounds_to_nearest(real_device):
    images = rand(1, 3, 40, 40).to(real_device)
    views = sic_views(images, rows({}).to(real_device), dtype=torch.bfloat16)
    assert torch.equal(views, images.bfloat16().expand(3, -1, -1, -1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("change", [{}, {"hue": 0.2, "brightness": 0}, {"grey": 1}], ids=str)
def test_nan_stays_nan(device, dtype, change):
    images = rand(2, 3, 5, 5)
    images.view(torch.int32)[0, 1, 0, 0] = 0x7FFFFFFF  # the NaN that careless rounding makes -0
    views = sic_views(images.to(device), rows(change, {}).to(device), dtype=dtype)
    assert views[0::2, 1, 0, 0].isnan().all()
    assert not views[1::2].isnan().any()


@pytest.mark.parametrize("value", [-5, 1e30, float("inf"), float("nan")])
def test_wild_crop_boxes_stay_in_the_image(device, value):
    params = rows({"top": value, "left": value, "height": 0.5}, {"height": value, "width": value})
    images = LAYOUTS["window"](torch.full((2, 3, 6, 6), 0.5, device=device))
    assert (sic_views(images, params.to(device)) == 0.5).all()


@pytest.mark.parametrize("shape", [(0, 3, 4, 4), (2, 3, 0, 4)])
def test_empty(device, shape):
    images = torch.zeros(shape, device=device, requires_grad=True)
    views = sic_views(images, sample_views(shape[0], square=False, device=device))
    views.sum().backward()
    assert views.shape == (3 * shape[0], *shape[1:])
    assert images.grad.shape == shape


def test_quarter_turn_of_an_oblong_image_is_refused(device):
    with pytest.raises(InputError, match="square=False"):
        sic_views(torch.zeros(1, 3, 4, 6, device=device), rows({"turns": 1}).to(device))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"params": rows({}, {})}, "shape"),
        ({"params": rows({}).to("meta")}, "meta"),
        ({"params": rows({"turns": 4})}, "turns"),
        ({"images": torch.zeros(1, 4, 4)}, "N, C, H, W"),
        ({"mean": [0.5]}, "3 channels"),
        ({"std": [1, 0, 1]}, "positive"),
        ({"dtype": torch.uint8}, "float"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(InputError, match=message):
        sic_views(**{"images": torch.zeros(1, 3, 4, 4), "params": rows({})} | change)
