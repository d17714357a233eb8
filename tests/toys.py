"""Small models and data that need no download."""

import numpy as np
import torch
from PIL import Image
from torch import nn

from advfast.transfer import Classifier

SIZE, CLASSES = 32, 4


def write_images(root, names, size=(SIZE, SIZE)):
    random = np.random.default_rng(0)
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        pixels = random.integers(0, 256, (size[1], size[0], 3), dtype=np.uint8)
        Image.fromarray(pixels).save(root / name)
    return root


def colour_classifier(gain=1.0, name="colour"):
    """Classes 0 to 2 are the strongest channel; class 3 wins unless one leads by 0.03."""
    conv, linear = nn.Conv2d(3, 3, 1, bias=False), nn.Linear(3, CLASSES)
    with torch.no_grad():
        conv.weight.copy_((torch.eye(3) - 1 / 3)[:, :, None, None])
        linear.weight.copy_(gain * torch.eye(CLASSES, 3))
        linear.bias.copy_(gain * torch.tensor([0, 0, 0, 0.03]))
    layers = (conv, nn.BatchNorm2d(3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), linear)
    return Classifier(nn.Sequential(*layers), size=SIZE, name=name)


def read_pixels(path):
    return torch.from_numpy(np.array(Image.open(path))).permute(2, 0, 1)


def with_statistics(model):
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            for tensor in (module.running_mean, module.bias):
                tensor.data.normal_(0, 0.1)
            for tensor in (module.running_var, module.weight):
                tensor.data.uniform_(0.5, 1.5)
    return model
