"""A user's attack: a function `attack(images, labels, eps)`, or an object of torchattacks."""

import copy
import inspect
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from advfast.engine.frozen import frozen_copy
from advfast.errors import InputError
from advfast.models.fingerprints import fingerprints
from advfast.ops.seeds import seeded
from advfast.ops.uploads import per_channel
from advfast.shapes import Shape
from advfast.training.identity import probe, probe_images
from advfast.transfer.attacks.adversary import draws_for
from advfast.transfer.attacks.controls import Control
from advfast.transfer.surrogates import Record
from advfast.user_code import name_of

Known = Sequence[tuple[Record, Shape]]
"""The models that an attack may be using, as `describe` and `probed` record them."""

_LENGTHS = ("eps", "alpha", "max_epsilon")  # of torchattacks' objects, in the images' units


def attack_name(attack: Any) -> str:
    return attack.attack if _is_torchattacks(attack) else name_of(attack)


def check_signature(name: str, attack: Any) -> None:
    try:
        inspect.signature(attack).bind("images", "labels", "eps")
    except TypeError:
        raise InputError(f"{name} must take (images, labels, eps)") from None


class OwnAttack(Control):
    """Its output is projected onto the budget and rounded, as every attack's is.

    The modules that it runs on its first batch are its surrogates, so a victim among them is
    white-box. If it runs none, it keeps the `surrogate` that it was given, as a control does.
    """

    uses_labels = True

    def __init__(self, attack: Any, known: Known, *control: Any) -> None:
        super().__init__(*control)
        self.attack, self._known = attack, known
        self._watched = self._warned = False
        if _is_torchattacks(attack):
            self.attack = _Torchattacks(attack, known)
            self.recipe = f"{attack.steps} steps" if hasattr(attack, "steps") else ""

    def check(self) -> None:
        if isinstance(self.attack, _Torchattacks):
            self.attack.check(self.name, self.targeted)

    def perturb(self, clean: Tensor, eps: float, labels: Tensor | None) -> Tensor:
        if self.target is not None:
            labels = torch.full((len(clean),), self.target)
        if labels is None:
            raise InputError(f"{self.name} is untargeted, so the images need labels")
        # Copies in the plain layout, which it may change in place, and `view`.
        images = clean.clone(memory_format=torch.contiguous_format)
        given: list[Any] = [images, labels.to(self.device, copy=True), eps]
        given += [self.targeted] * isinstance(self.attack, _Torchattacks)
        seed = draws_for(clean[:1], self.seed)[0].initial_seed()
        with seeded(seed, self.device), torch.enable_grad(), self._watching():
            result = self.attack(*given)
        return self._checked(result, clean, eps)

    def _checked(self, result: Any, clean: Tensor, eps: float) -> Tensor:
        if getattr(result, "shape", None) != clean.shape:
            found = tuple(result.shape) if hasattr(result, "shape") else type(result).__name__
            raise InputError(f"{self.name} must return {tuple(clean.shape)} images, not {found}")
        images = torch.as_tensor(result).detach().to(self.device)
        images = images / 255 if images.dtype is torch.uint8 else images.float()
        if images.isnan().any():
            raise FloatingPointError(f"{self.name} gave NaN images")
        change = float((images - clean).abs().max())
        if change > eps + 1 / 255 and not self._warned:
            self._warned = True
            warnings.warn(
                f"{self.name} changes pixels by up to {255 * change:.0f}/255, so it is clipped to"
                f" eps, {255 * eps:.3g}/255. It must return images in [0, 1], not their change",
                stacklevel=1,
            )
        return images

    @contextmanager
    def _watching(self) -> Iterator[None]:
        if self._watched:
            yield
            return
        ran: dict[int, nn.Module] = {}
        with register_module_forward_pre_hook(lambda module, _: ran.update({id(module): module})):
            yield
        self._watched = True
        inner = {id(part) for module in ran.values() for part in list(module.modules())[1:]}
        outer = [module for key, module in ran.items() if key not in inner]
        members = [part for module in outer for part in _parts(module)]
        found = {each for module in outer + members for each in _fingerprints(module)}
        if not found:
            return
        used = [record for record, _ in self._known if found >= _hashes(record)]
        if self.surrogate["fingerprint"] and found >= _hashes(self.surrogate):
            used = [self.surrogate]
        name = ",".join(dict.fromkeys(record["name"] for record in used)) or "its own model"
        prepared = used[0] if len(used) == 1 else {}
        self.surrogate = prepared | {"name": name, "fingerprint": ",".join(sorted(found))}


def _parts(module: nn.Module) -> Iterator[nn.Module]:
    """Such as an ensemble's members."""
    for child in module.children():
        yield from child.children() if isinstance(child, nn.ModuleList | nn.ModuleDict) else [child]


def _hashes(record: Record) -> set[str]:
    return set(record["fingerprint"].split(","))


def _fingerprints(module: nn.Module) -> tuple[str, ...]:
    return fingerprints(module, torch.empty(0)) if list(module.parameters()) else ()


def _is_torchattacks(attack: Any) -> bool:
    return any(kind.__module__ == "torchattacks.attack" for kind in type(attack).__mro__)


class _Torchattacks:
    """Runs a copy, with its eps and its step scaled to the budget, so that the two agree."""

    def __init__(self, attack: Any, known: Known) -> None:
        self.attack = attack
        self.statistics = None if attack.normalization_used else _wanted(attack.model, known)

    def check(self, name: str, targeted: bool) -> None:
        if targeted and "targeted" not in self.attack.supported_mode:
            raise InputError(f"{name} cannot aim at a target: give target none")
        if self.attack.targeted and not targeted:
            raise InputError(f"{name} is set to be targeted, so it needs a target")

    def __call__(self, images: Tensor, labels: Tensor, eps: float, targeted: bool) -> Tensor:
        attack = copy.deepcopy(self.attack, {id(self.attack.model): self.attack.model})
        _scale(attack, eps)
        if targeted:
            attack.set_mode_targeted_by_label(quiet=True)
        if self.statistics:
            attack.set_normalization_used(*self.statistics)
        if not attack.normalization_used:
            return attack(images, labels)
        return attack.inverse_normalize(attack(attack.normalize(images), labels))


def _scale(attack: Any, eps: float) -> None:
    if isinstance(attack, list):
        for each in attack:
            _scale(each, eps)
    elif _is_torchattacks(attack):
        own = getattr(attack, "eps", None) or getattr(attack, "max_epsilon", None)
        if own and getattr(attack, "norm", "Linf") == "Linf" and "L2" not in attack.attack:
            for name in vars(attack).keys() & _LENGTHS:
                setattr(attack, name, getattr(attack, name) / own * eps)
        for part in list(vars(attack).values()):
            _scale(part, eps)


@torch.no_grad()
def _wanted(module: nn.Module, known: Known) -> tuple[list[float], list[float]] | None:
    """The mean and std of a known model, if `module` is that one without its normalisation.

    Attacked in [0, 1], it would give gradients for images that it never sees, and look robust.
    """
    hashes = set(_fingerprints(module))
    for record, shape in known:
        if "probe" not in record or not hashes >= _hashes(record):
            continue
        network: Callable[[Tensor], Tensor] = frozen_copy(module).cpu()
        images = probe_images(shape, torch.device("cpu"))
        mean, std = (per_channel(record[key], images) for key in ("mean", "std"))
        with suppress(Exception):  # a wrapper may want another size, or return anything
            raw, normalised = (
                math.dist(record["probe"]["values"], probe(network(x))["probe"]["values"])
                for x in (images, (images - mean) / std)
            )
            if normalised < raw:
                return [*map(float, record["mean"])], [*map(float, record["std"])]
    return None
