"""Demo data: random crops of the public-domain and CC0 photos that scikit-image ships."""

from pathlib import Path

import numpy as np
import skimage.data
from PIL import Image

from advfast.data.images import write_png

TRAINING = (
    "astronaut", "rocket", "camera", "coins", "immunohistochemistry", "hubble_deep_field",
    "brick", "grass",
)  # fmt: skip
# Other photos than the training ones, by their ImageNet class: tabby cat and espresso.
EVALUATION = {"chelsea": "n02123045", "coffee": "n07920052"}


def crops(name: str, count: int, smallest: float, size: int = 224) -> list[np.ndarray]:
    """Square crops with at least `smallest` of the photo's short side; every other is mirrored."""
    photo = Image.fromarray(getattr(skimage.data, name)()).convert("RGB")
    random, result = np.random.default_rng(list(name.encode())), []
    for index in range(count):
        side = random.uniform(smallest, 1) * min(photo.size)
        left, top = (random.uniform(0, extent - side) for extent in photo.size)
        box = (left, top, left + side, top + side)
        pixels = np.asarray(photo.resize((size, size), Image.Resampling.BILINEAR, box))
        result.append(pixels[:, ::-1] if index % 2 else pixels)
    return result


def write_transfer_samples(training: Path, evaluation: Path) -> None:
    jobs = [(training, name, 0.25) for name in TRAINING]
    jobs += [(evaluation / wnid, name, 0.7) for name, wnid in EVALUATION.items()]
    for folder, name, smallest in jobs:
        for index, pixels in enumerate(crops(name, 24, smallest)):
            write_png(folder / f"{name}-{index:02}.png", pixels)
