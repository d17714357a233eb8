"""MIM (Dong et al. 2018) and DIM (Xie et al. 2019): signed steps with momentum."""

import copy
from typing import Self

import torch
from torch import Tensor

from advfast.errors import InputError
from advfast.models.ensemble import Classifiers, Surrogate, load_surrogate
from advfast.ops.uploads import upload
from advfast.training.hardware import pick_device, pick_dtype
from advfast.transfer.adversary import Adversary
from advfast.transfer.defences import NO_DEFENCE, Defence, resize_and_pad
from advfast.transfer.method import cross_entropy
from advfast.transfer.targets import target_index

METHODS = ("mim", "dim")
ITERATIONS = {"paper": 300, "fast": 20}
MAX_ITERATIONS = 100_000
STEP, DIVERSITY, ENLARGED = 2 / 255, 0.5, 1.1
DRAWS = 4  # of a random defence, in each step


def check_iterations(iterations: int) -> None:
    if not 1 <= iterations <= MAX_ITERATIONS:
        raise InputError(f"iterations must lie in 1 to {MAX_ITERATIONS:,}, not {iterations}")


class Iterative(Adversary):
    """An attack that needs no training, and runs the surrogate `iterations` times an image.

    With no `target`, it moves away from the labels, or else from the surrogate's predictions.
    """

    def __init__(
        self,
        method: str,
        *,
        target: int | str | None,
        surrogate: Classifiers | Surrogate = "resnet50",
        iterations: int = ITERATIONS["paper"],
        seed: int = 0,
        device: str | torch.device | None = None,
        precision: str = "auto",
    ) -> None:
        self.name = self.method = method.lower()
        if self.method not in METHODS:
            raise InputError(f"method must be one of {', '.join(METHODS)}, not {method!r}")
        check_iterations(iterations)
        self.device, self.iterations, self.seed = pick_device(device), iterations, seed
        self.model = load_surrogate(surrogate, self.device, pick_dtype(self.device, precision))
        self.size, self.classes = self.model.size, self.model.classes
        self.surrogate = {"name": self.model.name, "fingerprint": self.model.fingerprint}
        self.target, self.recipe = target_index(target, self.classes), f"{iterations} iterations"
        self.uses_labels, self.defence = self.target is None, NO_DEFENCE

    def adapted(self, defence: Defence) -> Self:
        """The same attack, with its gradients taken through `defence`."""
        aware = copy.copy(self)
        aware.defence = defence
        return aware

    def perturb(self, clean: Tensor, eps: float, labels: Tensor | None) -> Tensor:
        classes: int | Tensor
        if self.target is not None:
            classes = self.target
        else:
            classes = self.model(clean).argmax(1) if labels is None else upload(labels, self.device)
        # Every batch gets the same draws, so that the batch size changes no result.
        draws = torch.Generator().manual_seed(self.seed)
        step = max(STEP, eps / self.iterations) * (1 if self.target is None else -1)
        low, high = (clean - eps).clamp_(min=0), (clean + eps).clamp_(max=1)
        adversarial, momentum = clean.clone(), torch.zeros_like(clean)
        for _ in range(self.iterations):
            grad = self._gradient(adversarial, classes, draws)
            momentum.addcdiv_(grad, grad.abs().mean((1, 2, 3), keepdim=True).clamp_(min=1e-36))
            adversarial.add_(momentum.sign(), alpha=step).clamp_(low, high)
        if not momentum.isfinite().all():  # its sign would be 0, and the model look robust
            raise FloatingPointError(f"the gradients of {self.model.name} are not finite")
        return adversarial

    @torch.enable_grad()
    def _gradient(self, images: Tensor, classes: int | Tensor, draws: torch.Generator) -> Tensor:
        images = images.detach().requires_grad_()
        for _ in range(1 if self.defence.transform else DRAWS):
            seen = self.defence.differentiable(images, draws)
            if self.method == "dim" and torch.rand((), generator=draws) < DIVERSITY:
                seen = resize_and_pad(seen, draws, (1, ENLARGED), ENLARGED, "bilinear", fill=0)
            cross_entropy(self.model(seen), classes).backward(inputs=[images])
        assert images.grad is not None
        return images.grad
