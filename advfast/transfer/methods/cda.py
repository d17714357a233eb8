"""CDA (Naseer et al. 2019): cross-entropy on the change in the logits."""

import torch
from torch import Tensor

from advfast.training.method import Progress
from advfast.transfer.method import GeneratorMethod, cross_entropy


class Cda(GeneratorMethod):
    def loss(self, batch: Tensor, progress: Progress) -> Tensor:
        clean = self.shown(batch, progress)
        with torch.no_grad():
            before = self.surrogate(clean).float()
        change, predicted = self.surrogate(self.generated(clean)) - before, before.argmax(1)
        if self.target is None:
            return -cross_entropy(change, predicted)
        return cross_entropy(change, self.target) + cross_entropy(-change, predicted)
