"""Safetensors files with a checksum, since a flipped bit would otherwise load as a weight."""

import zlib
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from advfast.errors import InputError


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    value = 0
    for name, tensor in sorted(tensors.items()):
        value = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), value)
        value = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, value)
    return f"{value:08x}"


def plain_copies(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Contiguous copies that share no memory, as safetensors requires of tied weights."""
    layout = torch.contiguous_format
    return {
        name: x.detach().to("cpu", memory_format=layout, copy=True) for name, x in tensors.items()
    }


def serialise(tensors: Mapping[str, Tensor]) -> bytes:
    """The file's content. Values that are not finite are refused."""
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise FloatingPointError(f"{name} is not finite: try a lower rate")
    plain = plain_copies(tensors)
    return save(plain, {"crc32": _checksum(plain)})


def read_tensors(path: Path, *, needs_checksum: bool = False) -> dict[str, Tensor]:
    """Read a file, and verify its checksum if it has one: advfast 0.1 wrote none."""
    try:
        with safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            stated = (file.metadata() or {}).get("crc32")
    except SafetensorError as error:
        raise InputError(f"{path} is damaged: {error}") from None
    if (stated or needs_checksum) and stated != _checksum(tensors):
        raise InputError(f"{path} is damaged: its checksum is wrong")
    return tensors
