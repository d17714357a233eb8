"""The host's random numbers, which no traced or recorded graph can draw again."""

import pickle
import random

import numpy as np
import torch


def host_random_state(with_torch: bool = True) -> bytes:
    """Changes with every draw from Python's, NumPy's or torch's global generator on the CPU."""
    state = torch.get_rng_state().numpy() if with_torch else None
    return pickle.dumps((state, random.getstate(), np.random.get_state()))
