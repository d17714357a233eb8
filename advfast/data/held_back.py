"""The images that a training leaves out, to be checked on."""

import numpy as np

MOST = 64
_FEWEST_IMAGES, _ONE_IN = 50, 10


def held_count(images: int) -> int:
    """A tenth, unless that would be too few to tell anything."""
    return min(images // _ONE_IN, MOST) if images >= _FEWEST_IMAGES else 0


def split(images: int, held: int) -> tuple[list[int], list[int]]:
    """The places to train on, and those held back. Runs store only the two counts."""
    order = np.random.RandomState(0).permutation(images)  # NumPy never changes this stream
    return np.sort(order[held:]).tolist(), np.sort(order[:held]).tolist()
