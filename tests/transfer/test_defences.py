import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import save_file
from scipy.fft import dctn, idctn
from skimage.metrics import structural_similarity

from advfast.errors import InputError
from advfast.models import nrp
from advfast.transfer import Classifier, evaluate
from advfast.transfer.defences import load_defence
from advfast.transfer.evaluation import quality
from advfast.transfer.evaluation.results import Rate
from tests.toys import colour_classifier, read_pixels

CPU = torch.device("cpu")


@pytest.fixture
def images():
    return torch.randint(256, (3, 3, 21, 30)) / 255


def test_jpeg_is_a_file_of_quality_75(images, tmp_path):
    pixels = (255 * images[1]).round().byte().permute(1, 2, 0).numpy()
    Image.fromarray(pixels).save(tmp_path / "a.jpg", quality=75)
    assert torch.equal(load_defence("JPEG", CPU)(images)[1], read_pixels(tmp_path / "a.jpg") / 255)


def test_bit_reduction_takes_the_nearest_of_16_levels(images):
    reduced = load_defence("Bit-Red", CPU)(images)
    assert (255 * reduced).round().unique().tolist() == list(range(0, 256, 17))
    assert (reduced - images).abs().max() <= 8.01 / 255


def test_feature_distillation_against_scipy():
    images = torch.rand(1, 3, 21, 30, dtype=torch.float64)
    steps = np.full((8, 8), 30)
    steps[:4, :4] = 25
    padded = np.pad(255 * images[0, 1].numpy(), ((0, 3), (0, 2)), "edge")
    for top in range(0, 24, 8):
        for left in range(0, 32, 8):
            block = padded[top : top + 8, left : left + 8]
            block[:] = idctn((dctn(block, norm="ortho") / steps).round() * steps, norm="ortho")
    expected = (padded[:21, :30] / 255).clip(0, 1)
    np.testing.assert_allclose(load_defence("fd", CPU)(images)[0, 1], expected, atol=1e-9)


@pytest.mark.parametrize("name", ["jpeg", "fd"])
def test_a_batch_of_several_pieces_is_its_images(name):
    images, defence = torch.rand(10, 3, 100, 100, dtype=torch.float64), load_defence(name, CPU)
    torch.testing.assert_close(defence(images), torch.cat([defence(x[None]) for x in images]))


def test_resize_and_pad_draws_for_each_image():
    images, defence = torch.rand(40, 3, 100, 100) / 4, load_defence("R&P", CPU)
    defended = defence(images)
    assert defended.shape == (40, 3, 111, 111)
    inside = defended[:, 0] != 0.5
    assert set(inside.any(1).sum(1).tolist()) == set(range(104, 111))
    assert len(set(inside.any(1).int().argmax(1).tolist())) > 3
    assert torch.equal(defended[7:9], defence(images[7:9]))


def test_nrp_is_the_published_network():
    with torch.device("meta"):
        state = nrp.purifier().state_dict()
    assert sum(weight.numel() for weight in state.values()) == 16_550_275
    assert {
        "conv_first.bias",
        "RRDB_trunk.22.RDB3.conv5.weight",
        "trunk_conv.weight",
    } < state.keys()


def test_nrp_runs_the_given_weights(tmp_path, monkeypatch, images):
    monkeypatch.setattr(nrp, "_BLOCKS", 1)
    state = nrp.purifier().state_dict()
    save_file(state, tmp_path / "nrp.safetensors")

    def conv(x, name):
        return F.conv2d(x, state[f"{name}.weight"], state[f"{name}.bias"], padding=1)

    x = first = conv(images, "conv_first")
    for block in ("RRDB_trunk.0.RDB1", "RRDB_trunk.0.RDB2", "RRDB_trunk.0.RDB3"):
        parts = [x]
        for index in range(1, 5):
            parts.append(F.leaky_relu(conv(torch.cat(parts, 1), f"{block}.conv{index}"), 0.2))
        x = x + 0.2 * conv(torch.cat(parts, 1), f"{block}.conv5")
    purify = load_defence(f"nrp={tmp_path}/nrp.safetensors", CPU)
    torch.testing.assert_close(purify(images), conv(first + 0.2 * x, "trunk_conv").clamp(0, 1))


@pytest.mark.parametrize(
    ("spec", "message"), [("nrp", "github.com"), ("nrp=absent.pth", "absent"), ("blur", "one of")]
)
def test_refusals(spec, message):
    with pytest.raises(InputError, match=message):
        load_defence(spec, CPU)


def test_each_defence_has_its_own_clean_accuracy(attack, tmp_path):
    # Red leads by just enough, until 4 bits round that away.
    (tmp_path / "0").mkdir()
    (tmp_path / "1").mkdir()
    Image.new("RGB", (32, 32), (143, 129, 129)).save(tmp_path / "0/a.png")
    Image.new("RGB", (32, 32), (0, 255, 0)).save(tmp_path / "1/a.png")
    options = {"data": tmp_path, "victims": colour_classifier(), "eps": [4 / 255, 8 / 255]}
    results = evaluate(attack, defences="bit-red", **options)
    assert [(255 * r.eps, r.defence, r.victims[0].clean_accuracy) for r in results] == [
        (levels, *row)
        for levels in (4, 8)
        for row in [("none", Rate(2, 2)), ("bit-red", Rate(1, 2))]
    ]


def test_quality_against_skimage_and_torchmetrics(monkeypatch):
    from torchmetrics.functional.image import learned_perceptual_image_patch_similarity, lpips

    features = timm.models.vgg.VGG(timm.models.vgg.cfgs["vgg16"], mlp_ratio=0.001)
    monkeypatch.setattr(quality, "load_timm", lambda name: Classifier(features))
    clean = F.interpolate(torch.rand(2, 3, 8, 8), 64, mode="bilinear")
    adversarial = (clean + torch.randn_like(clean) / 20).clamp(0, 1)
    ssim, distance, l2 = quality.Quality(CPU)(adversarial, clean)[1].tolist()

    options = {"gaussian_weights": True, "use_sample_covariance": False, "channel_axis": 0}
    expected = structural_similarity(
        adversarial[1].numpy(), clean[1].numpy(), data_range=1, **options
    )
    assert ssim == pytest.approx(expected, abs=1e-4)
    monkeypatch.setattr(lpips, "_get_tv_model_features", lambda *_: features.features)
    expected = learned_perceptual_image_patch_similarity(
        adversarial[1:], clean[1:], "vgg", normalize=True
    )
    assert distance == pytest.approx(expected.item(), rel=1e-3)
    assert l2 == pytest.approx(np.linalg.norm(adversarial[1] - clean[1]), rel=1e-5)
