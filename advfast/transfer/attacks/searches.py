"""The attacks of `advfast.evasion` on one batch, within an L∞ budget of whole grey levels."""

import torch
from torch import Tensor

from advfast.evasion.batch import Ball, Rows, run
from advfast.evasion.gradient import APGD, PGD
from advfast.evasion.objective import Objective
from advfast.evasion.square import Square
from advfast.ops.quantise import budget_levels
from advfast.transfer.attacks.adversary import draws_for

SEARCHES = {"pgd": PGD, "apgd": APGD, "square": Square}


def searched(
    method: str,
    objective: Objective,
    clean: Tensor,
    classes: Tensor,
    eps: float,
    steps: int,
    seed: int,
) -> Tensor:
    """Square stops at its first success. The others go on, which helps a change to transfer."""
    seeds = torch.tensor([draws.initial_seed() for draws in draws_for(clean, seed)])
    index = torch.arange(len(clean), device=clean.device)
    rows = Rows(clean=clean, label=classes, seed=seeds.to(clean.device), index=index)
    search = SEARCHES[method](objective, Ball("linf", budget_levels(eps) / 255), steps)
    images = clean.clone()
    for ended in run(search, [rows], len(rows), lambda x: (x.margin < 0) & (method == "square")):
        if ended:
            images[ended.index] = ended.closest
    return images
