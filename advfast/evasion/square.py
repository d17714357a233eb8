"""Square (Andriushchenko et al. 2020): a random search that needs no gradient."""

from dataclasses import dataclass
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from advfast.evasion.batch import Ball, Rows, generators, per_image
from advfast.evasion.objective import Objective
from advfast.ops.uploads import upload

QUERIES = 5000
_FIRST_SHARE = 0.8  # of the image, that a square covers
_HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)  # of that share, in queries
_DRAWS = 1 << 15  # rows of random numbers, which each image reads from a place of its own
_TILES = 5  # a side, at the start of an L2 search


@dataclass(frozen=True)
class Square:
    """Changes one square of the image at a time, and keeps the change if the margin falls.

    The squares shrink as in the paper over the queries of `span`, which is stretched to `steps`.
    Rows that have a `start` go on from that image.
    """

    objective: Objective
    ball: Ball
    steps: int = QUERIES
    span: tuple[int, int] = (0, QUERIES)

    def start(self, rows: Rows) -> None:
        if hasattr(rows, "start"):
            rows.closest.copy_(vars(rows).pop("start"))
            return
        first = _stripes if self.ball.norm == "linf" else _tiles
        change = torch.stack([first(rows.clean.shape[1:], draws) for draws in generators(rows)])
        rows.closest.add_(self.ball.filled(upload(change, rows.clean.device))).clamp_(0, 1)

    def advance(self, rows: Rows) -> tuple[Tensor, Tensor, Tensor]:
        like = rows.clean.shape[1:], rows.clean.device
        side = _sides(self.steps, self.span, self.ball.norm, *like)[rows.steps]
        draws = _draws(*like)[(rows.seed + rows.steps) % _DRAWS]
        propose = _fill_square if self.ball.norm == "linf" else _move_mass
        image = propose(rows.closest, rows.clean, self.ball.eps, side, draws)
        margin = self.objective.margin(self.objective.logits(image), rows.label)
        return image, margin, rows.steps >= self.steps


@lru_cache(4)
def _sides(
    steps: int, span: tuple[int, int], norm: str, shape: torch.Size, device: torch.device
) -> Tensor:
    """Of the square in each query. The first has none, so that it tries the start itself."""
    halvings = torch.bucketize(torch.linspace(*span, steps), torch.tensor(_HALVINGS))
    sides = (_FIRST_SHARE * shape[1:].numel() / 2**halvings).sqrt().round().long()
    sides = sides.clamp(min=1) if norm == "linf" else sides.clamp(min=3) | 1
    return F.pad(sides.clamp(max=min(shape[1:])), (1, 0)).to(device)


@lru_cache(1)
def _draws(shape: torch.Size, device: torch.device) -> Tensor:
    """A row places two squares, turns one, and gives each channel a sign."""
    return torch.rand(_DRAWS, 5 + shape[0], generator=torch.Generator().manual_seed(0)).to(device)


def _signs(*shape: int, draws: torch.Generator) -> Tensor:
    return torch.randint(2, shape, generator=draws) * 2.0 - 1


def _stripes(shape: torch.Size, draws: torch.Generator) -> Tensor:
    return _signs(shape[0], 1, shape[2], draws=draws).expand(shape)


def _square(like: Tensor, side: Tensor, place: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each pixel's row and column counted from the square's corner, and whether it lies within."""
    side = per_image(side)
    down, across = (
        torch.arange(length, device=like.device) - (per_image(draw) * (length - side + 1)).long()
        for length, draw in zip(like.shape[2:], place.T, strict=True)
    )
    down = down.mT
    return down, across, ((down >= 0) & (down < side)) & ((across >= 0) & (across < side))


def _fill_square(best: Tensor, clean: Tensor, eps: float, side: Tensor, draws: Tensor) -> Tensor:
    """One sign for each channel. Signs that would leave the middle as it is are turned over."""
    down, across, within = _square(best, side, draws[:, :2])
    change = torch.where(draws[:, 5:] < 0.5, eps, -eps)
    y, x = ((side - 1) // 2 - offsets[:, 0, 0, 0] for offsets in (down, across))
    middle = torch.arange(len(best), device=best.device), slice(None), y, x
    same = ((clean[middle] + change).clamp_(0, 1) == best[middle]).all(1, keepdim=True)
    filled = (clean + change.where(~same, -change)[:, :, None, None]).clamp_(0, 1)
    return best.lerp(filled, within.view(torch.uint8).float())  # exact, and faster than `where`


def _bumps(down: Tensor, across: Tensor, side: Tensor) -> Tensor:
    """A peak in the upper half of a square and a trough in the lower, both made of rings."""
    half = side // 2
    upper = down < half
    middle = torch.where(upper, half // 2, half + (side - half) // 2)
    ring = torch.maximum((down - middle).abs(), (across - half).abs()).minimum(half)
    # The sum of 1/k² over the rings from this one outwards, as its integral.
    height = 1 / (ring + 0.5) - 1 / (half + 1.5)
    return height.where(upper, -height)


def _tiles(shape: torch.Size, draws: torch.Generator) -> Tensor:
    channels, height, width = shape
    side = max(min(height, width) // _TILES, 1)
    down, across = torch.arange(height)[:, None], torch.arange(width)
    signs = _signs(channels + 1, height // side + 1, width // side + 1, draws=draws)
    signs = signs[:, down // side, across // side]
    places, length = (down % side, across % side), torch.tensor(side)
    return signs[1:] * _bumps(*places, length).where(signs[0] > 0, _bumps(*places[::-1], length))


def _move_mass(best: Tensor, clean: Tensor, eps: float, side: Tensor, draws: Tensor) -> Tensor:
    """Empty one square, and spend its share of the budget, with any that is unused, on another."""

    def norms(x: Tensor) -> Tensor:
        return torch.linalg.vector_norm(x, dim=(2, 3), keepdim=True)

    def unit(x: Tensor) -> Tensor:
        return x / norms(x).clamp(min=1e-12)

    change, ball = best - clean, Ball("l2", eps)
    down, across, within = _square(best, side, draws[:, :2])
    both = within | _square(best, side, draws[:, 2:4])[2]
    turned = per_image(draws[:, 4] < 0.5)
    bumps = _bumps(down.where(turned, across), across.where(turned, down), per_image(side))
    signs = torch.where(draws[:, 5:, None, None] < 0.5, 1, -1)
    shape = unit(signs * unit(bumps * within) + unit(change * within))
    unused = (eps**2 - ball.length(change) ** 2).clamp(min=0) / best.shape[1]
    change = change * ~both + shape * (unused + norms(change * both) ** 2).sqrt()
    return (clean + ball.filled(change)).clamp_(0, 1)
