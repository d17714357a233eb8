"""The iterative attacks as a careful user would write them in plain PyTorch.

They take advfast's random numbers in its order, so the two can be compared image by image.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import torchvision.transforms.functional as TF
from torch import Tensor, nn

NAMES = {"mim": "MIM", "dim": "DIM", "logit": "Logit", "cfm": "CFM", "s4st": "S4ST"}
_Draws = torch.Generator


class Member(NamedTuple):
    logits: Callable[[Tensor], Tensor]  # of images in [0, 1]
    module: nn.Module  # which CFM hooks


def _uniform(draws: _Draws, count: int) -> list[float]:
    return torch.rand(count, generator=draws).tolist()


def _resize(x: Tensor, size: Sequence[int], mode: str = "bilinear") -> Tensor:
    shrinks = size[0] < x.shape[2] or size[1] < x.shape[3]
    return F.interpolate(x, size, mode=mode, antialias=shrinks and mode == "bilinear")


def _place(x: Tensor, height: int, width: int, down: float, across: float) -> Tensor:
    rows, columns = height - x.shape[2], width - x.shape[3]
    top, left = int(down * (rows + 1)), int(across * (columns + 1))
    return F.pad(x, (left, columns - left, top, rows - top))


def _enlarge(x: Tensor, draws: _Draws, most: float, mode: str) -> Tensor:
    (height, width), (scale, down, across) = x.shape[2:], _uniform(draws, 3)
    scale = 1 + scale * (most - 1)
    x = _resize(x, (round(scale * height), round(scale * width)), mode)
    x = _place(x, round(most * height), round(most * width), down, across)
    return _resize(x, (height, width), mode)


def di(x: Tensor, draws: _Draws) -> Tensor:
    return _enlarge(x, draws, 1.1, "bilinear") if _uniform(draws, 1)[0] < 0.5 else x


def rdi(x: Tensor, draws: _Draws) -> Tensor:
    return _enlarge(x, draws, 340 / 299, "nearest")


def _edges(side: int, parts: int, draws: _Draws) -> list[int]:
    least = max(min(30, 30 * side // 224), 1)
    cuts = sorted(int(u * (side - parts * least + 1)) for u in _uniform(draws, parts - 1))
    return [0, *(cut + least * (i + 1) for i, cut in enumerate(cuts)), side]


def _scale(x: Tensor, draws: _Draws) -> Tensor:
    (height, width), (chance, scale, down, across) = x.shape[2:], _uniform(draws, 4)
    scale = 1 / 1.9 + scale * (1.9 - 1 / 1.9)
    if chance >= 0.9:
        return x
    if scale < 1:
        size = max(round(height * scale), 1), max(round(width * scale), 1)
        return _place(_resize(x, size), height, width, down, across)
    rows, columns = max(round(height / scale), 1), max(round(width / scale), 1)
    top, left = int(down * (height - rows + 1)), int(across * (width - columns + 1))
    return _resize(x[:, :, top : top + rows, left : left + columns], (height, width))


def s4st(x: Tensor, draws: _Draws) -> Tensor:
    change, amount, grid = _uniform(draws, 3)
    if change < 0.2:
        x = x.flip(3 if amount < 0.5 else 2)
    elif change < 0.4:
        x = TF.adjust_hue(x, amount - 0.5)
    else:
        adjust = TF.adjust_brightness, TF.adjust_contrast, TF.adjust_saturation
        x = adjust[int(5 * change) - 2](x, 2 * amount)
    rows = _edges(x.shape[2], 2 if grid < 0.5 else 3, draws)
    columns = _edges(x.shape[3], 3 if grid < 0.5 else 2, draws)
    bands = []
    for band in x.tensor_split(rows[1:-1], 2):
        blocks = [_scale(block, draws) for block in band.tensor_split(columns[1:-1], 3)]
        bands.append(torch.cat(blocks, 3))
    return torch.cat(bands, 2)


@contextmanager
def feature_mixup(member: Member, clean: Tensor, draws: _Draws) -> Iterator[None]:
    features: dict[nn.Module, Tensor] = {}
    recording = True

    def hook(layer: nn.Module, _: Any, z: Tensor) -> Tensor:
        linear = isinstance(layer, nn.Linear)
        if not linear and z.shape[3] > clean.shape[3] // 4:
            return z
        if recording:
            features[layer] = z.clone()
        elif _uniform(draws, 1)[0] < 0.1:
            order = torch.randperm(len(clean), generator=draws).to(z.device)
            other = features[layer].unflatten(0, (len(clean), -1))[order]
            share = 0.75 * torch.rand(len(clean), z.shape[-1 if linear else 1], generator=draws)
            share = share.to(z).repeat_interleave(len(z) // len(clean), 0)
            shape = (*[1] * (z.dim() - 2), -1) if linear else (-1, 1, 1)
            return z.lerp(other.flatten(0, 1), share.view(len(z), *shape))
        return z

    with ExitStack() as hooks:
        for layer in member.module.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                hooks.enter_context(layer.register_forward_hook(hook))
        with torch.no_grad():
            member.logits(clean)
        recording = False
        yield


def _smooth(kernel: Tensor, grad: Tensor) -> Tensor:
    return F.conv2d(grad, kernel, padding=2, groups=len(kernel))


def attack(
    method: str,
    members: Sequence[Member],
    clean: Tensor,
    eps: float,
    steps: int,
    classes: Tensor | None = None,
    targeted: bool = True,
) -> Tensor:
    """By default towards class 0. MIM and DIM take one member."""
    draws, on_logit = torch.Generator().manual_seed(0), method not in ("mim", "dim")
    view = {"mim": lambda x, _: x, "dim": di, "logit": di, "cfm": rdi, "s4st": s4st}[method]
    own = (clean.new_zeros(len(clean)).long() if classes is None else classes)[:, None]
    taps = torch.linspace(-3, 3, 5, device=clean.device).square().div(-2).softmax(0)
    smooth = partial(_smooth, taps.outer(taps).repeat(clean.shape[1], 1, 1, 1))
    step = max(2 / 255, eps / steps) * (1 if targeted else -1)
    clean = clean.contiguous(memory_format=torch.channels_last)
    low, high = (clean - eps).clamp_(min=0), (clean + eps).clamp_(max=1)
    x, momentum = clean.clone(), torch.zeros_like(clean)
    with ExitStack() as stack:
        for member in members if method == "cfm" else ():
            stack.enter_context(feature_mixup(member, clean, draws))
        for _ in range(steps):
            seen = x.detach().requires_grad_()
            logits = torch.stack([m.logits(view(seen, draws)).float() for m in members]).mean(0)
            rest = logits.mean(1) if on_logit else logits.scatter(1, own, -torch.inf).logsumexp(1)
            (grad,) = torch.autograd.grad(logits.gather(1, own).sum() - rest.sum(), seen)
            grad = smooth(grad) if on_logit else grad
            momentum.addcdiv_(grad, grad.abs().mean((1, 2, 3), keepdim=True).clamp_(min=1e-36))
            x.add_(momentum.sign(), alpha=step).clamp_(low, high)
    return x
