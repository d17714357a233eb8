"""The one loop of these attacks, which drops each image when it is done and refills the batch."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Protocol

import torch
from torch import Tensor


class Rows(SimpleNamespace):
    """Tensors with a row for each image.

    An attack is given `clean`, `label` and `seed`, and adds its own. The loop adds `steps`, and
    `margin` and `closest`: the lowest margin so far and the image that had it.
    """

    def __len__(self) -> int:
        return len(self.clean)

    def __getitem__(self, which: Tensor | slice) -> "Rows":
        return Rows(**{name: x[which] for name, x in vars(self).items()})

    def __add__(self, other: "Rows") -> "Rows":
        return Rows(**{name: torch.cat([x, vars(other)[name]]) for name, x in vars(self).items()})


class Search(Protocol):
    def start(self, rows: Rows) -> None:
        """Add the state of new images."""

    def advance(self, rows: Rows) -> tuple[Tensor, Tensor, Tensor]:
        """Try one image for each row. Returns those, their margins, and which rows are done."""


@dataclass(frozen=True)
class Ball:
    """What an attack may do to an image."""

    norm: str
    eps: float

    def length(self, change: Tensor) -> Tensor:
        """(N, 1, 1, 1)."""
        if self.norm == "linf":
            return change.abs().amax((1, 2, 3), keepdim=True)
        return change.square().sum((1, 2, 3), keepdim=True).sqrt()

    def filled(self, change: Tensor) -> Tensor:
        """`change`, scaled to the radius."""
        return change * (self.eps / self.length(change).clamp(min=1e-12))


def generators(rows: Rows) -> list[torch.Generator]:
    """One for each image, on the host, so that neither batches nor devices change its draws."""
    return [torch.Generator().manual_seed(seed) for seed in rows.seed.tolist()]


def per_image(values: Tensor) -> Tensor:
    return values.view(-1, 1, 1, 1)


def copy_rows(which: Tensor, *pairs: tuple[Tensor, Tensor]) -> None:
    """From the second tensor of each pair to the first. A CPU is spared the other rows."""
    places = which.nonzero()[:, 0] if which.is_cpu else None
    for to, source in pairs:
        if places is None:
            torch.where(per_image(which), source, to, out=to)
        else:
            to, source = to.movedim(1, 3), source.movedim(1, 3)  # channels-last rows are dense
            to.index_copy_(0, places, source.index_select(0, places))


@torch.no_grad()
def run(
    search: Search, batches: Iterable[Rows], size: int, confirm: Callable[[Rows], Tensor]
) -> Iterator[Rows]:
    """Yields the rows that end at each step, which may be none. At most `size` are worked on.

    `confirm` is asked about rows whose `closest` image seems to fool the model. Those that it
    accepts end there.
    """
    source, nothing = iter(batches), Rows(clean=torch.empty(0))
    rows = waiting = nothing
    while True:
        while len(rows) < size and (waiting := waiting or next(source, nothing)):
            new, waiting = waiting[: size - len(rows)], waiting[size - len(rows) :]
            new.steps, new.closest = torch.zeros_like(new.label), new.clean.clone()
            new.margin = new.clean.new_full((len(new),), torch.inf)
            search.start(new)
            rows = rows + new if rows else new
        if not rows:
            return
        images, margin, done = search.advance(rows)
        closer = margin < rows.margin
        rows.margin, rows.steps = margin.where(closer, rows.margin), rows.steps + 1
        copy_rows(closer, (rows.closest, images))
        fooled, ended = closer & (margin <= 0), nothing
        if (fooled | done).any():
            if fooled.any():
                done = done.index_put((fooled,), confirm(rows[fooled]) | done[fooled])
            ended, rows = rows[done], rows[~done]
        yield ended
