"""Weight files that users bring."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from advfast.errors import InputError


def read_weights(file: Path) -> dict[str, Tensor]:
    """A .safetensors file or a state dict, without DataParallel's prefix. No code is unpickled."""
    try:
        state: Any = (
            load_file(file)
            if file.suffix.lower() == ".safetensors"
            else torch.load(file, map_location="cpu", weights_only=True)
        )
        state = state.get("state_dict", state)
        return {key.removeprefix("module."): value for key, value in state.items()}
    except OSError as error:
        raise InputError(f"cannot read {file}: {error}") from error
    except Exception as error:  # torch's own text advises turning weights_only off
        raise InputError(f"{file} is not a state dict of plain tensors") from error


def load_weights(module: nn.Module, file: Path, what: str) -> None:
    try:
        module.load_state_dict(read_weights(file))
    except RuntimeError as error:
        reason = " ".join(str(error).split())[:300]
        raise InputError(f"{file} does not hold {what}: {reason}") from error
