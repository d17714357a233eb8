"""Signed steps with momentum: MIM, DIM, Logit, CFM and S4ST. PGD, APGD and Square stand beside."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor

from advfast.errors import InputError
from advfast.evasion.objective import Objective
from advfast.evasion.square import QUERIES
from advfast.models.ensemble import Classifiers, Surrogate, load_surrogate, members_of
from advfast.models.outputs import check_finite
from advfast.ops.resample import resample
from advfast.ops.seeds import seeded
from advfast.ops.uploads import upload
from advfast.settings.transfer import AttackSettings
from advfast.training.hardware import pick_device, pick_dtype
from advfast.training.loop import graphs_for
from advfast.training.replay import Replayed
from advfast.transfer.attacks import views
from advfast.transfer.attacks.adversary import Adversary
from advfast.transfer.attacks.mixup import Mixup
from advfast.transfer.attacks.searches import SEARCHES, searched
from advfast.transfer.defences import NO_DEFENCE, Defence
from advfast.transfer.method import log_odds_against, per_row
from advfast.transfer.surrogates import check_gradient, describe, no_gradient
from advfast.transfer.targets import target_index


class _Method(NamedTuple):
    iterations: int
    view: views.View | None = None
    logit: bool = False  # the logit loss and a smoothed gradient, as in Zhao et al. 2021
    mixes: bool = False


_METHODS = {
    "mim": _Method(300),  # Dong et al. 2018
    "dim": _Method(300, views.diverse),
    "logit": _Method(300, views.diverse, logit=True),
    "cfm": _Method(300, views.resized_diverse, logit=True, mixes=True),
    "s4st": _Method(900, views.scaled_blocks, logit=True),
    "pgd": _Method(100),
    "apgd": _Method(100),
    "square": _Method(QUERIES),
}
METHODS = tuple(_METHODS)
STEP = 2 / 255
DRAWS = 4  # of a random defence, in each step

Passes = list[tuple[views.Sides, Callable[..., Tensor]]]
"""For each model that gets a view of its own: its size, and what gives the gradient of its loss."""


def default_iterations(method: str, recipe: str = "paper") -> int:
    return 20 if recipe == "fast" and method != "square" else _METHODS[method].iterations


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
        # The logit loss of an ensemble is the sum of its members', so each can have its own view.
        logit = _METHODS[self.method].logit
        models: Sequence[Surrogate] = members_of(self.model) if logit else [self.model]
        self._passes: Passes = []
        for model in models:
            through = partial(_input_gradient, model, _logit_against if logit else log_odds_against)
            # Defences and views draw on the host, so a graph holds only the surrogate's passes.
            graphs = graphs_for(self.device)
            alike = all(member.shape == model.shape for member in members_of(model))
            sides = model.shape[1:] if alike else None
            self._passes.append((sides, Replayed(through, graphs) if graphs else through))

    def adapted(self, defence: Defence) -> Self:
        """The same attack, with its gradients taken through `defence`."""
        aware = copy.copy(self)
        aware.defence = defence
        return aware

    def perturb(self, clean: Tensor, eps: float, labels: Tensor | None) -> Tensor:
        # Every batch gets the same draws, so that the batch size changes no result but CFM's.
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
        return self._with_momentum(clean, eps, classes, draws)

    def _with_momentum(
        self, clean: Tensor, eps: float, classes: int | Tensor, draws: torch.Generator
    ) -> Tensor:
        method, passes = _METHODS[self.method], self._passes
        if method.mixes:
            passes = [
                (m.shape[1:], partial(_input_gradient, Mixup(m, clean, draws), _logit_against))
                for m in members_of(self.model)
            ]
        blurs = [views.blur(side) for side in clean.shape[2:] if method.logit]
        step = max(STEP, eps / self.iterations) * (-1 if self.targeted else 1)
        low, high = (clean - eps).clamp_(min=0), (clean + eps).clamp_(max=1)
        adversarial, momentum = clean.clone(), torch.zeros_like(clean)
        for _ in range(self.iterations):
            grad = self._gradient(adversarial, classes, passes, draws)
            grad = resample(grad, *blurs) if blurs else grad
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
    def _gradient(
        self, images: Tensor, classes: int | Tensor, passes: Passes, draws: torch.Generator
    ) -> Tensor:
        images, view = images.detach().requires_grad_(), _METHODS[self.method].view
        for _ in range(DRAWS if self.defence.is_random(images) else 1):
            defended, ends, grads = self.defence.differentiable(images, draws), [], []
            if not defended.requires_grad:
                continue
            for size, through in passes:
                ends.append(view(defended, draws, size) if view else defended)
                grads.append(through(ends[-1], classes))
            torch.autograd.backward(ends, grads, inputs=[images])
        if images.grad is None:
            raise no_gradient(self.model.name, "with respect to its input")
        return images.grad


def _logit_against(logits: Tensor, classes: int | Tensor) -> Tensor:
    """The mean logit less the class's: what raises all logits alike changes no prediction."""
    logits, counted = logits.float(), logits.isfinite()
    mean = logits.where(counted, 0).sum(1) / counted.sum(1)
    return mean - logits.gather(1, per_row(logits, classes)[:, None])[:, 0]


def _input_gradient(
    model: Surrogate | Mixup,
    against: Callable[[Tensor, int | Tensor], Tensor],
    images: Tensor,
    classes: int | Tensor,
) -> Tensor:
    images = images.detach().requires_grad_()
    loss = against(model(images), classes).sum()
    (grad,) = (
        torch.autograd.grad(loss, images, allow_unused=True) if loss.requires_grad else (None,)
    )
    if grad is None:
        raise no_gradient(model.name, "with respect to its input")
    return grad
