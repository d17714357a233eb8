"""A piece of work, and the ways of doing it that are compared."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from advfast.bench.plain import Form
from advfast.errors import InputError
from advfast.training.hardware import pick_dtype

Device = str | torch.device | None
Work = Callable[[], Any]
Contenders = dict[str, Callable[[], Work]]
Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]


@dataclass(frozen=True)
class Case:
    """A contender makes its inputs and returns its work. Until then nothing is allocated."""

    title: str
    device: torch.device
    contenders: Contenders
    moved: int | None = None  # the fewest bytes that a call can read and write


def check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and count < 1:
            raise InputError(f"{name} must be at least 1, not {count}")


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return function


def compiled(
    device: torch.device, make: Callable[[Compiler], Work], suffix: str = ""
) -> Contenders:
    """A contender for each mode of `torch.compile` that the device has."""

    def contender(mode: str | None) -> Work:
        # Freezing folds batch norms and packs the weights, wherever no gradient is taken.
        options = None if mode else {"freezing": True}
        work = make(partial(torch.compile, dynamic=False, mode=mode, options=options))

        def replayed() -> Any:
            torch.compiler.cudagraph_mark_step_begin()
            return work()

        return replayed if mode else work

    modes = [None, "reduce-overhead"] if device.type == "cuda" else [None]
    return {f"{mode or 'compile'}{suffix}": partial(contender, mode) for mode in modes}


def network_baselines(device: torch.device, make: Callable[..., Work]) -> Contenders:
    """The plain ways to run a frozen network, as they are and compiled: `make(compiler, form)`."""
    narrow = pick_dtype(device)
    forms = {"autocast": Form(narrow, channels_last=True)}
    if narrow is torch.bfloat16:
        forms["bf16"] = Form(narrow, channels_last=True, cast=True)
    found: Contenders = {"eager": partial(make, uncompiled, Form())}
    found |= {name: partial(make, uncompiled, form) for name, form in forms.items()}
    for form in forms.values():
        found |= compiled(device, partial(make, form=form), " bf16" * form.cast)
    return found
