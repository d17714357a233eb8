"""Seed every global generator that a model may draw from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from advfast.errors import InputError


def seed_torch(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)


def seed_all(seed: int, device: torch.device) -> None:
    if not -(2**63) <= seed < 2**64:
        raise InputError(f"a seed must fit in 64 bits, unlike {seed}")
    seed_torch(seed, device)
    random.seed(int(seed))
    np.random.seed(int(seed) % 2**32)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch, NumPy and Python for the block, and give the caller's states back after it."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            seed_all(seed, device)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
