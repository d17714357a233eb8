"""Every method at a toy's size, on the GPU if there is one."""

from functools import partial

import numpy as np
import torch
from torch import nn

from advfast.data.pairs import Pairs
from advfast.models.classifier import Classifier, FrozenClassifier
from advfast.retrieval.crossmodal import Encoders, Target, hashing
from advfast.retrieval.crossmodal.budgets import make_budget
from advfast.retrieval.crossmodal.regenet import TRAININGS
from advfast.retrieval.crossmodal.regenet import choose_recipe as regenet_recipe
from advfast.training.graphs import CudaGraphs
from advfast.training.loop import updater
from advfast.training.stepper import GpuStepper, Stepper
from advfast.transfer.generator.model import Generator
from advfast.transfer.methods.recipes import choose_recipe
from advfast.transfer.methods.registry import METHODS
from tests.gpu.tape import Tape
from tests.toys import with_statistics

CPU = torch.device("cpu")
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else CPU
SIZE, CLASSES, BATCH, WORDS = 32, 4, 4, 6


def network():
    first, second = nn.Conv2d(3, 8, 3, 2, 1), nn.Conv2d(8, 8, 3, 2)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, CLASSES)
    return with_statistics(nn.Sequential(first, nn.BatchNorm2d(8), nn.ReLU(), second, *head))


def pairs():
    random = np.random.default_rng(0)
    images = random.integers(0, 256, (16, SIZE, SIZE, 3), np.uint8)
    texts, split = (random.random((16, WORDS)) < 0.5).astype(float), ["query"] * 4 + ["train"] * 12
    return Pairs.from_arrays(images, texts, np.arange(16) % 3, split=split, vocabulary=[*"abcdef"])


def images(device):
    return torch.rand(BATCH, SIZE, SIZE, 3, device=device).permute(0, 3, 1, 2)


def _bits(width, device):
    return torch.rand(BATCH, width, device=device) < 0.4


def transfer(name, recipe, device, dtype=torch.float32, target=1, model=None, **changes):
    changes |= {"recipe": recipe} | ({} if name == "pattern" else {"width": 2})
    settings = choose_recipe(name, changes).recipe
    source = Classifier(model or network(), SIZE, [0.5] * 3, [0.25] * 3)
    surrogate = FrozenClassifier(source, device, dtype)
    generator = Generator(settings, SIZE, np.size(target)).to(device)
    method = METHODS[name](generator, surrogate, target, settings)

    def batch(device):
        if not method.needs_examples:
            return images(device)
        labels = [torch.randint(CLASSES, (BATCH,), device=device)] * method.needs_labels
        return images(device), images(device), *labels

    return method, batch


def regenet(recipe, words, device, dtype=torch.float32):
    encoders, data = Encoders(network(), nn.Linear(WORDS, CLASSES), SIZE), pairs()
    precision = "fp32" if dtype is torch.float32 else "bf16"
    target = Target(encoders, data, device=device, precision=precision, progress=False)
    budgets = {m: make_budget(data, m, 8 / 255, words) for m in ("image", "text")}

    def batch(device):
        return {"image": images(device), "text": _bits(WORDS, device).float()}, _bits(3, device)

    changes = {"depth": 1} if recipe == "paper" else {"tile": 8}
    return TRAININGS[recipe](target, budgets, regenet_recipe({"width": 2, **changes})), batch


def hashed(name, device, dtype=torch.float32):
    networks = hashing._network(network(), {"bits": 8, "inputs": [CLASSES, WORDS]}).to(device)

    def batch(device):
        return images(device), _bits(WORDS, device).float(), _bits(3, device)

    return hashing._Training(networks, name, True, dtype), batch


# Each takes a device, and gives the method and a function that draws a batch on a device.
CASES = {
    **{name: partial(transfer, name, "paper") for name in METHODS},
    "cbla-fast": partial(transfer, "cbla", "fast"),
    "cbla-fast-targets": partial(transfer, "cbla", "fast", target=[2, 0, 1], tile=12, window=16),
    "pattern-fast": partial(transfer, "pattern", "fast"),
    "cbla-untargeted": partial(transfer, "cbla", "paper", target=None),
    "regenet": partial(regenet, "paper", None),
    "regenet-fast": partial(regenet, "fast", 2),
    "regenet-words": partial(regenet, "paper", 2),
    "dcmh": partial(hashed, "dcmh"),
    "cmhh": partial(hashed, "cmhh"),
}


def plain(method):
    return Stepper(method, updater(method))


def replaying(method, backend=None):
    graphs = CudaGraphs(DEVICE) if DEVICE.type == "cuda" else Tape()
    return GpuStepper(method, updater(method), graphs, backend)
