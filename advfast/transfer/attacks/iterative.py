"""MIM (Dong et al. 2018) and DIM (Xie et al. 2019), with PGD, APGD and Square beside them."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Self

import torch
from torch import Tensor

from advfast.errors import InputError
from advfast.evasion.objective import Objective
from advfast.evasion.square import QUERIES
from advfast.models.ensemble import Classifiers, Surrogate, load_surrogate, members_of
from advfast.models.outputs import check_finite
from advfast.ops.seeds import seeded
from advfast.ops.uploads import upload
from advfast.settings.transfer import AttackSettings
from advfast.training.hardware import pick_device, pick_dtype
from advfast.training.loop import graphs_for
from advfast.training.replay import Replayed
from advfast.transfer.attacks.adversary import Adversary
from advfast.transfer.attacks.searches import SEARCHES, searched
from advfast.transfer.defences import NO_DEFENCE, Defence
from advfast.transfer.method import log_odds_against
from advfast.transfer.surrogates import check_gradient, describe, no_gradient
from advfast.transfer.targets import target_index
from advfast.transfer.transforms import resize_and_pad

METHODS = ("mim", "dim", *SEARCHES)
_ITERATIONS = {"mim": 300, "dim": 300, "pgd": 100, "apgd": 100, "square": QUERIES}
STEP, DIVERSITY, ENLARGED = 2 / 255, 0.5, 1.1
DRAWS = 4  # of a random defence, in each step


def default_iterations(method: str, recipe: str = "paper") -> int:
    return 20 if recipe == "fast" and method != "square" else _ITERATIONS[method]


class Iterative(Adversary):
    """An attack that needs no training, and runs the surrogate `iterations` times an image.

    With no `target`, it moves away from the labels, or else from the surrogate's predictions.
    A call may give `targets`, one for each image.
    """

    def __init__(
        self,
        method: str,
        *,
        target: int | str | None,
        surrogate: Classifiers | Surrogate = "resnet50",
        iterations: int | None = None,
        seed: int = 0,
        device: str | torch.device | None = None,
        precision: str = "auto",
    ) -> None:
        self.name = self.method = method.lower()
        if self.method not in METHODS:
            raise InputError(f"method must be one of {', '.join(METHODS)}, not {method!r}")
        AttackSettings.of({"iterations": iterations, "seed": seed})
        iterations = iterations or default_iterations(self.method)
        self.device, self.iterations, self.seed = pick_device(device), iterations, seed
        self.model = load_surrogate(surrogate, self.device, pick_dtype(self.device, precision))
        if self.method == "square" and precision == "auto":  # bf16 hides a square's small gain
            self.model = self.model.in_dtype(torch.float32)
        self.size, self.channels = self.model.size, self.model.channels
        self.classes = self.model.classes
        self.surrogate = describe(self.model)
        self.target, self.recipe = target_index(target, self.classes), f"{iterations} iterations"
        self.uses_labels, self.defence = self.target is None, NO_DEFENCE
        self._checked = False
        # Defences and DIM draw on the host, so a graph holds only the surrogate's passes.
        self._through_model: Callable[..., Tensor] = partial(_input_gradient, self.model)
        if graphs := graphs_for(self.device):
            self._through_model = Replayed(self._through_model, graphs)

    def adapted(self, defence: Defence) -> Self:
        """The same attack, with its gradients taken through `defence`."""
        aware = copy.copy(self)
        aware.defence = defence
        return aware

    def perturb(self, clean: Tensor, eps: float, labels: Tensor | None) -> Tensor:
        # Every batch gets the same draws, so that the batch size changes no result.
        with seeded(self.seed, self.device):
            return self._perturb(clean, eps, labels, torch.Generator().manual_seed(self.seed))

    def _perturb(
        self, clean: Tensor, eps: float, labels: Tensor | None, draws: torch.Generator
    ) -> Tensor:
        classes: int | Tensor
        if self.target is not None:
            classes = self.target
        elif labels is None:
            classes = self.model(clean).argmax(1)
        else:
            classes = upload(labels, self.device).to(torch.int64, copy=True)
        members = members_of(self.model) if self.method != "square" else []
        if (len(members) > 1 or self.method in SEARCHES) and not self._checked:
            for member in members:  # or the others' gradients would hide that one has none
                check_gradient(member, clean)
            self._checked = True
        if self.method in SEARCHES:
            objective = Objective(
                lambda images: self.model(self.defence.differentiable(images, draws)),
                DRAWS if self.defence.is_random(clean) else 1,
                targeted=self.targeted,
            )
            classes = torch.as_tensor(classes, device=self.device).expand(len(clean))
            return searched(self.method, objective, clean, classes, eps, self.iterations, self.seed)
        step = max(STEP, eps / self.iterations) * (-1 if self.targeted else 1)
        low, high = (clean - eps).clamp_(min=0), (clean + eps).clamp_(max=1)
        adversarial, momentum = clean.clone(), torch.zeros_like(clean)
        for _ in range(self.iterations):
            grad = self._gradient(adversarial, classes, draws)
            momentum.addcdiv_(grad, grad.abs().mean((1, 2, 3), keepdim=True).clamp_(min=1e-36))
            adversarial.add_(momentum.sign(), alpha=step).clamp_(low, high)
        self._check_momentum(momentum, clean, classes)
        return adversarial

    def _check_momentum(self, momentum: Tensor, clean: Tensor, classes: int | Tensor) -> None:
        """Stop if an image's momentum is 0 or NaN: it never moved, so the model looks robust."""
        sizes = momentum.abs().amax((1, 2, 3))
        if ((sizes > 0) & sizes.isfinite()).all():
            return
        check_finite(self.model.name, logits := self.model(self.defence(clean)))
        if not sizes.isfinite().all():
            raise FloatingPointError(f"the gradients of {self.model.name} are not finite")
        fooled = (logits.argmax(1) == classes) == self.targeted
        if stuck := int(((sizes == 0) & ~fooled).sum()):
            raise no_gradient(self.model.name, f"on {stuck} of a batch of {len(clean)} images")

    @torch.enable_grad()
    def _gradient(self, images: Tensor, classes: int | Tensor, draws: torch.Generator) -> Tensor:
        images = images.detach().requires_grad_()
        for _ in range(DRAWS if self.defence.is_random(images) else 1):
            seen = self.defence.differentiable(images, draws)
            if self.method == "dim" and torch.rand((), generator=draws) < DIVERSITY:
                seen = resize_and_pad(seen, draws, (1, ENLARGED), ENLARGED, "bilinear", fill=0)
            if seen.requires_grad:
                seen.backward(self._through_model(seen, classes), inputs=[images])
        if images.grad is None:
            raise no_gradient(self.model.name, "with respect to its input")
        return images.grad


def _input_gradient(model: Surrogate, images: Tensor, classes: int | Tensor) -> Tensor:
    images = images.detach().requires_grad_()
    loss = log_odds_against(model(images), classes).sum()
    (grad,) = (
        torch.autograd.grad(loss, images, allow_unused=True) if loss.requires_grad else (None,)
    )
    if grad is None:
        raise no_gradient(model.name, "with respect to its input")
    return grad
