"""Image-to-image networks. Each maps (N, inputs, H, W) to unbounded (N, outputs, H, W) ones."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advfast.engine.layers import cropped


def _norm_relu(channels: int) -> list[nn.Module]:
    return [nn.BatchNorm2d(channels), nn.ReLU(inplace=True)]


def _conv(inputs: int, outputs: int, stride: int = 1, dilation: int = 1) -> list[nn.Module]:
    layer = nn.Conv2d(inputs, outputs, 3, stride, dilation, dilation, bias=False)
    return [layer, *_norm_relu(outputs)]


def _double_conv(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(*_conv(inputs, outputs), *_conv(outputs, outputs))


class UNet(nn.Module):
    """Four levels below the first (Ronneberger et al. 2015): 7.8 M parameters at width 32."""

    def __init__(self, width: int = 32, inputs: int = 3, outputs: int = 3) -> None:
        super().__init__()
        widths = [width << level for level in range(4)]
        self.down = nn.ModuleList(
            [_double_conv(inputs, width), *(_double_conv(w, 2 * w) for w in widths)]
        )
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * w, w, 2, stride=2) for w in widths[::-1])
        self.merge = nn.ModuleList(_double_conv(2 * w, w) for w in widths[::-1])
        self.head = nn.Conv2d(width, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for block in self.down:
            skips.append(block(F.max_pool2d(skips[-1], 2, ceil_mode=True) if skips else x))
        x = skips.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            skip = skips.pop()
            x = merge(torch.cat([skip, cropped(up(x), skip)], dim=1))
        return self.head(x)

    @staticmethod
    def image(scores: Tensor) -> Tensor:
        return scores.float().sigmoid()


class ShallowNet(nn.Module):
    """Two levels, and a view about 20 px wide, so that windows teach it what whole images do."""

    def __init__(self, width: int = 16, inputs: int = 3, outputs: int = 3) -> None:
        super().__init__()
        self.fine = nn.Sequential(*_conv(inputs, width))
        self.coarse = nn.Sequential(
            *_conv(width, 2 * width, stride=2),
            *_conv(2 * width, 2 * width),
            *_conv(2 * width, 2 * width, dilation=2),
            nn.ConvTranspose2d(2 * width, width, 2, stride=2),
        )
        self.merge = nn.Sequential(*_conv(2 * width, width))
        self.head = nn.Conv2d(width, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        fine = self.fine(x)
        return self.head(self.merge(torch.cat([fine, cropped(self.coarse(fine), fine)], dim=1)))

    image = staticmethod(UNet.image)


class _Residual(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.block = nn.Sequential(
            nn.ReflectionPad2d(1),
            nn.Conv2d(width, width, 3, bias=False),
            *_norm_relu(width),
            nn.Dropout(dropout),
            nn.ReflectionPad2d(1),
            nn.Conv2d(width, width, 3, bias=False),
            nn.BatchNorm2d(width),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.block(x)


class ResNetGenerator(nn.Sequential):
    """The generator of CDA, TTP and M3D, under the names that their checkpoints use."""

    crops = True  # to the input's size

    def __init__(
        self, width: int = 64, inputs: int = 3, dropout: float = 0.5, outputs: int = 3
    ) -> None:
        super().__init__()
        first = nn.Conv2d(inputs, width, 7, bias=False)
        self.block1 = nn.Sequential(nn.ReflectionPad2d(3), first, *_norm_relu(width))
        for name, w in (("block2", width), ("block3", 2 * width)):
            down = nn.Conv2d(w, 2 * w, 3, stride=2, padding=1, bias=False)
            self.add_module(name, nn.Sequential(down, *_norm_relu(2 * w)))
        for index in range(1, 7):
            self.add_module(f"resblock{index}", _Residual(4 * width, dropout))
        for name, w in (("upsampl1", 2 * width), ("upsampl2", width)):
            up = nn.ConvTranspose2d(2 * w, w, 3, stride=2, padding=1, output_padding=1, bias=False)
            self.add_module(name, nn.Sequential(up, *_norm_relu(w)))
        self.blockf = nn.Sequential(nn.ReflectionPad2d(3), nn.Conv2d(width, outputs, 7))

    @property
    def head(self) -> nn.Module:
        return self.blockf[1]

    def forward(self, input: Tensor) -> Tensor:
        scores = super().forward(input)
        return cropped(scores, input) if self.crops else scores

    @staticmethod
    def image(scores: Tensor) -> Tensor:
        return (scores.float().tanh() + 1) / 2
