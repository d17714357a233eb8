"""The purifier of Naseer et al. 2020, under the names that its checkpoint uses."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_WIDTH, _GROWTH, _BLOCKS, _SCALE = 64, 32, 23, 0.2


def _conv(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1)


class _Dense(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        for index, outputs in enumerate([_GROWTH] * 4 + [_WIDTH]):
            self.add_module(f"conv{index + 1}", _conv(_WIDTH + index * _GROWTH, outputs))

    def forward(self, x: Tensor) -> Tensor:
        *growing, last = self.children()
        seen = x
        for conv in growing:
            seen = torch.cat([seen, F.leaky_relu(conv(seen), 0.2)], dim=1)
        return x + _SCALE * last(seen)


class _Block(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(OrderedDict((f"RDB{index}", _Dense()) for index in (1, 2, 3)))

    def forward(self, input: Tensor) -> Tensor:
        return input + _SCALE * super().forward(input)


def purifier() -> nn.Module:
    trunk = nn.Sequential(*(_Block() for _ in range(_BLOCKS)))
    return nn.Sequential(
        OrderedDict(conv_first=_conv(3, _WIDTH), RRDB_trunk=trunk, trunk_conv=_conv(_WIDTH, 3))
    )
