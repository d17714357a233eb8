"""A surrogate that classifies small windows of an image as they are, at a fraction of the cost."""

import copy
import math

import torch
from torch.utils.flop_counter import FlopCounterMode

from advfast.models.classifier import FrozenClassifier
from advfast.models.ensemble import Ensemble, Surrogate, members_of
from advfast.shapes import Shape, Size, sides


def on_windows(surrogate: Surrogate, size: Size) -> Surrogate:
    """The same models, taking `size` for their own. Members keep their relative scales."""
    twin = copy.copy(surrogate)
    twin.size = size
    if isinstance(twin, Ensemble):
        twin.members = [copy.copy(member) for member in twin.members]
        for member in twin.members:
            axes = zip(sides(member.size), sides(size), sides(surrogate.size), strict=True)
            member.size = Shape(1, *(round(own * new / old) for own, new, old in axes)).size
    return twin


def takes_windows(surrogate: Surrogate, side: int, device: torch.device) -> bool:
    """Whether it can classify a window: not if it has a fixed size, or resizes its input."""
    if side >= min(sides(surrogate.size)):
        return False
    pairs = zip(members_of(surrogate), members_of(on_windows(surrogate, side)), strict=True)
    for whole, window in pairs:
        share = (math.prod(window.shape) / math.prod(whole.shape)) ** 0.5
        try:
            if not _work(window, device) < _work(whole, device) * share:
                return False
        except Exception:  # the model's own code may raise anything
            return False
    return True


@torch.no_grad()
def _work(model: FrozenClassifier, device: torch.device) -> int:
    with FlopCounterMode(display=False) as counter:
        # It raises where the model gives no row for each image, as after view(-1, features).
        model.plain(torch.zeros(2, *model.shape, device=device))
    return counter.get_total_flops()
