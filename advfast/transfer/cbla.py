"""CBLA: a generator trained so that three views of its output point at the target class."""

import torch.nn.functional as F
from torch import Tensor

from advfast.ops import cosine_loss
from advfast.transfer.method import GeneratorMethod, Loss, Updates, cross_entropy, per_row

LOSSES: dict[str, Loss] = {
    "cosine": cosine_loss,
    "ce": cross_entropy,
    "logit": lambda logits, classes: F.nll_loss(logits.float(), per_row(logits, classes)),
}


class Cbla(GeneratorMethod):
    def losses(self, batch: Tensor, done: float) -> Updates:
        clean, model = self.faded(batch, done), self.surrogate
        adversarial = self.generated(clean)
        if self.recipe.views == "sic":
            views = self.views(adversarial, mean=model.mean, std=model.std, dtype=model.dtype)
            logits = model.logits(views)
        else:
            logits = model(adversarial)
        # The sum of each view's mean.
        loss = len(logits) // len(clean) * self.aimed(LOSSES[self.recipe.loss], logits, clean)
        yield "loss", loss, self.optimizers[0]
