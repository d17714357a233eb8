"""Defences: what stands before a victim, and how an attack that adapts sees through it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advfast.engine.frozen import frozen_copy
from advfast.errors import InputError
from advfast.models.nrp import purifier
from advfast.models.weights import load_weights
from advfast.ops.seeds import seeded
from advfast.transfer import transforms
from advfast.transfer.attacks.adversary import draws_for
from advfast.user_code import distinct, name_of, names_object, resolved

NAMES = ("none", "jpeg", "bit-red", "fd", "rp", "nrp")
_TRIES = 8  # equal results show that a function is not random


@dataclass(frozen=True)
class Defence:
    name: str
    transform: Callable[..., Tensor]
    weights: Path | None = None

    @torch.no_grad()
    def __call__(self, images: Tensor, seed: int = 0) -> Tensor:
        return self.transform(images)

    def is_random(self, images: Tensor) -> bool:
        return False

    def differentiable(self, images: Tensor, draws: torch.Generator) -> Tensor:
        """For an attack that adapts: with a straight-through gradient, unless it has its own."""
        return _straight_through(self(images.detach()), images)


class _RandomPadding(Defence):
    """R&P. Its `transform` also takes the random numbers, of which each image has its own."""

    @torch.no_grad()
    def __call__(self, images: Tensor, seed: int = 0) -> Tensor:
        planar = images.contiguous()  # which resizes three times as fast
        return torch.cat(list(map(self.transform, planar.split(1), draws_for(planar, seed))))

    def is_random(self, images: Tensor) -> bool:
        return True

    def differentiable(self, images: Tensor, draws: torch.Generator) -> Tensor:
        return self.transform(images, draws)


class OwnDefence(Defence):
    """A user's function. An attack that adapts finds out if it is random, and has a gradient."""

    _traits: tuple[bool, bool] | None = None

    @torch.no_grad()
    def __call__(self, images: Tensor, seed: int = 0) -> Tensor:
        with seeded(draws_for(images[:1], seed)[0].initial_seed(), images.device):
            return self._run(images)

    def _run(self, images: Tensor) -> Tensor:
        # A copy in the plain layout, which it may change in place, and `view`.
        result: Any = self.transform(images.clone(memory_format=torch.contiguous_format))
        result = torch.from_numpy(result) if isinstance(result, np.ndarray) else result
        wanted = f"{self.name} must return {tuple(images.shape)} floats in [0, 1], of any size"
        if not isinstance(result, Tensor):
            raise InputError(f"{wanted}, not a {type(result).__name__}")
        if (result.dim(), result.shape[:2], result.is_floating_point()) != (4, images.shape[:2], 1):
            raise InputError(f"{wanted}, not {tuple(result.shape)} {result.dtype}")
        return result.to(images.device, torch.float32)

    @torch.enable_grad()
    def _examined(self, images: Tensor) -> tuple[bool, bool]:
        if self._traits is None:
            first, *others = (self(images.detach(), seed) for seed in range(_TRIES))
            random = not all(torch.equal(first, other) for other in others)
            try:
                result = self._run(probe := images.detach().requires_grad_())
                (gradient,) = torch.autograd.grad(result, probe, torch.randn_like(result))
                # Rounding or a threshold leaves few pixels a gradient, or none.
                smooth = bool((gradient != 0).float().mean() > 0.1)
            except RuntimeError:  # it leaves autograd, as for NumPy or Pillow
                smooth = False
            self._traits = random, smooth
        return self._traits

    def is_random(self, images: Tensor) -> bool:
        return self._examined(images)[0]

    def differentiable(self, images: Tensor, draws: torch.Generator) -> Tensor:
        smooth = self._examined(images)[1]
        with seeded(int(torch.randint(2**31, (), generator=draws)), images.device):
            if smooth:
                return self._run(images)
            return _straight_through(self._run(images.detach()).detach(), images)


def _straight_through(defended: Tensor, images: Tensor) -> Tensor:
    if defended.shape[2:] != images.shape[2:]:
        images = F.interpolate(images, defended.shape[2:], mode="bilinear", antialias=True)
    return defended + (images - images.detach())


def _unchanged(images: Tensor) -> Tensor:
    return images


NO_DEFENCE = Defence("none", _unchanged)
# Each one's function, and the name and the largest value of its parameter.
_PLAIN: dict[str, tuple[Callable[..., Tensor], str, int]] = {
    "jpeg": (transforms.jpeg, "quality", 100),
    "bit-red": (transforms.reduce_bits, "bits", 8),
    "fd": (transforms.distil_features, "step", 255),
    "rp": (transforms.padded_by, "percent", 100),
}
_SPELLINGS = {"bitred": "bit-red", "bit_red": "bit-red", "r&p": "rp"}


def load_defence(spec: Any, device: torch.device) -> Defence:
    """One of `NAMES`, with any parameter as in `jpeg=50` or `nrp=FILE`; or a function."""
    if callable(found := resolved(spec)):
        name = str(spec).rpartition(":")[2] if names_object(spec) else name_of(found)
        own = frozen_copy(found).to(device) if isinstance(found, nn.Module) else found
        return OwnDefence(name, own)
    name, sign, value = (part.strip() for part in str(spec).partition("="))
    name = _SPELLINGS.get(name.lower(), name.lower())
    if name not in NAMES or (sign and name == "none"):
        raise InputError(f"a defence is one of {', '.join(NAMES)}=FILE or a function, not {spec!r}")
    if name in ("none", "nrp"):
        return NO_DEFENCE if name == "none" else _nrp(value, device)
    function, parameter, most = _PLAIN[name]
    kind = _RandomPadding if name == "rp" else Defence
    if not sign:
        return kind(name, transforms.resize_and_pad if name == "rp" else function)
    if not (value.isdecimal() and 1 <= int(value) <= most):
        raise InputError(f"{name}= takes its {parameter}, from 1 to {most}, not {value!r}")
    return kind(f"{name}={int(value)}", partial(function, **{parameter: int(value)}))


def _nrp(file: str, device: torch.device) -> Defence:
    if not Path(file).is_file():
        raise InputError(
            f"NRP needs its weights{f', and there is no file {file}' if file else ''}: get NRP.pth"
            " from https://github.com/Muzammal-Naseer/NRP, and give it as nrp=FILE"
        )
    with torch.device("meta"):
        network = purifier()
    load_weights(network.to_empty(device=device), Path(file), "NRP's weights")
    network.to(memory_format=torch.channels_last)
    return Defence("nrp", partial(transforms.purified, network), Path(file))


def load_defences(specs: Any, device: torch.device) -> list[Defence]:
    """The given defences, after the undefended case. A mapping gives them names."""
    parts = specs.split(",") if isinstance(specs, str) else specs
    defences = [NO_DEFENCE]
    for part in [parts] if callable(parts) or isinstance(parts, Mapping) else parts or ():
        if isinstance(part, Mapping):
            defences += [replace(load_defence(f, device), name=str(n)) for n, f in part.items()]
        elif str(part).strip():
            defences.append(load_defence(part, device))
    # One of advfast's counts once, however often it is given.
    once = {id(d) if isinstance(d, OwnDefence) else (d.name, d.weights): d for d in defences}
    names = distinct([defence.name for defence in once.values()])
    return [replace(d, name=name) for d, name in zip(once.values(), names, strict=True)]
