"""One whole CBLA training step on ResNet-50. Timings need no trained weights."""

import subprocess
import sys
from pathlib import Path

import pytest
import timm
import torch

from advfast.models.classifier import FrozenClassifier
from advfast.ops import sample_views
from advfast.ops.precision import autocast
from advfast.training.hardware import pick_dtype
from advfast.training.loop import step
from advfast.transfer.cbla import Cbla
from advfast.transfer.generator import Generator
from advfast.transfer.recipes import RECIPES
from bench import plain
from bench.conftest import status

RECIPE = RECIPES["cbla"]["paper"]


def fused(surrogate, clean):
    frozen = FrozenClassifier(surrogate, clean.device, pick_dtype(clean.device))
    method = Cbla(Generator(RECIPE, 224).to(clean.device), frozen, 24, RECIPE)
    clean = clean.contiguous(memory_format=torch.channels_last)
    return lambda: step(method, clean)


def baseline(surrogate, clean, tuned=False, compiled=False):
    layout = torch.channels_last if tuned else torch.contiguous_format
    dtype = pick_dtype(clean.device) if tuned else torch.float32
    network = Generator(RECIPE, 224).network.to(clean.device, memory_format=layout)
    surrogate = surrogate.eval().requires_grad_(False).to(clean.device, memory_format=layout)
    clean = clean.contiguous(memory_format=layout)
    optimizer = torch.optim.Adam(network.parameters(), RECIPE.lr, RECIPE.betas)

    def loss(params):
        with autocast(clean.device, dtype):
            candidate = network.image(network(clean))
        views = plain.sic_views(plain.smooth_project(candidate, clean, RECIPE.eps), params, dtype)
        with autocast(clean.device, dtype):
            logits = surrogate(views.contiguous(memory_format=layout))
        return 3 * plain.cosine_loss(logits.float(), 24)

    function = plain.compiled(loss) if compiled else loss

    def work():
        optimizer.zero_grad()
        function(sample_views(len(clean), device=clean.device)).backward()
        optimizer.step()

    return work


CASES = {
    "advfast": fused,
    "eager fp32": baseline,
    "autocast, channels-last": lambda *args: baseline(*args, tuned=True),
    "the same, compiled": lambda *args: baseline(*args, tuned=True, compiled=True),
}


def prepared(name, device):
    clean = torch.rand(RECIPE.batch_size, 3, 224, 224, device=device)
    return CASES[name](timm.create_model("resnet50"), clean)


@pytest.mark.parametrize("name", CASES)
def test_step(measure, device, name):
    work = prepared(name, device)
    measure(
        "paper recipe step, batch 16, ResNet-50", name, work, rounds=3 if device == "cpu" else 30
    )


@pytest.mark.parametrize("name", list(CASES)[:3])
def test_memory(capsys, device, name):
    """In a fresh process, since buffers that are kept between steps count too."""
    if device != "cpu":
        pytest.skip("test_step measures a GPU's memory")
    command = [sys.executable, "-m", "bench.test_step", name]
    peak = int(subprocess.check_output(command, cwd=Path(__file__).parents[1]))
    with capsys.disabled():
        print(f"\n{name}: peak RSS {peak / 1e9:.2f} GB above the imports")


if __name__ == "__main__":
    imports = status("VmRSS")
    work = prepared(sys.argv[1], "cpu")
    for _ in range(3):
        work()
    print(status("VmHWM") - imports)
