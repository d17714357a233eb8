"""TTP (Naseer et al. 2021): match the surrogate's outputs on real images of the target class."""

import torch
import torch.nn.functional as F
from torch import Tensor

from advfast.training import ranks
from advfast.training.loop import WholeBatch
from advfast.training.method import Progress
from advfast.transfer.method import GeneratorMethod


def _two_way_kl(first: Tensor, second: Tensor) -> Tensor:
    """KL(p‖q) + KL(q‖p) between the softmaxes of the rows, averaged over them."""
    log_p, log_q = first.log_softmax(1), second.log_softmax(1)
    return ((log_p.exp() - log_q.exp()) * (log_p - log_q)).sum(1).mean()


def _cosines(first: Tensor, second: Tensor) -> Tensor:
    return F.normalize(first) @ F.normalize(second).T


class Ttp(GeneratorMethod, WholeBatch):
    needs_examples = True

    def _logits(self, clean: Tensor) -> Tensor:
        """(N, views, classes)."""
        logits = self.surrogate(self.generated(self.views(clean))).float()
        return torch.stack(logits.chunk(3), dim=1)

    def loss(self, batch: tuple[Tensor, Tensor], progress: Progress) -> Tensor:
        clean, examples = batch
        with torch.no_grad():
            real = ranks.all_gather(self.whole(examples).float())
        logits = ranks.all_gather(self.in_pieces(self._logits, self.shown(clean, progress)))
        plain, *others = views = logits.unbind(1)
        terms = [_two_way_kl(view, real) for view in views]
        terms += [_two_way_kl(_cosines(plain, view), _cosines(real, real)) for view in others]
        return torch.stack(terms).sum()
