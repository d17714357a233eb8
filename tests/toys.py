"""Small models and data that need no download."""

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file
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


class Matcher(nn.Module):
    """Names the faint pattern that an image holds. A working attack at 8/255 always fools it."""

    def __init__(self, before=None, after=None, classes=5):
        super().__init__()
        self.patterns = nn.Parameter(_patterns(classes))
        self.before, self.after = before or nn.Identity(), after or nn.Identity()

    def forward(self, x):
        return self.after(2.5 * (self.before(x) - 0.4).flatten(1) @ self.patterns.flatten(1).T)


def _patterns(classes):
    return torch.randn(classes, 3, 12, 12, generator=torch.Generator().manual_seed(5)).sign()


def write_patterns(root, classes=5, each=6, folder=lambda label: label):
    """Images of 12 px that `Matcher` gets right."""
    random = np.random.default_rng(0)
    for label, pattern in enumerate(_patterns(classes).permute(0, 2, 3, 1).numpy()):
        (root / str(folder(label))).mkdir(parents=True)
        for index in range(each):
            pixels = (102 + 2 * pattern + random.integers(-1, 2, pattern.shape)).astype(np.uint8)
            Image.fromarray(pixels).save(root / str(folder(label)) / f"{label}-{index}.png")
    return root


def trades_mnist(root):
    """The adversarially trained MNIST model of Zhang et al. 2019, from the real data."""
    layers = []
    for before, width in ((1, 32), (32, 64)):
        layers += [nn.Conv2d(before, width, 3), nn.ReLU(), nn.Conv2d(width, width, 3), nn.ReLU()]
        layers += [nn.MaxPool2d(2)]
    layers += [nn.Flatten(), nn.Linear(1024, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Linear(200, 10))
    model.load_state_dict(load_file(root / "mnist-trades/weights.safetensors"))
    return model
