"""Save a trained generator as a program that needs only torch."""

import io
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from advfast.engine.frozen import frozen_copy
from advfast.errors import InputError
from advfast.ops import use_backend
from advfast.ops.quantise import budget_levels, rounded
from advfast.settings.base import keywords
from advfast.settings.transfer import ExportSettings
from advfast.shapes import MAX_SIDE
from advfast.storage import write_whole
from advfast.torch_internals import runtime_assert
from advfast.transfer.attacks.trained import Attack


class _Program(nn.Module):
    def __init__(self, attack: Attack, eps: float) -> None:
        super().__init__()
        self.generator, self.eps = frozen_copy(attack.generator).cpu(), eps
        self.slot = attack.slot
        self.generator.to(memory_format=torch.contiguous_format)  # as saved weights must be

    def forward(self, images: Tensor) -> Tensor:
        runtime_assert(((images >= 0) & (images <= 1)).all(), "images must lie in [0, 1]")
        clean = images.float()
        return rounded(self.generator(clean, self.eps, slots=self.slot), clean, self.eps) / 255


@keywords(ExportSettings)
def export(run: str | Path | Attack, out: str | Path, **options: Any) -> Path:
    """Write a `torch.export` program to `out`, a new .pt2 file, and return its path.

    It maps any number of images in [0, 1] to adversarial ones as `Attack` does. `eps` and `size`,
    by default the run's, are fixed in it, as is the `target` of a run that has several.
    """
    settings, out = ExportSettings.of(options), Path(out)
    budget_levels(settings.eps)
    if out.suffix != ".pt2":
        raise InputError(f"torch loads exported programs from .pt2 files, so not from {out.name}")
    if out.exists():
        raise InputError(f"{out} exists already: choose another name")
    attack = run if isinstance(run, Attack) else Attack(run, "cpu", generator=settings.generator)
    attack = attack if settings.target is None else attack.aimed(settings.target)
    sides = settings.size or attack.shape[1:]
    if max(sides) > MAX_SIDE:
        raise InputError(f"size must be at most {MAX_SIDE} pixels a side, not {sides}")

    with use_backend("reference"):
        program = torch.export.export(
            _Program(attack, settings.eps).eval(),
            (torch.empty(2, attack.channels, *sides),),
            dynamic_shapes=({0: torch.export.Dim.DYNAMIC},),
        )
    program.example_inputs = None
    content = io.BytesIO()
    torch.export.save(program, content)
    write_whole(out, content.getvalue(), replace=False)
    return out
