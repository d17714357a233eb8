"""Batches of images, decoded ahead by threads."""

import os
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from advfast.data.images import UnreadableImage
from advfast.errors import InputError
from advfast.shapes import Shape, Size

Read = Callable[[int, Any], np.ndarray]
"""(index, size) → (H, W, C) uint8, for a `Shape` or an RGB square's side. Safe in threads."""
Picture = np.ndarray | Tensor
"""One such image: a tensor only on a GPU."""

_AHEAD = 2  # batches
_MAX_THREADS = 16
_T = TypeVar("_T")


def check_batch_size(batch_size: int) -> None:
    if batch_size < 1:
        raise InputError(f"the batch size must be at least 1, not {batch_size}")


def default_batch_size(device: torch.device, shape: Shape) -> int:
    """Small on a CPU, where a batch is fastest while its activations fit the cache."""
    fitting = 4 * 224**2 // (shape.height * shape.width)
    return min(max(fitting, 4), 256) if device.type == "cpu" else 64


def in_order(count: int, batch_size: int) -> list[range]:
    check_batch_size(batch_size)
    return [range(start, min(start + batch_size, count)) for start in range(0, count, batch_size)]


def shuffled(count: int, batch_size: int, seed: int) -> Iterator[list[int]]:
    """Full batches without end, from one shuffle of the indices after another."""
    generator = torch.Generator().manual_seed(seed)
    waiting: deque[int] = deque()
    while True:
        while len(waiting) < batch_size:
            waiting.extend(torch.randperm(count, generator=generator).tolist())
        yield [waiting.popleft() for _ in range(batch_size)]


def load_batches(
    read: Read, batches: Iterable[Iterable[int]], size: Size | Shape
) -> Iterator[Tensor]:
    """A channels-last (N, C, H, W) uint8 tensor of read(index, size) for each batch."""
    return (pixels for _, pixels in indexed_batches(read, batches, size))


def indexed_batches(
    read: Read, batches: Iterable[Iterable[int]], size: Size | Shape, *, skip: bool = False
) -> Iterator[tuple[list[int], Tensor]]:
    """`load_batches`, with each batch's indices. Always decoded by `read`, never by DALI.

    An unreadable image raises `UnreadableImage`. With `skip` it is named in a warning and left
    out, and so is a batch with nothing left.
    """
    with ThreadPoolExecutor(decoding_threads()) as pool:
        decode = partial(attempt, read, size)
        started = ([(index, pool.submit(decode, index)) for index in batch] for batch in batches)
        for batch in ahead(started):
            indices, images = [], []
            for index, future in batch:
                if not isinstance(image := future.result(), UnreadableImage):
                    indices.append(int(index))
                    images.append(image)
                elif skip:
                    warn_skipped(image)
                else:
                    raise image
            if images:
                yield indices, stacked(images, torch.device("cpu"))


def decoding_threads() -> int:
    """This rank's share of the cores. Under torchrun, torch's own count is 1."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min((cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), _MAX_THREADS))


def ahead(started: Iterable[_T]) -> Iterator[_T]:
    """The same items, each taken a few turns early, so that its work runs meanwhile."""
    pending: deque[_T] = deque()
    for item in started:
        pending.append(item)
        if len(pending) > _AHEAD:
            yield pending.popleft()
    yield from pending


def attempt(read: Read, size: Size | Shape, index: int) -> np.ndarray | UnreadableImage:
    try:
        return read(index, size)
    except UnreadableImage as error:
        return UnreadableImage(str(error))  # without the traceback, which holds the pixels


def warn_skipped(error: UnreadableImage) -> None:
    warnings.warn(f"{error}; skipping it", stacklevel=1)


def stacked(images: Sequence[Any], device: torch.device) -> Tensor:
    """Pictures as a channels-last batch on `device`."""
    if any(isinstance(image, Tensor) for image in images):
        batch = torch.stack([as_tensor(image, device) for image in images])
    else:  # NumPy, since a torch call from a loader's thread would start a second OpenMP team
        batch = torch.from_numpy(np.stack(images)).to(device)
    return batch.permute(0, 3, 1, 2)


def as_tensor(image: Picture, device: torch.device) -> Tensor:
    return image if isinstance(image, Tensor) else torch.tensor(image, device=device)
