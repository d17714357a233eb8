"""PGD (Madry et al. 2018) and APGD (Croce and Hein 2020)."""

from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from advfast.evasion import losses
from advfast.evasion.batch import Ball, Rows, copy_rows, generators
from advfast.evasion.objective import Objective
from advfast.ops.projected_step import projected_step
from advfast.ops.uploads import upload

_MOMENTUM, _RISING = 0.25, 0.75


@dataclass(frozen=True)
class PGD:
    """Steps that shrink from the ball's diameter to nothing, from a random start.

    It climbs the cross-entropy. Rows that have a `rival` class climb the DLR loss towards it.
    """

    objective: Objective
    ball: Ball
    steps: int

    def start(self, rows: Rows) -> None:
        noise = torch.empty(rows.clean.shape)
        for image, draws in zip(noise, generators(rows), strict=True):
            if self.ball.norm == "linf":
                image.uniform_(-1, 1, generator=draws)
            else:
                image.normal_(generator=draws)
        rows.image = (rows.clean + self.ball.filled(upload(noise, rows.clean.device))).clamp_(0, 1)

    def advance(self, rows: Rows) -> tuple[Tensor, Tensor, Tensor]:
        image = rows.image
        logits, grad = self.objective.gradient(image, partial(self.loss, rows))
        rows.image = self.next_image(rows, logits, grad)
        return image, self.objective.margin(logits, rows.label), rows.steps >= self.steps

    def loss(self, rows: Rows, logits: Tensor) -> Tensor:
        if hasattr(rows, "rival"):
            return losses.targeted_dlr(logits, rows.label, rows.rival)
        odds = losses.log_odds(logits, rows.label)
        return -odds if self.objective.targeted else odds

    def next_image(self, rows: Rows, logits: Tensor, grad: Tensor) -> Tensor:
        norm, eps = self.ball.norm, self.ball.eps
        step = 2 * eps * (1 - rows.steps / self.steps) ** 2
        return projected_step(rows.image, grad, rows.clean, eps, step, norm=norm)


class APGD(PGD):
    """Steps with momentum, which halve, and go back to the best image, when progress stalls."""

    @cached_property
    def _windows(self) -> Tensor:
        """For each step, the length of the window that ends there, or 0."""
        length, shorter, least = (max(self.steps * share // 100, 1) for share in (22, 3, 6))
        windows, end = torch.zeros(self.steps + 1, dtype=torch.int64), 0
        while (end := end + length) <= self.steps:
            windows[end], length = length, max(length - shorter, least)
        return windows

    def start(self, rows: Rows) -> None:
        super().start(rows)
        rows.previous, rows.best = rows.image, rows.image.clone()
        rows.best_grad = torch.zeros_like(rows.image)
        rows.step = torch.full_like(rows.margin, 2 * self.ball.eps)
        rows.loss = rows.best_loss = rows.checked_loss = torch.full_like(rows.margin, -torch.inf)
        rows.rises = torch.full_like(rows.steps, -1)  # the start will count as one
        rows.halved = torch.ones_like(rows.steps, dtype=torch.bool)

    def next_image(self, rows: Rows, logits: Tensor, grad: Tensor) -> Tensor:
        image, loss = rows.image, self.loss(rows, logits)
        copy_rows(loss > rows.best_loss, (rows.best, image), (rows.best_grad, grad))
        rows.rises, rows.loss = rows.rises + (loss > rows.loss), loss
        rows.best_loss = rows.best_loss.fmax(loss)

        window = self._windows.to(loss.device)[rows.steps]
        if (check := window > 0).any():
            stalled = ~rows.halved & (rows.best_loss <= rows.checked_loss)
            halve = check & ((rows.rises <= _RISING * window) | stalled)
            rows.halved, rows.rises = halve.where(check, rows.halved), rows.rises * ~check
            rows.checked_loss = rows.best_loss.where(check, rows.checked_loss)
            rows.step = rows.step.where(~halve, rows.step / 2)
            image = image.clone()  # the loop has yet to look at it
            copy_rows(halve, (image, rows.best), (grad, rows.best_grad))

        previous, rows.previous = rows.previous, image
        return projected_step(
            image, grad, rows.clean, self.ball.eps, rows.step, previous=previous,
            momentum=_MOMENTUM * (rows.steps > 0), norm=self.ball.norm,
        )  # fmt: skip
