"""CDA (Naseer et al. 2019): cross-entropy on the change in the logits."""

import torch
from torch import Tensor

from advfast.transfer.method import GeneratorMethod, Updates, cross_entropy


class Cda(GeneratorMethod):
    def losses(self, batch: Tensor, done: float) -> Updates:
        clean = self.faded(batch, done)
        with torch.no_grad():
            before = self.surrogate(clean).float()
        change, predicted = self.surrogate(self.generated(clean)) - before, before.argmax(1)
        if self.target is None:
            loss = -cross_entropy(change, predicted)
        else:
            loss = cross_entropy(change, self.target) + cross_entropy(-change, predicted)
        yield "loss", loss, self.optimizers[0]
