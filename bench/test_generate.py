"""From clean images to 8-bit adversarial ones with the paper's U-Net, all in fp32."""

import pytest
import torch

from advfast.bench import plain
from advfast.transfer import train
from tests.toys import colour_classifier, write_images

EPS = 16 / 255


@pytest.fixture(scope="module")
def attack(tmp_path_factory):
    data = write_images(tmp_path_factory.mktemp("data"), ["a.png", "b.png"])
    options = {"surrogate": colour_classifier(), "steps": 1, "batch_size": 2, "progress": False}
    return train("cbla", data=data, target=0, out=tmp_path_factory.mktemp("run"), **options)


def eager(attack, layout):
    network = attack.generator.network.to(memory_format=layout)
    kernel = plain.gaussian(attack.device)

    @torch.inference_mode()
    def pixels(clean, eps):
        candidate = network.image(network(clean.contiguous(memory_format=layout)))
        return (255 * plain.smooth_project(candidate, clean, eps, kernel)).round().byte()

    return pixels


CASES = {
    "advfast": lambda attack: attack.pixels,
    "eager fp32": lambda attack: eager(attack, torch.contiguous_format),
    "channels-last": lambda attack: eager(attack, torch.channels_last),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("batch", [1, 64])
def test_generate(measure, device, attack, batch, name):
    clean, pixels = torch.rand(batch, 3, 224, 224, device=device), CASES[name](attack)
    rounds = 2 if batch > 1 and device == "cpu" else 20
    measure(f"generation, batch {batch}", name, lambda: pixels(clean, EPS), rounds=rounds)
