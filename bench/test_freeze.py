"""`freeze` beside plain PyTorch, with and without the input gradient."""

import torch

from advfast import bench

GPU = torch.cuda.is_available()
CASES = [
    bench.freeze(model=model, batch=64 if GPU else 8, gradient=gradient)
    for model in ("resnet50", "densenet121", "vgg16", "vit_base_patch16_224")
    for gradient in (False, True)
]


def test_freeze(contend, case, name):
    contend(case, name, rounds=30 if GPU else 3)
