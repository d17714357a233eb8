"""What an attack checks of its surrogate, and what it records to know it again."""

from typing import Any

import torch
from torch import Tensor

from advfast.errors import InputError
from advfast.models.classifier import FrozenClassifier
from advfast.models.ensemble import Surrogate, members_of
from advfast.models.outputs import check_finite
from advfast.models.preprocessing import Preprocessing
from advfast.ops.seeds import seeded
from advfast.shapes import Size
from advfast.training.identity import agree, probe, probe_images

Record = dict[str, Any]

NO_SURROGATE: Record = {"name": "none", "fingerprint": ""}
# Of the lead of the first class over the second. fp32's softmax is exactly 1 from a lead of 17.
_FAINTEST, _USUAL, _SUREST = 1e-4, 4.0, 15.0
_OTHER_OUTPUTS = 0.2  # far above what bf16 changes


def describe(model: Surrogate) -> Record:
    normalisation = {"mean": list(model.preprocessing.mean), "std": list(model.preprocessing.std)}
    return {"name": model.name, "fingerprint": model.fingerprint} | normalisation


def preprocessing_of(record: Record, size: Size) -> Preprocessing | None:
    if "mean" not in record:
        return None
    return Preprocessing(size, tuple(record["mean"]), tuple(record["std"]))


@torch.no_grad()
def probed(model: Surrogate, device: torch.device) -> Record:
    with seeded(0, device):
        return probe(model(probe_images(model.shape, device)).to(model.dtype))


def is_surrogate(model: Surrogate, record: Record, size: Size, device: torch.device) -> bool:
    """Whether `model` is the recorded surrogate, or a member of it."""
    stored = set(record["fingerprint"].split(","))
    if stored >= set(model.fingerprint.split(",")):
        return True
    if not stored >= set(model.parameters_fingerprint.split(",")):
        return False
    # The run holds no hash of the buffers, but its outputs tell other statistics.
    alone = record["fingerprint"] == model.parameters_fingerprint and "probe" in record
    plain = all(member.gives_logits for member in members_of(model))
    if not (alone and plain and preprocessing_of(record, size) == model.preprocessing):
        return True
    return agree(record, probed(model, device), _OTHER_OUTPUTS)


def no_gradient(name: str, where: str) -> InputError:
    return InputError(
        f"{name} has no gradient {where}, so the attack would do nothing and the model look robust."
        " It may round, detach or saturate: give a differentiable form of it as the surrogate"
    )


@torch.enable_grad()
def check_gradient(model: FrozenClassifier, images: Tensor) -> None:
    images = images.clone().requires_grad_()
    logits = model(images).float()
    check_finite(model.name, logits)
    lead = -logits.topk(2).values.diff().nan_to_num(neginf=0).sum()
    grad = torch.autograd.grad(lead, images, allow_unused=True)[0] if lead.requires_grad else None
    if grad is None or not grad.any():
        raise no_gradient(model.name, "with respect to its input")


@torch.no_grad()
def logit_scale(model: Surrogate, images: Tensor) -> float:
    """1, or for logits that would saturate a loss or vanish in Adam, a factor that tempers them."""
    logits = model(images).float()
    lead = float(-logits.topk(2).values.diff().median())
    return 1.0 if _FAINTEST <= lead <= _SUREST or not 0 < lead < torch.inf else _USUAL / lead
