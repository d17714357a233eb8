"""Record the outputs of a model's convolutions and linear layers, or mix other values into them.

Layers are counted as they run, so it does not matter which of them the C++ layers take. A batch
norm may have been folded into one: scaling a channel commutes with mixing it.
"""

from collections.abc import Callable, Container, Hashable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from advfast.engine.program import empty, round_up

MIXABLE = ("conv2d", "linear")
SHARES, OTHER, RECORD = "shares", "other", "record"  # the tensors that switch a plan's calls on

active: ContextVar["Mixer | None"] = ContextVar("mixer", default=None)


class Site(NamedTuple):
    """A layer's output for one image."""

    pixels: int
    channels: int
    width: int  # of a convolution's map; 0 for a linear layer
    padded: bool  # to whole sixteens of channels

    @property
    def shape(self) -> tuple[int, int]:
        return self.pixels, round_up(self.channels, 16) if self.padded else self.channels


class Blend(NamedTuple):
    """A layer's output z becomes (1 - share) * z + share * other."""

    other: Tensor  # rows of what was recorded at that layer
    shares: Tensor  # (images, channels)


class Mixer(TorchFunctionMode):
    """For one pass on so many `images`. Without `blends`, by the layers' numbers, it records.

    Only layers that the input's gradient passes count. A blend that does not fit its layer is left
    out, so the caller must compare `sites` with those of the recording.

    A tensor of (tokens, images, channels) may look like one of (windows, tokens, channels). It is
    taken for the former if its length is among `sequences`. A pass on one image tells them apart:
    they are its `suspects`.
    """

    def __init__(
        self,
        images: int,
        blends: Mapping[int, Blend] | None = None,
        sequences: Container[int] = (),
    ) -> None:
        super().__init__()
        self._images, self._blends, self._sequences = images, blends, sequences
        self.sites: list[Site] = []
        self.recorded: dict[int, Tensor] = {}
        self.suspects: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "").partition(".")[0]  # an exported op has an overload
        return mixed(result, linear=name == "linear") if name in MIXABLE else result

    def _next(self, site: Site) -> Blend | None:
        self.sites.append(site)
        blend = self._blends.get(len(self.sites) - 1) if self._blends else None
        shapes = (self._images, *site.shape), (self._images, site.channels)
        return blend if blend and (blend.other.shape, blend.shares.shape) == shapes else None

    def tokens_first(self, x: Tensor) -> bool:
        if x.dim() != 3 or x.shape[1] != self._images:
            return False
        self.suspects.add(len(x))
        return len(x) in self._sequences

    def in_torch(self, z: Tensor, linear: bool) -> Tensor:
        if linear and self.tokens_first(z):
            return self._by_image(z.transpose(0, 1), linear).transpose(0, 1)
        return self._by_image(z, linear)

    def _by_image(self, z: Tensor, linear: bool) -> Tensor:
        dim = -1 if linear else 1
        if not (z.dim() > 1 if linear else z.dim() == 4) or len(z) % self._images or not z.numel():
            return z
        rows, channels = z.detach().movedim(dim, -1), z.shape[dim]
        pixels = z.numel() // (self._images * channels)
        site = Site(pixels, channels, 0 if linear else z.shape[3], padded=False)
        if blend := self._next(site):
            shares = blend.shares.to(z.dtype).repeat_interleave(len(z) // self._images, 0)
            shares = shares.view(len(z), *[1] * (z.dim() - 2), channels).movedim(-1, dim)
            return z.lerp(blend.other.to(z.dtype).view(rows.shape).movedim(-1, dim), shares)
        if self._blends is None:
            kept = rows.clone(memory_format=torch.contiguous_format)
            self.recorded[len(self.sites) - 1] = kept.view(self._images, *site.shape)
        return z

    def in_region(
        self, sites: Mapping[int, Site], rows: int, dtype: torch.dtype
    ) -> dict[Hashable, Tensor]:
        """The tensors for a region's `sites`. An image's windows may be several `rows`."""
        tensors: dict[Hashable, Tensor] = {}
        each, rest = divmod(rows, self._images)
        for place, site in [] if rest else sorted(sites.items()):
            site = site._replace(pixels=each * site.pixels)
            if blend := self._next(site):
                tensors[OTHER, place] = blend.other.to(dtype).contiguous()
                shares = F.pad(blend.shares, (0, site.shape[1] - site.channels))
            elif self._blends is None:
                kept = empty(self._images, *site.shape, dtype=dtype)
                tensors[RECORD, place] = self.recorded[len(self.sites) - 1] = kept
                shares = torch.zeros(self._images, site.shape[1], device="cpu")
            else:
                continue
            both = torch.cat([1 - shares, shares], 1).to(dtype)
            tensors[SHARES, place] = both.repeat_interleave(each, 0)
        return tensors


@contextmanager
def mixing(mixer: Mixer | None) -> Iterator[None]:
    """With None, the block is exempt from the mixing around it."""
    token = active.set(mixer)
    try:
        with mixer or nullcontext():
            yield
    finally:
        active.reset(token)


def mixed(z: Tensor, linear: bool = False) -> Tensor:
    """For the output of a layer that torch has run."""
    mixer = active.get()
    return mixer.in_torch(z, linear) if mixer and z.requires_grad else z


def rewinder() -> Callable[[], None]:
    """What forgets the layers that run from now on, for a module that has to start again."""
    sites = mixer.sites if (mixer := active.get()) else []
    count = len(sites)
    return lambda: sites.__delitem__(slice(count, None))
