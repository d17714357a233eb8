"""Calls of the C++ layers on feature maps, and the memory that those maps share."""

import threading
import weakref
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from advfast.native import extension

SCRATCH, SAVED = "scratch", "saved"
_ENDING = ("out", "add", "signs", "gate")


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
        root, start = self.buffer.within or (self.buffer, 0)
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


def buffers(calls: Iterable[Call]) -> list[Buffer]:
    operands = (operand for call in calls for operand in call.operands.values())
    return list(dict.fromkeys(x.placed.buffer for x in operands if isinstance(x, Map)))


def _share(calls: Sequence[Call], saved: Mapping[Buffer, int]) -> tuple[dict[Buffer, int], int]:
    """An offset for each temporary buffer, and the bytes of them all.

    Largest first, each takes the lowest place that is free from its first use to its last.
    """
    uses: dict[Buffer, list[int]] = {}
    for index, call in enumerate(calls):
        for buffer in buffers([call]):
            if not buffer.external and buffer not in saved:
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


class Program:
    """`calls`, ready to run on any number of images. `saved` places what outlives the run."""

    def __init__(self, calls: Sequence[Call], saved: Mapping[Buffer, int], bf16: bool) -> None:
        scratch, self.scratch_bytes = _share(calls, saved)
        self._slots = {b: (SCRATCH, at) for b, at in scratch.items()}
        self._slots |= {b: (SAVED, at) for b, at in saved.items()}
        self._saved_bytes = max((round_up(at + b.nbytes, 64) for b, at in saved.items()), default=0)
        self._constants: list[Tensor] = []
        self.keys: dict[Hashable, int] = {}  # the tensors that a run takes, and each image's bytes
        self._native = extension.Program(extension.level(), bf16)
        for call in calls:
            places = {
                name: self._place(operand, call.phase if name in _ENDING else None)
                for name, operand in call.operands.items()
                if operand is not None
            }
            self._native.append(call.kind, places, call.settings)

    def _base(self, key: Hashable, advance: int) -> int:
        self.keys.setdefault(key, advance)
        return 1 + list(self.keys).index(key)

    def _place(
        self, operand: Map | Floats | Tensor, phase: Sequence[slice] | None
    ) -> extension.Operand:
        if isinstance(operand, Tensor):
            self._constants.append(operand)
            return extension.Operand(base=0, offset=operand.data_ptr())
        if isinstance(operand, Floats):
            return extension.Operand(base=self._base(operand.key, 0), offset=4 * operand.offset)
        buffer, start = operand.placed.buffer, operand.placed.start
        if buffer.external:
            base, slot = self._base(buffer.external, buffer.nbytes), 0
        else:
            key, slot = self._slots[buffer]
            base = self._base(key, self._saved_bytes if key == SAVED else 0)
        rows, columns = range(buffer.height), range(buffer.width)
        if phase:
            rows, columns = rows[phase[0]], columns[phase[1]]
        x = buffer.channels * buffer.bits // 8
        y = buffer.width * x
        return extension.Operand(
            base=base,
            slot=slot,
            offset=rows.start * y + columns.start * x + start * buffer.bits // 8,
            height=len(rows),
            width=len(columns),
            channels=round_up(operand.channels, 16),
            image_stride=buffer.nbytes,
            row_stride=rows.step * y,
            column_stride=columns.step * x,
        )

    def run(self, tensors: Mapping[Any, Tensor], images: int = 1, piece: int = 1) -> None:
        bases = [(0, 0), *((tensors[key].data_ptr(), step) for key, step in self.keys.items())]
        self._native.run(bases, images, piece, torch.get_num_threads())


def empty(*size: int, dtype: torch.dtype = torch.uint8, **options: Any) -> Tensor:
    """On the CPU, and on huge pages if it is large."""
    tensor = torch.empty(size, dtype=dtype, device="cpu", **options)
    extension.use_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


class Arena:
    """Lends memory, and has it back when the last reference goes: fresh pages are slow.

    It never holds more blocks than were once out together.
    """

    def __init__(self) -> None:
        self._free: list[Tensor] = []
        self._lock = threading.Lock()

    def take(self, nbytes: int) -> Tensor:
        with self._lock:  # blocks may come back meanwhile, but only to the end of the list
            fits = [(len(b), -i) for i, b in enumerate(self._free) if len(b) >= nbytes]
            if fits:
                block = self._free.pop(-min(fits)[1])
            else:
                del self._free[:1]
                block = empty(nbytes)
        lease = block.numpy()[:nbytes]
        weakref.finalize(lease, self._free.append, block)
        return torch.from_numpy(lease)
