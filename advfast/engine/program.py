"""Calls of the C++ layers on feature maps, and the memory that those maps share."""

import math
import threading
import weakref
from collections import Counter
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from advfast.native import extension

SAVED, _SCRATCH, _CARRIED = "saved", "scratch", "carried"  # the last, from section to section
_ENDING = ("out", "add", "slopes", "gate")

# A piece's largest map, for each thread. It grows past the first size only to repay the weights.
_PIECE_BYTES, _MOST_BYTES = 256 << 10, 4 << 20
_ROWS = 48  # pixels that repay reading a weight


def round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


@dataclass(eq=False)
class Buffer:
    """Channels-last memory for each image. Where it lies is decided last."""

    height: int
    width: int
    channels: int
    bits: int
    external: Hashable = None  # the key of the caller's tensor that it is
    within: "tuple[Buffer, int] | None" = None  # the concatenation that holds it, and from where
    constant: Tensor | None = None  # its memory, if all images share it

    @property
    def nbytes(self) -> int:
        return self.height * self.width * self.channels * self.bits // 8


@dataclass(frozen=True)
class Map:
    """Some channels of a buffer."""

    buffer: Buffer
    channels: int
    start: int = 0

    @property
    def size(self) -> tuple[int, int]:
        return self.buffer.height, self.buffer.width

    @property
    def placed(self) -> "Map":
        """The same channels, of the buffer that really holds them."""
        if self.buffer.within is None:
            return self
        root, start = self.buffer.within
        return Map(root, self.channels, start + self.start)

    @property
    def whole(self) -> bool:
        return round_up(self.channels, 16) >= self.placed.buffer.channels


@dataclass(frozen=True)
class Floats:
    """Floats from `offset` on, in the caller's tensor with this key."""

    key: Hashable
    offset: int = 0


Operand = Map | Floats | Tensor | None  # a Tensor is a constant


@dataclass
class Call:
    """One layer of csrc/layers/layers.h."""

    kind: str
    operands: dict[str, Operand]
    settings: dict[str, Any] = field(default_factory=dict)
    phase: tuple[slice, slice] = (slice(None), slice(None))  # the output pixels that it writes
    when: tuple[Hashable, bool] | None = None  # a tensor's key, and whether the run must have it


def buffers(calls: Iterable[Call]) -> list[Buffer]:
    """Those that each image has its own of."""
    maps = (x for call in calls for x in call.operands.values() if type(x) is Map)
    return list(dict.fromkeys(x.placed.buffer for x in maps if x.buffer.constant is None))


def _share(calls: Sequence[Call], placed: Container[Buffer]) -> tuple[dict[Buffer, int], int]:
    """An offset for each temporary buffer, and the bytes of them all.

    Largest first, each takes the lowest place that is free from its first use to its last.
    """
    uses: dict[Buffer, list[int]] = {}
    for index, call in enumerate(calls):
        for buffer in buffers([call]):
            if not buffer.external and buffer not in placed:
                uses.setdefault(buffer, []).append(index)
    offsets: dict[Buffer, int] = {}
    taken: list[list[tuple[int, int]]] = [[] for _ in calls]
    for buffer in sorted(uses, key=lambda buffer: -buffer.nbytes):
        life, offset = taken[uses[buffer][0] : uses[buffer][-1] + 1], 0
        for start, end in sorted(set().union(*life)):
            if offset + buffer.nbytes <= start:
                break
            offset = max(offset, end)
        offsets[buffer] = offset
        for spans in life:
            spans.append((offset, round_up(offset + buffer.nbytes, 64)))
    return offsets, max((at + buffer.nbytes for buffer, at in offsets.items()), default=0)


def _sections(calls: Sequence[Call], backward: bool) -> list[list[Call]]:
    """Cut where the maps have shrunk for good, so that later layers take more images at once."""
    order = calls if backward else calls[::-1]
    sizes = (max((buffer.nbytes for buffer in buffers([call])), default=0) for call in order)
    bounds = list(accumulate(sizes, max))[::-1]  # from the end of the network where maps are large
    sections: list[list[Call]] = []
    top = 0
    for call, bound in zip(order[::-1], bounds, strict=True):
        if not sections or 4 * bound <= top:
            sections.append([])
            top = bound
        sections[-1].append(call)
    return [section[::-1] for section in sections[::-1]] if backward else sections


def lay_out(members: Iterable[Buffer]) -> tuple[dict[Buffer, int], int]:
    """An offset for each buffer, one after the other, and the bytes of them all."""
    offsets, total = {}, 0
    for buffer in members:
        offsets[buffer] = total
        total += round_up(buffer.nbytes, 64)
    return offsets, total


class _Section(NamedTuple):
    native: extension.Program
    scratch_bytes: int
    largest: int  # the bytes of its largest map
    reuse: float  # how many pixels of an image a weight serves, on average

    def schedule(self, images: int, threads: int) -> tuple[int, int]:
        """How many teams the threads form, and how many images a team takes at once."""
        even = images % threads == 0 or images >= 8 * threads
        teams = threads if even and images // threads * self.reuse >= _ROWS else 1
        share, members = -(-images // teams), threads // teams
        most = max(_PIECE_BYTES * members // self.largest, math.ceil(4 * _ROWS / self.reuse))
        most = max(min(most, _MOST_BYTES * members // self.largest), 1)
        return teams, -(-share // -(-share // most))


def _reuse(calls: Sequence[Call]) -> float:
    weights = products = 1
    for call in calls:
        weight, out = call.operands.get("weight"), call.operands.get("out")
        if call.kind == "convolve" and isinstance(weight, Tensor) and isinstance(out, Map):
            weights += weight.numel()
            products += weight.numel() * math.prod(out.size)
    return products / weights if weights > 1 else math.inf


class Program:
    """`calls`, ready to run on any number of images. `saved` places what outlives the run.

    Unless the calls need the `whole_batch` at once, it goes through in pieces that fit the cache.
    """

    def __init__(
        self,
        calls: Sequence[Call],
        saved: Mapping[Buffer, int],
        bf16: bool,
        *,
        backward: bool = False,
        whole_batch: bool = False,
    ) -> None:
        sections = [list(calls)] if whole_batch else _sections(calls, backward)
        seen = Counter(buffer for section in sections for buffer in buffers(section))
        carried, self._carried_bytes = lay_out(
            b for b, count in seen.items() if count > 1 and not b.external and b not in saved
        )
        self._slots = {b: (_CARRIED, at) for b, at in carried.items()}
        self._slots |= {b: (SAVED, at) for b, at in saved.items()}
        self._whole_batch = whole_batch
        self._constants: list[Tensor] = []
        self.keys: dict[Hashable, int] = {_SCRATCH: 1}  # the tensors of a run, and their bases
        self._optional = {call.when[0] for call in calls if call.when}
        self._sections = [self._section(section, bf16) for section in sections]

    def _section(self, calls: Sequence[Call], bf16: bool) -> _Section:
        scratch, scratch_bytes = _share(calls, self._slots)
        self._slots |= {b: (_SCRATCH, at) for b, at in scratch.items()}
        native = extension.Program(extension.level(), bf16)
        for call in calls:
            places = {
                name: self._place(call, name, operand)
                for name, operand in call.operands.items()
                if operand is not None
            }
            when = {"when": self._base(call.when[0]), "given": call.when[1]} if call.when else {}
            native.append(call.kind, places, call.settings | when)
        largest = max((buffer.nbytes for buffer in buffers(calls)), default=1)
        return _Section(native, round_up(scratch_bytes, 64), largest, _reuse(calls))

    def _base(self, key: Hashable) -> int:
        return self.keys.setdefault(key, len(self.keys) + 1)

    def _place(self, call: Call, name: str, operand: Map | Floats | Tensor) -> extension.Operand:
        if isinstance(operand, Tensor):
            self._constants.append(operand)
            return extension.Operand(base=0, offset=operand.data_ptr())
        if isinstance(operand, Floats):
            return extension.Operand(base=self._base(operand.key), offset=4 * operand.offset)
        buffer, offset = operand.placed.buffer, operand.placed.start * operand.buffer.bits // 8
        if buffer.constant is not None:
            self._constants.append(buffer.constant)
            base, slot, offset = 0, 0, offset + buffer.constant.data_ptr()
        else:
            key, slot = (buffer.external, 0) if buffer.external else self._slots[buffer]
            base = self._base(key)
        rows, columns = range(buffer.height), range(buffer.width)
        if name in _ENDING:
            rows, columns = rows[call.phase[0]], columns[call.phase[1]]
        broadcast = call.kind in ("scale", "multiply") and operand.size == (1, 1)
        x = 0 if broadcast else buffer.channels * buffer.bits // 8
        y = buffer.width * x
        return extension.Operand(
            base=base,
            slot=slot,
            offset=offset + rows.start * y + columns.start * x,
            height=len(rows),
            width=len(columns),
            channels=round_up(operand.channels, 16),
            image_stride=buffer.nbytes if base else 0,
            row_stride=rows.step * y,
            column_stride=columns.step * x,
        )

    def run(self, tensors: Mapping[Any, Tensor], images: int, arena: "Arena") -> None:
        threads = torch.get_num_threads()
        work = [
            (section, *((1, images) if self._whole_batch else section.schedule(images, threads)))
            for section in self._sections
        ]
        carried = images * self._carried_bytes
        scratch = max((teams * piece * x.scratch_bytes for x, teams, piece in work), default=0)
        block = arena.borrow(carried + scratch)
        own = dict.fromkeys(self._optional - tensors.keys(), 0)
        own |= {_CARRIED: block.data_ptr(), _SCRATCH: block.data_ptr() + carried}
        bases = [0, *[own[key] if key in own else tensors[key].data_ptr() for key in self.keys]]
        for section, teams, piece in work:
            section.native.run(bases, images, piece, piece * section.scratch_bytes, teams, threads)
        arena.give_back(block)


def empty(*size: int, dtype: torch.dtype = torch.uint8, **options: Any) -> Tensor:
    """On the CPU, and on huge pages if it is large."""
    tensor = torch.empty(size, dtype=dtype, device="cpu", **options)
    extension.use_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


class Arena:
    """Lends memory, since fresh pages are slow.

    It never holds more blocks than were once out together.
    """

    def __init__(self) -> None:
        self._free: list[Tensor] = []
        self._lock = threading.Lock()

    def borrow(self, nbytes: int) -> Tensor:
        """A block of at least this size, to `give_back`."""
        with self._lock:  # blocks may come back meanwhile, but only to the end of the list
            fits = [(b.nbytes, -i) for i, b in enumerate(self._free) if b.nbytes >= nbytes]
            if fits:
                return self._free.pop(-min(fits)[1])
            del self._free[:1]
            return empty(nbytes)

    def give_back(self, block: Tensor) -> None:
        self._free.append(block)

    def take(self, nbytes: int) -> Tensor:
        """It comes back when the last reference goes."""
        block = self.borrow(nbytes)
        lease = block.numpy()[:nbytes]
        weakref.finalize(lease, self._free.append, block)
        return torch.from_numpy(lease)
