"""CBLA: a generator trained so that views of its output point at the target class."""

import torch
import torch.nn.functional as F
from torch import Tensor

from advfast.ops import cosine_loss, sic_views
from advfast.ops.checks import can_read
from advfast.ops.sample_views import COLUMNS
from advfast.training.method import Progress
from advfast.transfer.method import GeneratorMethod, Loss, cross_entropy, log_odds_against, per_row
from advfast.transfer.zoom import zoomed

LOSSES: dict[str, Loss] = {
    "cosine": cosine_loss,
    "ce": cross_entropy,
    "logit": lambda logits, classes: F.nll_loss(logits.float(), per_row(logits, classes)),
}


def _margin(logits: Tensor, classes: int | Tensor) -> Tensor:
    return log_odds_against(logits, classes).mean()


class Cbla(GeneratorMethod):
    conditional = True

    def loss(self, batch: Tensor, progress: Progress) -> Tensor:
        clean = self.shown(batch, progress)
        slots = self.slots(clean)
        adversarial = self.generated(clean, slots)
        if self.recipe.views == "zoom":
            adversarial = zoomed(adversarial)
        logits = (self._on_views if self.recipe.views == "sic" else self.surrogate)(adversarial)
        mean = self.aimed(self._criterion, logits, clean, slots)
        return len(logits) // len(clean) * mean  # the sum of each view's mean

    def _criterion(self, logits: Tensor, classes: int | Tensor) -> Tensor:
        if self.own_loss is not None:
            return self.own_loss(logits.float(), per_row(logits, classes)).mean()
        # Two logits are about opposite, so their cosine is a step, with no gradient.
        flat = self.recipe.loss == "cosine" and self.surrogate.classes == 2
        return (_margin if flat else LOSSES[self.recipe.loss])(logits, classes)

    def _on_views(self, images: Tensor) -> Tensor:
        model, params, count = self.surrogate, self.view_params(images), len(images)
        views = sic_views(images, params, mean=model.mean, std=model.std, dtype=model.dtype)
        if not (views.is_cpu and can_read(params)):  # a GPU would be waited for
            return model.logits(views)
        # A spatial view of no turn is the plain view again, whose logits serve for both.
        sources = torch.arange(3 * count, device="cpu")
        sources[2 * count :] -= 2 * count * (params[:, COLUMNS.index("turns")] == 0)
        distinct, places = sources.unique(return_inverse=True)
        pixels = views.permute(0, 2, 3, 1).index_select(0, distinct)  # stays channels-last
        return model.logits(pixels.permute(0, 3, 1, 2)).float().index_select(0, places)
