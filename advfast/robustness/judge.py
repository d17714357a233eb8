"""The user's plain module in fp32, which alone says whether an image is broken."""

from dataclasses import dataclass

import torch
from torch import Tensor

from advfast.evasion import losses
from advfast.evasion.batch import Ball, Rows
from advfast.models.classifier import FrozenClassifier
from advfast.models.outputs import check_finite

Update = dict[str, Tensor]
"""New values in some of the ledger's columns, for the images under "index"."""

RIVALS = 9
_ROUND_OFF = 4e-7


@dataclass(frozen=True)
class Judge:
    """A random model is scored by the share of `draws` calls in which it is right."""

    model: FrozenClassifier
    draws: int

    def score(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The share that is right, and the mean logits."""
        drawn = torch.stack([self.model.plain(images).float() for _ in range(self.draws)])
        check_finite(self.model.name, drawn.flatten(0, 1))
        return (drawn.argmax(2) == labels).float().mean(0), drawn.mean(0)

    def clean(self, rows: Rows) -> Update:
        right, logits = self.score(rows.clean, rows.label)
        rivals = losses.others(logits.nan_to_num(), rows.label).topk(rival_count(self.model))
        return {
            "index": rows.index, "readable": torch.ones_like(right, dtype=torch.bool),
            "clean_right": right, "right": right, "picked_at": right, "rivals": rivals.indices,
            "clean_margin": losses.margin(logits, rows.label).nan_to_num(),
            "predicted": logits.argmax(1),
        }  # fmt: skip

    def improved(self, rows: Rows, ball: Ball) -> Update:
        """Those of the `closest` images that are right less often than the ones held so far.

        Where its 8-bit form fools the model too, that takes an image's place.
        """
        saved, within = in_8_bits(rows.closest, rows.clean, ball)
        right, logits = self.score(saved, rows.label)
        fools = within & (right == 0)
        if (rest := ~fools & (saved != rows.closest).flatten(1).any(1)).any():
            right[rest], logits[rest] = self.score(rows.closest[rest], rows.label[rest])
        images = saved.where(fools.view(-1, 1, 1, 1), rows.closest)
        found = {"index": rows.index, "image": images, "picked_at": right, "right": right}
        found |= {"predicted": logits.argmax(1), "in_8_bits": fools}
        better = right < rows.picked_at
        found = {name: values[better] for name, values in found.items()}
        if self.draws > 1 and better.any():  # the draws that picked an image flatter it
            found["right"] = self.score(found["image"], rows.label[better])[0]
        return found


def rival_count(model: FrozenClassifier) -> int:
    return min(RIVALS, model.classes - 1)


def in_8_bits(images: Tensor, clean: Tensor, ball: Ball) -> tuple[Tensor, Tensor]:
    """The images at the nearest grey levels, or rounded towards `clean` where those are too far.

    Also which of them are within the budget: between grey levels, there may be none.
    """
    nearest, reach = (255 * images).round() / 255, ball.eps + _ROUND_OFF
    outwards = ((nearest - clean).abs() > (images - clean).abs() + _ROUND_OFF).float()
    inwards = (255 * nearest - outwards * (nearest - clean).sign()).round() / 255
    distance = (nearest - clean).abs() if ball.norm == "linf" else ball.length(nearest - clean)
    saved = nearest.where(distance <= reach, inwards)
    return saved, ball.length(saved - clean).flatten() <= reach
