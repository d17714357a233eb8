"""A surrogate that classifies small windows of an image as they are, at a fraction of the cost."""

import copy

import torch
from torch.utils.flop_counter import FlopCounterMode

from advfast.models.classifier import FrozenClassifier
from advfast.models.ensemble import Ensemble, Surrogate, members_of


def on_windows(surrogate: Surrogate, side: int) -> Surrogate:
    """The same models, taking `side` pixels for their size. Members keep their relative scales."""
    twin = copy.copy(surrogate)
    twin.size = side
    if isinstance(twin, Ensemble):
        twin.members = [copy.copy(member) for member in twin.members]
        for member in twin.members:
            member.size = round(member.size * side / surrogate.size)
    return twin


def takes_windows(surrogate: Surrogate, side: int, device: torch.device) -> bool:
    """Not where a model has a fixed size, or resizes its input and so sees another scale."""
    if side >= surrogate.size:
        return False
    pairs = zip(members_of(surrogate), members_of(on_windows(surrogate, side)), strict=True)
    for whole, window in pairs:
        try:
            if not _work(window, device) < _work(whole, device) * window.size / whole.size:
                return False
        except Exception:  # the model's own code may raise anything
            return False
    return True


@torch.no_grad()
def _work(model: FrozenClassifier, device: torch.device) -> int:
    with FlopCounterMode(display=False) as counter:
        # It raises where the model gives no row for each image, as after view(-1, features).
        model.plain(torch.zeros(2, 3, model.size, model.size, device=device))
    return counter.get_total_flops()
