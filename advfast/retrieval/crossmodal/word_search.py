"""The baselines' search for the words to replace. It needs no gradient from the encoder.

The code of each word alone says which words to try first, and at which places. Only the encoder's
real output decides whether a change is kept.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import count

import torch
from torch import Tensor

from advfast.retrieval.crossmodal.budgets import Replacements
from advfast.retrieval.crossmodal.inputs import Batch
from advfast.retrieval.crossmodal.target import Target
from advfast.retrieval.crossmodal.wording import FIXED


def search_words(
    loss_of: Callable[[Tensor], Tensor],
    target: Target,
    budget: Replacements,
    counts: Sequence[int],
    x: Batch,
    softness: float,
) -> Iterator[Batch]:
    """The first iteration replaces all that it may. Each other tries one word, and one place."""
    wording = budget.wording
    with torch.enable_grad():
        codes = target.relaxed("text", x, softness).detach().requires_grad_()
        (pull,) = torch.autograd.grad((clean_loss := loss_of(codes)).sum(), codes)
    orders = budget.ranked(x, -pull @ target.word_codes(wording).T)

    def losses(choice: list[Tensor]) -> Tensor:
        return loss_of(target.relaxed("text", wording.replaced(x, *choice), softness))

    slots = min(budget.count, orders[0].shape[1])
    kept = [order[:, torch.arange(slots) % order.shape[1]] for order in orders]
    lowest = losses(kept)
    for done in count(1):
        if done in counts:
            if not lowest.isfinite().all():
                raise FloatingPointError("the loss of the word search is not finite")
            places = kept[0].where((lowest <= clean_loss).cpu()[:, None], FIXED)
            yield wording.replaced(x, places, kept[1])
        if done == counts[-1]:
            return
        turn, slot = divmod(done - 1, slots)
        for side in (1, 0):
            tried, order = list(kept), orders[side]
            tried[side] = kept[side].clone()
            # Places begin after the first ones, which are taken.
            tried[side][:, slot] = order[:, (turn + slots * (side == 0)) % order.shape[1]]
            better = (loss := losses(tried)) < lowest
            kept[side] = tried[side].where(better.cpu()[:, None], kept[side])
            lowest = loss.minimum(lowest)
