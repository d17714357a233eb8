"""GAP (Poursaeed et al. 2018): the logarithm of the cross-entropy."""

import torch.nn.functional as F
from torch import Tensor

from advfast.training import ranks
from advfast.training.loop import WholeBatch
from advfast.training.method import Progress
from advfast.transfer.method import GeneratorMethod, per_row


def log_cross_entropy(logits: Tensor, classes: int | Tensor) -> Tensor:
    each = F.cross_entropy(logits.float(), per_row(logits, classes), reduction="none")
    # A batch that is wholly fooled can have a cross-entropy of exactly 0 in fp32.
    return (ranks.all_gather(each).mean() + 1e-12).log()


class Gap(GeneratorMethod, WholeBatch):
    def loss(self, batch: Tensor, progress: Progress) -> Tensor:
        clean = self.shown(batch, progress)
        logits = self.in_pieces(lambda x: self.surrogate(self.generated(x)), clean)
        return self.aimed(log_cross_entropy, logits, clean, 0)
