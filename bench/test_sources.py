"""In-memory data against a cached folder, and the memory of an evaluation at ten times the set."""

import statistics
import subprocess
import sys
import time
from itertools import islice

import numpy as np
import pytest
import torch

from advfast.data.images import write_png
from advfast.data.loader import shuffled
from advfast.data.sources import open_images
from advfast.ops.quantise import as_floats
from advfast.shapes import Shape

COUNT, BATCH, ROUNDS = 512, 16, 15
EVALUATION = """
import sys, torch
from torch import nn
from advfast.training.hardware import peak_memory
from advfast.transfer import evaluate

kind, count, file = sys.argv[1], int(sys.argv[2]), sys.argv[3]

class Noise(torch.utils.data.Dataset):
    def __len__(self):
        return count
    def __getitem__(self, index):
        return torch.randint(256, (3, 96, 96)) / 255, index % 10

data = {"Dataset": Noise(), "stream": map(Noise().__getitem__, range(count)), "npz": file}[kind]
model = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, 10))
evaluate("noise", data=data, victims=model, check_accuracy=False, device="cpu", progress=False)
print(peak_memory(torch.device("cpu")))
"""


@pytest.mark.parametrize("side", [32, 224])
def test_a_later_epoch(side, tmp_path, capsys):
    """Up to the batch of floats that a training step takes."""
    shape, cpu = Shape.of(side), torch.device("cpu")
    pixels = torch.randint(256, (COUNT, *shape), dtype=torch.uint8)
    packed = pixels.permute(0, 2, 3, 1).contiguous().numpy()
    for index, image in enumerate(packed):
        write_png(tmp_path / "folder" / f"{index}.png", image)
    np.savez(tmp_path / "set.npz", images=packed)
    forms = {
        "cached folder": tmp_path / "folder",
        "uint8 NHWC": packed,
        "uint8 NCHW": pixels,
        "fp32 NCHW": pixels / 255,
        "npz": tmp_path / "set.npz",
        "Dataset of fp32": list(pixels / 255),
    }
    loaders = {name: open_images(x).for_training(shape, cpu, "pillow") for name, x in forms.items()}
    times = {name: [] for name in loaders}
    for _ in range(ROUNDS):
        for name, loader in loaders.items():
            start = time.perf_counter()
            for _, batch in loader.batches(islice(shuffled(COUNT, BATCH, 0), COUNT // BATCH)):
                as_floats(batch)
            times[name].append(time.perf_counter() - start)
    with capsys.disabled():
        for name, seconds in times.items():
            print(
                f"\n{side} px, {name}: {COUNT / statistics.median(seconds):,.0f} images/s", end=""
            )


@pytest.mark.parametrize("kind", ["Dataset", "stream", "npz"])
def test_memory(kind, tmp_path, capsys):
    for count in (2000, 20_000):
        if kind == "npz":
            images = np.zeros((count, 96, 96, 3), np.uint8)
            np.savez(tmp_path / "set.npz", images=images, labels=np.arange(count) % 10)
        command = [sys.executable, "-c", EVALUATION, kind, str(count), tmp_path / "set.npz"]
        peak = int(subprocess.check_output(command))
        with capsys.disabled():
            print(f"\n{kind}, {count:,} images of 96 px: {peak / 1e6:.0f} MB at most", end="")
