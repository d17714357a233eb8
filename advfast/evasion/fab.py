"""Targeted FAB (Croce and Hein 2020), which walks along a class boundary towards the image.

It starts outside the budget, and so finds its way where the gradients within it are flat.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from advfast.evasion.batch import Ball, Rows, per_image
from advfast.evasion.losses import of_class
from advfast.evasion.objective import Objective
from advfast.ops.projected_step import project

_OVERSHOOT, _MOST_BIAS, _BACK = 1.05, 0.1, 0.9
_NEWTON_STEPS, _ALMOST = 8, 1.2


@dataclass(frozen=True)
class FAB:
    """Rows need a `rival` class. An image beyond the budget has an infinite margin."""

    objective: Objective
    ball: Ball
    steps: int

    def start(self, rows: Rows) -> None:
        rows.image = rows.clean

    def advance(self, rows: Rows) -> tuple[Tensor, Tensor, Tensor]:
        def lead(logits: Tensor) -> Tensor:
            return of_class(logits, rows.rival) - of_class(logits, rows.label)

        image, clean, ball = rows.image, rows.clean, self.ball
        logits, grad = self.objective.gradient(image, lead)
        gap, grad = -per_image(lead(logits)), grad.nan_to_num(0, 0, 0)
        both = (image, clean), (grad, grad), (gap, gap + _dot(grad, image - clean))
        starts, grads, gaps = map(torch.cat, both)
        near, far = to_plane(starts, grads, gaps, ball.norm).chunk(2)
        lengths = ball.length(near), ball.length(far)
        bias = (lengths[0] / (lengths[0] + lengths[1] + 1e-12)).clamp(max=_MOST_BIAS)
        image = (image + _OVERSHOOT * near).lerp(clean + _OVERSHOOT * far, bias).clamp_(0, 1)

        margin = self.objective.margin(self.objective.logits(image), rows.label)
        rows.image = clean.lerp(image, per_image(torch.where(margin < 0, _BACK, 1)))
        # It overshoots the boundary, so an image just beyond the budget may do when pulled in.
        reach = ball.length(image - clean).flatten() / ball.eps
        almost = (margin < 0) & (reach > 1) & (reach < _ALMOST)
        image, margin = (
            project(image, clean, ball.eps, ball.norm),
            margin.where(reach <= 1, torch.inf),
        )
        if almost.any():
            pulled = self.objective.logits(image[almost])
            margin[almost] = self.objective.margin(pulled, rows.label[almost])
        return image, margin, rows.steps + 1 >= self.steps


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum((1, 2, 3), keepdim=True)


def to_plane(image: Tensor, grad: Tensor, gap: Tensor, norm: str) -> Tensor:
    """The least change within [0, 1] whose product with `grad` is `gap`, or comes nearest to it."""
    scale = grad.abs().amax((1, 2, 3), keepdim=True).clamp(min=1e-30)
    sign, weight, gap = (grad * gap.sign()).sign(), grad.abs() / scale, gap.abs() / scale
    room, speed = sign.relu() - sign * image, weight if norm == "l2" else sign.abs()
    # Every value moves at its speed until it meets 0 or 1. The product is concave in the time.
    time, slopes = torch.zeros_like(gap), weight * speed
    for _ in range(_NEWTON_STEPS):
        change = room.minimum(time * speed)
        slope = _dot(slopes, (room - change).sign())
        time = time + ((gap - _dot(weight, change)) / slope).nan_to_num(0, 0, 0).clamp(0, 1e9)
    return sign * room.minimum(time * speed)
