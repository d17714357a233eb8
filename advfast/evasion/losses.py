"""Margins and losses of logits, for each row. None saturates, and all work with two classes."""

import torch
from torch import Tensor

_TINY = 1e-30


def of_class(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.gather(1, classes[:, None])[:, 0]


def others(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.scatter(1, classes[:, None], -torch.inf)


def margin(logits: Tensor, label: Tensor) -> Tensor:
    """The lead of the label over the best other class: below 0 where the model is wrong."""
    return of_class(logits, label) - others(logits, label).amax(1)


def log_odds(logits: Tensor, label: Tensor) -> Tensor:
    """log((1 - p) / p), which rises and falls with the cross-entropy and shares its direction."""
    return others(logits, label).logsumexp(1) - of_class(logits, label)


def targeted_dlr(logits: Tensor, label: Tensor, target: Tensor) -> Tensor:
    """The difference of logits ratio. Its divisor needs four classes, and is 1 without them."""
    lead = of_class(logits, target) - of_class(logits, label)
    if logits.shape[1] < 4:
        return lead
    top = logits.topk(4).values
    spread = top[:, 0] - (top[:, 2] + top[:, 3]) / 2
    return lead / spread.where(spread.isfinite() & (spread > _TINY), 1)
