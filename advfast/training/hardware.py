"""The device and the precision to compute in."""

import torch

from advfast.errors import InputError
from advfast.native import extension


def pick_device(name: str | torch.device | None = None) -> torch.device:
    """The named device, or by default a GPU if there is one."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"cannot use the device {name}: {str(error).splitlines()[0]}") from None


def pick_dtype(device: torch.device, precision: str = "auto") -> torch.dtype:
    """For "auto", bf16 where the hardware has it: emulated bf16 is slower than fp32."""
    if precision not in ("auto", "bf16", "fp32"):
        raise InputError(f"precision must be auto, bf16 or fp32, not {precision!r}")
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        native = device.type == "cpu" and extension.has_bf16()
    return (
        torch.bfloat16 if precision == "bf16" or (precision == "auto" and native) else torch.float
    )
