"""Image classifiers from the transformers library."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from advfast.errors import InputError


class _Logits(nn.Module):
    def __init__(self, model: nn.Module, bgr: bool) -> None:
        super().__init__()
        self.model, self.bgr = model, bgr

    def forward(self, x: Tensor) -> Tensor:
        return self.model(pixel_values=x.flip(1) if self.bgr else x).logits


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Name the model in whatever goes wrong."""
    try:
        yield
    except ImportError as error:
        raise InputError(f"{name} needs `pip install transformers`: {error}") from error
    except Exception as error:  # the hub and transformers each raise their own kinds
        raise InputError(f"cannot load {name}: {' '.join(str(error).split())[:300]}") from error


def load_whole(kind: Any, name: str) -> Any:
    model, report = kind.from_pretrained(name, trust_remote_code=False, output_loading_info=True)
    if missing := report["missing_keys"]:  # which transformers fills with random numbers
        raise ValueError(f"it has no weights for {min(missing)}")
    return model


def load_transformers(name: str) -> tuple[nn.Module, int, list[float], list[float]]:
    """A module from images to logits, with its size, mean and std."""
    from transformers import AutoModelForImageClassification

    model = load_whole(AutoModelForImageClassification, name)
    size, mean, std, bgr = read_processor(name)
    return _Logits(model, bgr), size, mean, std


def read_processor(name: str) -> tuple[int, list[float], list[float], bool]:
    """The size, mean and std that are saved with a model, and whether it takes BGR."""
    from transformers import AutoImageProcessor

    processor: Any = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    # Each processor names its settings differently, so read them off what it does.
    plain = [Image.new("RGB", (512, 512), colour) for colour in ("black", "white", "red")]
    processed = processor(plain, return_tensors="pt")["pixel_values"]
    size = processed.shape[3]
    black, white, red = processed[:, :, processed.shape[2] // 2, size // 2].double()
    bgr = bool(torch.argmax(red - black) == 2)
    if bgr:
        black, white = black.flip(0), white.flip(0)
    std = 1 / (white - black)
    return size, (-black * std).tolist(), std.tolist(), bgr
