"""Batches of images, decoded ahead by threads."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from advfast.errors import InputError

_AHEAD = 2  # batches


def check_batch_size(batch_size: int) -> None:
    if batch_size < 1:
        raise InputError(f"the batch size must be at least 1, not {batch_size}")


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
    read: Callable[[int, int], np.ndarray], batches: Iterable[Iterable[int]], size: int
) -> Iterator[Tensor]:
    """A channels-last (N, 3, size, size) uint8 tensor of read(index, size) for each batch."""

    def stacked(images: list[Future[np.ndarray]]) -> Tensor:
        return torch.from_numpy(np.stack([image.result() for image in images])).permute(0, 3, 1, 2)

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        pending: deque[list[Future[np.ndarray]]] = deque()
        for batch in batches:
            pending.append([pool.submit(read, index, size) for index in batch])
            if len(pending) > _AHEAD:
                yield stacked(pending.popleft())
        yield from map(stacked, pending)
