"""A new loss against CBLA and an attack of torchattacks, in one table with the paired test."""

import torch
import torchattacks

from advfast.report.transfer import evaluation_text
from advfast.transfer import evaluate, train


def margin(logits, targets):
    """How far the strongest other class leads the target, down to -5."""
    others = logits.scatter(1, targets[:, None], -torch.inf).amax(1)
    return (others - logits.gather(1, targets[:, None])[:, 0]).clamp(min=-5)


def main(surrogate, victims, photos, held_out, out, target=3, steps=2000):
    """`surrogate` is an nn.Module, and `victims` are any models."""
    common = {"data": photos, "target": target, "surrogate": surrogate, "steps": steps}
    cbla = train("cbla", out=f"{out}/cbla", **common)
    mine = train("cbla", loss=margin, out=f"{out}/margin", **common)
    pgd = torchattacks.PGD(surrogate, eps=16 / 255, alpha=2 / 255, steps=20)
    results = evaluate(cbla, mine, pgd, data=held_out, victims=[surrogate, *victims], out=out)
    print(evaluation_text(results))
    return results
