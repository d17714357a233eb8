"""The iterative baselines. Each is a loss per query, which one batched loop minimises."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from advfast.errors import InputError
from advfast.retrieval.crossmodal.budgets import Box, Budget, Replacements, Words
from advfast.retrieval.crossmodal.inputs import OTHER, Batch
from advfast.retrieval.crossmodal.losses import likelihood, row_shares, share_a_label
from advfast.retrieval.crossmodal.target import Target
from advfast.retrieval.crossmodal.word_search import search_words
from advfast.transfer.attacks.views import diverse

# As shares of the budget.
PGD_STEP, ADAM_RATE = 0.25, 0.2
# A few words flip only the bits that are nearly undecided, and a sharper tanh singles those out.
WORD_SOFTNESS = 0.25
DOUBT = 3  # the steps in which a query must get a gradient; without one it stays where it is
KEEP = 0.1  # DACM-style's weight on the part of the code that it keeps

DHTA_CODES = 9

# From relaxed codes and the perturbation to a loss per query.
Objective = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Goal:
    """Each mask is over the queries and the rows that the target knows."""

    target: Target
    modality: str
    own: Tensor  # the rows that are relevant to a query
    wanted: Tensor  # those that it is to retrieve: the target class, or else all the others
    clean: Callable[[], Tensor]  # its relaxed code, which only DACM-style pays for

    @property
    def others(self) -> Tensor:
        return self.target.train_codes[OTHER[self.modality]]

    def away(self, codes: Tensor) -> Tensor:
        """The mean unwanted code minus the mean wanted one."""
        return (row_shares(~self.wanted) - row_shares(self.wanted)) @ codes

    def along(self, direction: Tensor) -> Objective:
        anchor = direction.sign() if self.target.outputs == "codes" else self.target.hard(direction)
        return lambda codes, delta: (codes * anchor).mean(1)


def pgd(goal: Goal) -> Objective:
    """Away from the code that best stands for the query's labels, as in SAAT."""
    return goal.along(goal.away(goal.others))


def dhta(goal: Goal) -> Objective:
    """Towards the majority of nine codes of the target class, evenly spaced among its rows."""
    codes = goal.others[goal.wanted[0]]
    count = min(DHTA_CODES, len(codes))
    return goal.along(-codes[torch.arange(count) * len(codes) // count].sum(0, keepdim=True))


def cmla(goal: Goal) -> Objective:
    """The cross-modal likelihood reversed, and the same-modality one kept."""
    same, sharpness = goal.target.train_codes[goal.modality], goal.target.sharpness
    return lambda codes, delta: (
        likelihood(sharpness * codes, goal.others, goal.wanted)
        + likelihood(sharpness * codes, same, goal.own)
        + delta.abs().flatten(1).mean(1)
    )


def dacm(goal: Goal) -> Objective:
    """Reverse the part of the code that both modalities share, and keep the rest."""
    shared = F.normalize(goal.away(goal.others + goal.target.train_codes[goal.modality]))
    with torch.no_grad():
        before = goal.clean()

    def objective(codes: Tensor, delta: Tensor) -> Tensor:
        along = ((codes - before) * shared).sum(1, keepdim=True)
        rest = (codes - before - along * shared).square().mean(1)
        return along[:, 0] / codes.shape[1] ** 0.5 + KEEP * rest + delta.square().flatten(1).mean(1)

    return objective


OBJECTIVES = {"cmla": cmla, "dacm": dacm, "pgd": pgd, "dim": pgd, "dhta": dhta}


@torch.inference_mode(False)
@torch.no_grad()
def iterate(
    method: str,
    target: Target,
    modality: str,
    budget: Budget,
    counts: Sequence[int],
    x: Batch,
    labels: Tensor,
    aim: int | None = None,
) -> Iterator[Batch]:
    """Yield each query's best result so far after each of the increasing iteration `counts`.

    "dim" yields its latest, since its loss is of a random view. `aim` is a target class.
    """
    x = x.clone() if isinstance(x, Tensor) and x.is_inference() else x
    softness = 1.0 if isinstance(budget, Box) else WORD_SOFTNESS
    own = share_a_label(labels, target.train_labels)
    wanted = ~own if aim is None else target.train_labels[:, aim].expand_as(own)
    clean = partial(target.relaxed, modality, x, softness)
    objective = OBJECTIVES[method](Goal(target, modality, own, wanted, clean))
    if isinstance(budget, Replacements):
        nothing = torch.zeros(len(x), 1, device=target.device)
        yield from search_words(
            lambda h: objective(h, nothing), target, budget, counts, x, softness
        )
        return
    dim = method == "dim" and isinstance(budget, Box)
    draws = torch.Generator().manual_seed(int(torch.randint(2**31, ()))) if dim else None
    momentum = torch.zeros_like(x)
    direction = torch.zeros_like(x, requires_grad=True)
    adam = torch.optim.Adam([direction], ADAM_RATE, eps=1e-15, fused=True)
    best, lowest = x, x.new_full((len(x),), torch.inf)
    moved = torch.zeros(len(x), dtype=torch.bool, device=x.device)
    for done in range(counts[-1] + 1):
        with torch.enable_grad():
            adversarial = budget.apply(x, direction)
            shown = (
                diverse(adversarial, draws, x.shape[2:]) if draws and x.dim() == 4 else adversarial
            )
            codes = target.relaxed(modality, shown, softness)
            loss = objective(codes, adversarial - x)
        better = ((loss < lowest) | dim).view(-1, *[1] * (x.dim() - 1))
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
            if dim:
                size = direction.grad.abs().mean([*range(1, x.dim())], keepdim=True)
                momentum += direction.grad / size.clamp(min=1e-30)
                direction.sub_(momentum.sign(), alpha=PGD_STEP)
            elif method in ("pgd", "dhta") or isinstance(budget, Words):
                direction.sub_(budget.steepest(direction.grad), alpha=PGD_STEP)
            else:
                adam.step()
            if not isinstance(budget, Words):
                direction.clamp_(-1, 1)
