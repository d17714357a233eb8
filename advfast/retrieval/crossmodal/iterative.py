"""The iterative baselines. Each is a loss per query, which one batched loop minimises."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from advfast.errors import InputError
from advfast.retrieval.crossmodal.budgets import Budget, Words
from advfast.retrieval.crossmodal.inputs import OTHER
from advfast.retrieval.crossmodal.losses import likelihood, row_shares, share_a_label
from advfast.retrieval.crossmodal.target import Target

# As shares of the budget.
PGD_STEP, ADAM_RATE = 0.25, 0.2
# A few words flip only the bits that are nearly undecided, and a sharper tanh singles those out.
WORD_SOFTNESS = 0.25
DOUBT = 3  # the steps in which a query must get a gradient; without one it stays where it is
KEEP = 0.1  # DACM-style's weight on the part of the code that it keeps

Codes = Callable[[], Tensor]  # of the clean queries, which only DACM-style pays for
# From relaxed codes and the perturbation to a loss per query.
Objective = Callable[[Tensor, Tensor], Tensor]


def _contrast(codes: Tensor, similar: Tensor) -> Tensor:
    """The mean relevant code minus the mean irrelevant one."""
    return (row_shares(similar) - row_shares(~similar)) @ codes


def pgd(target: Target, modality: str, clean: Codes, similar: Tensor) -> Objective:
    """Away from the code that best stands for the query's labels, as in SAAT."""
    anchor = _contrast(target.train_codes[OTHER[modality]], similar).sign()
    return lambda codes, delta: (codes * anchor).mean(1)


def cmla(target: Target, modality: str, clean: Codes, similar: Tensor) -> Objective:
    """The cross-modal likelihood reversed, and the same-modality one kept."""
    same, other = target.train_codes[modality], target.train_codes[OTHER[modality]]
    return lambda codes, delta: (
        likelihood(codes, other, ~similar)
        + likelihood(codes, same, similar)
        + delta.abs().flatten(1).mean(1)
    )


def dacm(target: Target, modality: str, clean: Codes, similar: Tensor) -> Objective:
    """Reverse the part of the code that both modalities share, and keep the rest."""
    shared = F.normalize(
        _contrast(target.train_codes["image"] + target.train_codes["text"], similar)
    )
    with torch.no_grad():
        before = clean()

    def objective(codes: Tensor, delta: Tensor) -> Tensor:
        along = ((codes - before) * shared).sum(1, keepdim=True)
        rest = (codes - before - along * shared).square().mean(1)
        return along[:, 0] / codes.shape[1] ** 0.5 + KEEP * rest + delta.square().flatten(1).mean(1)

    return objective


OBJECTIVES = {"cmla": cmla, "dacm": dacm, "pgd": pgd}


@torch.inference_mode(False)
@torch.no_grad()
def iterate(
    method: str,
    target: Target,
    modality: str,
    budget: Budget,
    counts: Sequence[int],
    x: Tensor,
    labels: Tensor,
) -> Iterator[Tensor]:
    """Yield each query's best result so far after each of the increasing iteration `counts`."""
    x = x.clone() if x.is_inference() else x
    softness = WORD_SOFTNESS if isinstance(budget, Words) else 1.0
    similar = share_a_label(labels, target.train_labels)
    clean = partial(target.relaxed, modality, x, softness)
    objective = OBJECTIVES[method](target, modality, clean, similar)
    direction = torch.zeros_like(x, requires_grad=True)
    adam = torch.optim.Adam([direction], ADAM_RATE, eps=1e-15, fused=True)
    best, lowest = x, x.new_full((len(x),), torch.inf)
    moved = torch.zeros(len(x), dtype=torch.bool, device=x.device)
    for done in range(counts[-1] + 1):
        with torch.enable_grad():
            adversarial = budget.apply(x, direction)
            codes = target.relaxed(modality, adversarial, softness)
            loss = objective(codes, adversarial - x)
        better = (loss < lowest).view(-1, *[1] * (x.dim() - 1))
        best, lowest = adversarial.detach().where(better, best), loss.detach().minimum(lowest)
        if done in counts:
            if not lowest.isfinite().all():
                raise FloatingPointError(f"the loss of {method} is not finite")
            if done and not moved.all():
                raise InputError(
                    f"the {modality} encoder has no gradient on {int((~moved).sum())} of a batch of"
                    f" {len(x)} queries, so it would look robust: it may round or saturate"
                )
            yield budget.as_saved(best, x)
        if done == counts[-1]:
            return
        direction.grad, pull = torch.autograd.grad(loss, (direction, codes), torch.ones_like(loss))
        if done < DOUBT:  # where all training codes tie, the loss is flat and the encoder blameless
            moved |= direction.grad.flatten(1).any(1) | ~pull.any(1)
        with torch.no_grad():
            # Words are ranked by their summed gradients: Adam or a clamp would tie them.
            if method == "pgd" or isinstance(budget, Words):
                direction.sub_(budget.steepest(direction.grad), alpha=PGD_STEP)
            else:
                adam.step()
            if not isinstance(budget, Words):
                direction.clamp_(-1, 1)
