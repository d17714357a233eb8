"""Demo data: random crops of the public-domain and CC0 photos that scikit-image ships."""

import csv
import io
from pathlib import Path

import numpy as np
import skimage.data
from PIL import Image

from advfast.data.images import write_png
from advfast.storage import write_whole

TRAINING = (
    "astronaut", "coins", "immunohistochemistry", "hubble_deep_field", "retina", "brick", "grass",
)  # fmt: skip
EVALUATION = ("chelsea", "coffee", "camera", "rocket")

# For generated captions: a photo's class first, and then other words about it.
TOPICS = {
    "astronaut": "astronaut suit helmet flag portrait orange",
    "rocket": "rocket launch tower night lights pad",
    "camera": "photographer tripod coat lens lawn camera",
    "coins": "coins silver ancient rows money museum",
    "hubble_deep_field": "galaxies stars telescope space distant dark",
    "brick": "bricks wall mortar paving grey pattern",
    "chelsea": "cat whiskers fur tabby eyes pet",
    "coffee": "coffee cup saucer spoon espresso table",
}
FILLERS = "photo view detail close old bright small nice scene picture today outside"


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
    jobs = [(training, name, 48 if name == "astronaut" else 16, 0.25) for name in TRAINING]
    jobs += [(evaluation, name, 12, 0.6) for name in EVALUATION]
    for folder, name, count, smallest in jobs:
        for index, pixels in enumerate(crops(name, count, smallest)):
            write_png(folder / f"{name}-{index:02}.png", pixels)


def write_pair_samples(folder: Path) -> Path:
    """Pairs with generated captions, a class for each photo. Returns the CSV's path."""
    random, rows = np.random.default_rng(0), [("image", "text", "labels", "split")]
    for name, topic in TOPICS.items():
        words = topic.split()
        for index, pixels in enumerate(crops(name, 30, 0.3)):
            write_png(folder / f"{name}-{index:02}.png", pixels)
            caption = [*random.choice(words, 2, False), *random.choice(FILLERS.split(), 3, False)]
            split = "query" if index < 5 else "train"
            rows.append((f"{name}-{index:02}.png", " ".join(caption), words[0], split))
    csv.writer(text := io.StringIO()).writerows(rows)
    write_whole(folder / "pairs.csv", text.getvalue().encode(), replace=False)
    return folder / "pairs.csv"
