"""GAP (Poursaeed et al. 2018): the logarithm of the cross-entropy."""

from torch import Tensor

from advfast.transfer.method import GeneratorMethod, Updates, cross_entropy


def log_cross_entropy(logits: Tensor, classes: int | Tensor) -> Tensor:
    # A batch that is wholly fooled can have a cross-entropy of exactly 0 in fp32.
    return (cross_entropy(logits, classes) + 1e-12).log()


class Gap(GeneratorMethod):
    def losses(self, batch: Tensor, done: float) -> Updates:
        clean = self.faded(batch, done)
        logits = self.surrogate(self.generated(clean))
        yield "loss", self.aimed(log_cross_entropy, logits, clean), self.optimizers[0]
