"""Targeted MIM on ResNet-50, beside torchattacks."""

import pytest
import timm
import torch
from torchvision.transforms import Normalize

from advfast.transfer import Iterative

STEPS, TARGET = 5, 24


@pytest.mark.parametrize("name", ["advfast", "advfast fp32", "torchattacks"])
def test_mim(measure, device, name):
    model, images = timm.create_model("resnet50").eval(), torch.rand(16, 3, 224, 224, device=device)
    if name == "torchattacks":
        normalise = Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
        whole = torch.nn.Sequential(normalise, model).to(device).eval()
        theirs = pytest.importorskip("torchattacks").MIFGSM(whole, 16 / 255, 2 / 255, STEPS)
        theirs.set_mode_targeted_by_label(quiet=True)
        arguments = theirs, images, torch.full((len(images),), TARGET, device=device)
    else:
        precision = "fp32" if "fp32" in name else "auto"
        options = {"surrogate": model, "iterations": STEPS, "precision": precision}
        arguments = Iterative("mim", target=TARGET, device=device, **options), images
    attack, *inputs = arguments
    adversarial = measure(
        f"MIM, {STEPS} steps on 16 images", name, lambda: attack(*inputs), rounds=1
    )
    assert 0 < (adversarial - images).abs().max() < 16.6 / 255
