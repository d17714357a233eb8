"""What a few images show of a model: whether it is random, hides its gradient, or suits bf16."""

from dataclasses import dataclass, field
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from advfast.errors import InputError
from advfast.evasion import losses
from advfast.evasion.batch import Rows
from advfast.evasion.objective import Network, Objective
from advfast.models.classifier import FrozenClassifier
from advfast.models.outputs import check_finite
from advfast.robustness.unmask import Unmasked
from advfast.transfer.evaluation import sanity

_REPEATS = 30
_SATURATED = 17  # the lead from which fp32's softmax is exactly 1
# bf16 must give the direction of the gradient, and margins to within a share of their size.
_LEAST_COSINE, _MOST_ERROR = 0.9, 0.05


@dataclass
class Traits:
    random: bool = False
    masked: bool = False  # whether some images have no gradient
    unmasks: bool = False  # whether `Unmasked` gives them one
    has_gradient: bool = True  # whether any image has one, if need be unmasked
    narrow: bool = False  # whether bf16 agrees with fp32
    findings: dict[str, str] = field(default_factory=dict)


@torch.no_grad()
def probe(
    model: FrozenClassifier, narrow: FrozenClassifier | None, rows: Rows, has_surrogates: bool
) -> Traits:
    traits, count = Traits(), len(rows)
    logits, grad = _gradient(model, rows)
    check_finite(model.name, logits)
    sanity.check_against_plain(model, rows.clean, logits)
    # What `freeze` takes whole is proven to be a pure function.
    if not any(part.accelerated for name, part in model.network.explain().items() if not name):
        one = rows.clean[:1]  # enough to catch a draw that is made only now and then
        traits.random = sanity.varies(model, rows.clean, logits, 1) or sanity.varies(
            model, one, model(one), _REPEATS
        )
    if traits.random:
        traits.findings["random"] = (
            "The model is random. Attacks follow its mean over several draws, and each accuracy is"
            " a mean over fresh ones."
        )

    leads = -logits.topk(2).values.diff()[:, 0]
    if stuck := _without_gradient(grad):
        traits.masked, traits.unmasks = True, _unmasks(model, rows, stuck)
        traits.has_gradient = traits.unmasks or stuck < count
        if not (traits.unmasks or has_surrogates) and count > 2 and len(leads.unique()) == 1:
            raise InputError(
                f"{model.name} has no gradient and gives every image the same scores, so no attack"
                " can find its way and it would look robust: have it return logits, or give"
                " surrogates"
            )
        with torch.enable_grad():
            missing = not model(rows.clean.clone().requires_grad_()).requires_grad
        kind = "missing" if missing else "zero" if grad.isfinite().all() else "non-finite"
        through = "Gradients were taken through whatever hid them, and " * traits.unmasks
        traits.findings[f"{kind} gradient"] = (
            f"The gradient is {kind} on {stuck} of {count} sampled images. {through}Square, which"
            " needs none, ran in full on every survivor."
        )
    elif model.output.kind == "probabilities" or leads.median() > _SATURATED:
        what = "gives probabilities" if model.output.kind == "probabilities" else "has large logits"
        traits.findings["saturated"] = (
            f"The model {what}, which can saturate the cross-entropy and leave it no gradient."
            " The attacks used losses that cannot saturate."
        )

    if narrow and not (traits.random or traits.masked):
        rough, rough_grad = _gradient(narrow, rows)
        cosine = F.cosine_similarity(grad.flatten(1), rough_grad.flatten(1), eps=1e-30)
        error = (losses.margin(rough, rows.label) - losses.margin(logits, rows.label)).abs()
        close = error.mean() < _MOST_ERROR * leads.mean()
        traits.narrow = bool(close and cosine.mean() > _LEAST_COSINE)
    return traits


def _gradient(model: Network, rows: Rows) -> tuple[Tensor, Tensor]:
    return Objective(model).gradient(rows.clean, partial(losses.log_odds, label=rows.label))


def _without_gradient(grad: Tensor) -> int:
    return int((~grad.nan_to_num(0, 0, 0).flatten(1).any(1)).sum())


def _unmasks(model: FrozenClassifier, rows: Rows, stuck: int) -> bool:
    try:
        return _without_gradient(_gradient(Unmasked(model), rows)[1]) < stuck
    except Exception:  # code that leaves torch may raise anything at a tensor with a gradient
        return False
