"""From the ledger to the parts of a result."""

from collections.abc import Iterator
from itertools import groupby

from torch import Tensor

from advfast.pictures import png_base64
from advfast.robustness.cascade import Images
from advfast.robustness.ledger import Ledger
from advfast.robustness.results import AttackCount, BrokenImage, Budget, Finding, eps_text
from advfast.transfer.evaluation.results import Rate
from advfast.transfer.targets import target_name

_EXAMPLES = 6
_SQUARE_SHARE = 0.002  # of the images, from which AutoAttack too doubts the gradients


def curve(ledger: Ledger) -> Iterator[Budget]:
    total, hits, end = int(ledger.readable.sum()), ledger.clean_hits, 0
    for eps, records in groupby(ledger.progress.stages, lambda record: record.eps):
        attacks = []
        for name, alike in groupby(records, lambda record: record.name):
            group = list(alike)
            left = min(hits, group[-1].hits)  # a random model's fresh draws may come out better
            if attacked := max(record.attacked for record in group):
                seconds = sum(record.seconds for record in group)
                attacks.append(AttackCount(name, attacked, hits - left, seconds))
            hits, end = left, end + len(group)
        broken = _broken(ledger) & (ledger.stage < end)
        counts = int(broken.sum()), int((broken & ledger.in_8_bits).sum())
        yield Budget(eps, Rate(hits, total), *counts, attacks)


def _broken(ledger: Ledger) -> Tensor:
    return ~ledger.alive & (ledger.stage >= 0)


def broken_at(ledger: Ledger) -> list[float | None]:
    budgets = [*(record.eps for record in ledger.progress.stages), 0.0]  # stage -1 is none
    open_ = (ledger.alive | ~ledger.readable).tolist()
    return [None if x else budgets[n] for x, n in zip(open_, ledger.stage.tolist(), strict=True)]


def findings(ledger: Ledger, budgets: list[Budget], masked: bool) -> Iterator[Finding]:
    beaten = []
    for budget in budgets:
        broken = sum(x.broken for x in budget.attacks if x.name.startswith("Square"))
        if broken > _SQUARE_SHARE * budget.robust_accuracy.total and not masked:
            beaten.append(f"{broken:,} at {eps_text(budget.eps)}")
    if beaten:
        yield Finding(
            "Square beats the gradients",
            f"Square broke images that the gradient attacks had left: {', '.join(beaten)}. The"
            " gradients are partly masked, and an attack made for this model may break more.",
        )
    if flat := int((ledger.alive & (ledger.by_any >= 0.99999 * ledger.clean_margin)).sum()):
        yield Finding(
            "flat scores",
            f"No attack could lower the margin of {flat:,} of the surviving images at all. Unless"
            " the budget cannot change what the model sees, they only look robust: give a"
            " differentiable form of the model among the surrogates.",
        )


def examples(
    ledger: Ledger, images: Images, adversarial: Tensor, classes: int
) -> Iterator[BrokenImage]:
    """The worst: of those that the smallest budget and the cheapest attack broke, the surest."""
    index = _broken(ledger).nonzero()[:, 0]
    index = index[ledger.clean_margin[index].argsort(descending=True, stable=True)]
    index = index[ledger.stage[index].argsort(stable=True)][:_EXAMPLES]
    names = images.source.names
    for rows in images.batches(index):
        for row, clean in zip(rows.index.tolist(), rows.clean, strict=True):
            record = ledger.progress.stages[ledger.stage[row]]
            before, after = png_base64(clean), png_base64(adversarial[row])
            label = target_name(int(images.labels[row]), classes)
            predicted = target_name(int(ledger.predicted[row]), classes)
            yield BrokenImage(names[row], before, after, label, predicted, record.name, record.eps)
