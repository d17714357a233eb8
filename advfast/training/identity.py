"""Tell whether a command is the one that started a run: same settings, data and models."""

import json
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from advfast.shapes import Shape, Size

_PROBE = "probe"


def probe(outputs: Tensor) -> dict[str, Any]:
    """Settings that stand for a model's outputs, and match whatever hardware computed them.

    They notice what a hash of the weights cannot, such as another normalisation or function.
    """
    values = outputs.detach().nan_to_num(0, 0, 0).flatten().cpu().double().numpy()
    mixed = np.random.RandomState(0).standard_normal((8, len(values))) @ values
    tolerance = 5e-2 if outputs.dtype in (torch.bfloat16, torch.float16) else 5e-3
    return {_PROBE: {"values": [float(f"{x:.5g}") for x in mixed], "tolerance": tolerance}}


def agree(stored: Mapping[str, Any], found: Mapping[str, Any], tolerance: float) -> bool:
    """Whether two results of `probe` are of one model."""
    return _close(stored[_PROBE]["values"], found[_PROBE]["values"], tolerance)


def probe_images(size: Size | Shape, device: torch.device) -> Tensor:
    """Two fixed images of coloured blocks."""
    channels, *sides = Shape.of(size)
    blocks = torch.from_numpy(np.random.RandomState(0).rand(2, channels, 3, 3)).float()
    return torch.nn.functional.interpolate(blocks, sides).to(device)


def differences(
    stored: Mapping[str, Any], wanted: Mapping[str, Any], labels: Collection[str]
) -> list[str]:
    """What differs, in words. `labels` are the dotted keys that only name something."""
    return list(
        _compare(json.loads(json.dumps(stored)), json.loads(json.dumps(wanted)), "", labels)
    )


def _compare(old: Any, new: Any, key: str, labels: Collection[str]) -> Iterator[str]:
    if old == new or key in labels:
        return
    if not (isinstance(old, dict) and isinstance(new, dict)):
        before, after = json.dumps(old), json.dumps(new)
        plain = max(len(before), len(after)) <= 40 and not key.endswith("fingerprint")
        yield f"{key} was {before}, not {after}" if plain else f"{key} has changed"
    elif key.endswith(f".{_PROBE}"):
        if not _close(old.get("values", []), new["values"], new["tolerance"]):
            yield f"{key.removesuffix(f'.{_PROBE}')} gives other outputs"
    else:
        for name in old | new:
            yield from _compare(old.get(name), new.get(name), f"{key}.{name}".lstrip("."), labels)


def _close(old: list[float], new: list[float], tolerance: float) -> bool:
    return len(old) == len(new) and math.dist(old, new) <= tolerance * math.hypot(*new)
