"""Losses on relaxed codes. `similar` is a bool matrix over the pairs of rows."""

import torch
import torch.nn.functional as F
from torch import Tensor


def share_a_label(first: Tensor, second: Tensor) -> Tensor:
    """For multi-hot labels, or for ids."""
    if first.dim() == 1:
        return first[:, None] == second
    return first.float() @ second.float().T > 0


def balanced_mean(values: Tensor, similar: Tensor) -> Tensor:
    """Per row, with equal weight on its similar and its dissimilar pairs."""
    return (values * (row_shares(similar) + row_shares(~similar))).sum(1) / 2


def row_shares(mask: Tensor) -> Tensor:
    """Weights that average over the set entries of each row."""
    return mask / mask.sum(1, keepdim=True).clamp(min=1)


def _pair_terms(first: Tensor, second: Tensor, similar: Tensor) -> Tensor:
    inner = first @ second.T / 2
    return F.softplus(inner) - similar * inner


def likelihood(codes: Tensor, others: Tensor, similar: Tensor) -> Tensor:
    """Per row, the balanced mean of softplus(Ω) - SΩ with Ω = codes · others / 2."""
    return balanced_mean(_pair_terms(codes, others, similar), similar)


def dcmh(
    image: Tensor, text: Tensor, similar: Tensor, gamma: float = 1.0, eta: float = 0.1
) -> Tensor:
    """Jiang and Li 2017, over the batch and divided by its number of pairs."""
    binary = (image + text).detach().sign()
    quantisation = (binary - image).square().sum() + (binary - text).square().sum()
    balance = image.sum(0).square().sum() + text.sum(0).square().sum()
    total = _pair_terms(image, text, similar).sum() + gamma * quantisation + eta * balance
    return total / similar.numel()


def cmhh(
    image: Tensor,
    text: Tensor,
    similar: Tensor,
    reach: float = 4.0,
    gamma: float = 2.0,
    weight: float = 0.01,
) -> Tensor:
    """Cao et al. 2018. β is `reach` / bits, so that one value serves every code length."""
    image, text = image.tanh(), text.tanh()
    distance = image.square().sum(1)[:, None] + text.square().sum(1) - 2 * image @ text.T
    scaled = (reach / image.shape[1] * distance).clamp(min=1e-6)
    near, far = torch.exp(-scaled), -torch.expm1(-scaled)
    focal = torch.where(similar, far**gamma * scaled, -(near**gamma) * far.log())
    quantisation = (image.abs() - 1).square().mean() + (text.abs() - 1).square().mean()
    return focal.mean() + weight * quantisation
