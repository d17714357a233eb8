"""`freeze` beside plain PyTorch, with and without the input gradient. No trained weights."""

import pytest
import timm
import torch

from advfast import freeze
from advfast.ops.precision import autocast
from advfast.training.hardware import pick_dtype


def plain(model, dtype):
    layout = torch.contiguous_format if dtype is torch.float32 else torch.channels_last
    model.to(memory_format=layout)

    def call(x):
        with autocast(x.device, dtype):
            return model(x.contiguous(memory_format=layout))

    return call


CASES = {
    "advfast": lambda model, narrow: freeze(model, dtype=narrow),
    "advfast fp32": lambda model, narrow: freeze(model),
    "eager fp32": lambda model, narrow: plain(model, torch.float32),
    "autocast, channels-last": plain,
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("gradient", [False, True], ids=["forward", "gradient"])
@pytest.mark.parametrize("model", ["resnet50", "densenet121", "vgg16", "vit_base_patch16_224"])
def test_freeze(measure, device, model, gradient, name):
    x = torch.rand(8 if device == "cpu" else 64, 3, 224, 224, device=device, requires_grad=gradient)
    module = timm.create_model(model).to(device).eval().requires_grad_(False)
    function = CASES[name](module, pick_dtype(x.device))

    def work():
        logits = function(x)
        return torch.autograd.grad(logits[:, 24].sum(), x) if gradient else logits

    group = f"{model}, {len(x)} images, {'with the gradient' if gradient else 'forward'}"
    measure(group, name, work, rounds=3 if device == "cpu" else 30)
