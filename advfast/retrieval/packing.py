"""Checks codes and labels and packs them into words, a piece at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from advfast.errors import InputError
from advfast.retrieval.arrays import Array, as_array, in_kind, kind, to_numpy, whole_number
from advfast.retrieval.backend import BLOCK, UNITS, Host
from advfast.retrieval.dispatch import backend_of
from advfast.settings.retrieval import MAX_BITS

MAX_SIZE = 2_000_000_000

# Fewer queries or bits than these may be all non-negative by chance.
_TELLING_ROWS, _TELLING_BITS = 8, 16
_MOST_WORDS, _PROBED = 16, 256  # columns and rows that are checked for signed hashes


@dataclass
class _Values:
    """The range of an array's values, gathered a chunk at a time."""

    name: str
    low: float = math.inf
    high: float = -math.inf
    fractions: bool = False
    """Whether any lies between 0 and 1. Like `high`, it is exact while none is negative."""

    def see(self, chunk: Array, *, until_negative: bool = False) -> None:
        letter = kind(chunk)
        if letter == "b":
            return
        low = float(chunk.min())
        if math.isnan(low):
            raise InputError(f"{self.name} contain NaN")
        self.low = min(self.low, low)
        if until_negative and self.low < 0:
            return
        self.high = max(self.high, float(chunk.max()))
        if letter == "f" and self.low >= 0 and not self.fractions:
            self.fractions = bool(((chunk > 0) & (chunk < 1)).any())


def _pack(
    source: Array,
    words: int,
    encode: Callable[[Host, Array], Array],
    to: Host,
    blocked: bool,
    unit: int = 32,
) -> Array:
    """Encode `source` on its own device, into rows or blocks on the device of `to`."""
    origin, size = backend_of(source), len(source)
    step = max(1, origin.pack_elements // (BLOCK * max(32, source.shape[1]))) * BLOCK
    if not blocked and 0 < size <= step:
        return to.adopt(encode(origin, origin.widen(source)))
    if blocked:
        out = to.zero_words((-(-size // BLOCK), words, BLOCK))
    else:
        out = to.empty((size, words), UNITS[unit])
    for start in range(0, size, step):
        rows = to.adopt(encode(origin, origin.widen(source[start : start + step])))
        if not blocked:
            out[start : start + step] = rows
            continue
        blocks = out[start // BLOCK :].swapaxes(1, 2)
        whole, rest = divmod(len(rows), BLOCK)
        blocks[:whole] = rows[: whole * BLOCK].reshape(whole, BLOCK, words)
        if rest:
            blocks[whole, :rest] = rows[-rest:]
    return out


def check_codes(value: Any, name: str, packed: bool, bits: int | None) -> tuple[Array, int]:
    """The codes as a matrix, and their length in bits, which must be `bits` if that is given."""
    codes = _as_bytes(value, name, bits) if packed else as_array(value, name)
    if codes.ndim != 2:
        hint = "; pass one code as code[None]" if codes.ndim == 1 and len(codes) else ""
        if hint and not packed and kind(codes) in "iu":
            hint += ", or packed=True if each integer is a hash"
        empty = " are empty: they" if codes.shape == (0,) else ""
        raise InputError(
            f"{name}{empty} must have shape (items, bits), not {tuple(codes.shape)}{hint}"
        )
    width = codes.shape[1]
    if packed and (kind(codes) != "u" or codes.itemsize != 1):
        raise InputError(
            f"packed {name} must be uint8, rows of other unsigned integers, or one integer each,"
            f" not {codes.dtype}"
        )
    if not packed and codes.itemsize > 1 and kind(codes) == "i" and len(codes) * width > 0:
        _refuse_hashes(codes, name)
    if bits is None:
        bits = 8 * width if packed else width
    elif width != (-(-whole_number(bits, "bits", 1) // 8) if packed else bits):
        hint = "; if they are packed, pass packed=True" if width == -(-bits // 8) else ""
        unit = "bytes" if packed else "bits"
        raise InputError(f"{name} have {width} {unit} each, but {bits} bits are expected{hint}")
    if not 1 <= bits <= MAX_BITS:
        hint = "; are they transposed?" if bits > MAX_BITS >= len(codes) else ""
        raise InputError(f"{name} have {bits} bits; 1 to {MAX_BITS:,} are supported{hint}")
    return codes, int(bits)


def _as_bytes(value: Any, name: str, bits: int | None) -> Array:
    """Packed codes, with one integer each or rows of unsigned words as their bytes, low first."""
    size = None if bits is None else -(-whole_number(bits, "bits", 1) // 8)
    if isinstance(value, list | tuple) and value and all(type(code) is int for code in value):
        # NumPy would round these to floats, or refuse those above 64 bits.
        length = min(size or 8, MAX_BITS // 8)
        try:
            content = b"".join(x.to_bytes(length, "little", signed=x < 0) for x in value)
        except OverflowError:
            raise InputError(f"{name} need more than {8 * length} bits: give bits=") from None
        return np.frombuffer(content, np.uint8).reshape(-1, length)
    codes = as_array(value, name)
    single = codes.ndim == 1 or codes.shape[1:] == (1,)
    words = codes.ndim == 2 and kind(codes) == "u"
    if codes.itemsize == 1 or not len(codes) or not (words or (single and kind(codes) in "iu")):
        return codes
    host = to_numpy(codes).reshape(len(codes), -1)
    rows = np.ascontiguousarray(host, host.dtype.newbyteorder("<")).view(np.uint8)
    if size is not None and size < rows.shape[1] and not rows[:, size:].any():
        rows = rows[:, :size]
    elif size is not None and single and rows.shape[1] < size <= 8 and host.min() >= 0:
        rows = np.pad(rows, [(0, 0), (0, size - rows.shape[1])])
    return in_kind(rows, codes)


def _refuse_hashes(codes: Array, name: str) -> None:
    """Signed hashes would pass for a few raw outputs, of which only the signs count."""
    if codes.shape[1] <= _MOST_WORDS:
        top = codes[:_PROBED]
        if max(-int(top.min()), int(top.max())) > (1 << 24 if codes.shape[1] > 1 else 255):
            raise InputError(f"{name} look like hashes kept as integers: pass packed=True")


def encode_bytes(codes: Array, name: str, bits: int, to: Host, *, database: bool) -> Array:
    """The words of packed codes."""
    words = -(-bits // 32)

    def encode(origin: Host, chunk: Array) -> Array:
        if bits % 8 and int(chunk[:, -1].max()) >> bits % 8:
            raise InputError(
                f"packed {name} have bits set beyond the first {bits}; "
                'the low bit comes first, as with packbits(..., bitorder="little")'
            )
        padded = origin.empty((len(chunk), 4 * words), "uint8")
        if chunk.shape[1] % 4:
            padded[...] = 0
        padded[:, : chunk.shape[1]] = chunk
        return padded.view(origin.xp.int32)

    return _pack(codes, words, encode, to, database)


def encode_values(
    codes: Array, name: str, threshold: float | None, to: Host, *, database: bool, unit: int = 32
) -> Array:
    """The words, of `unit` bits, of codes that have a value for each bit."""
    if threshold is not None and not math.isfinite(threshold):
        raise InputError(f"threshold must be finite, not {threshold}")
    seen = _Values(name)

    def encode(origin: Host, chunk: Array) -> Array:
        seen.see(chunk, until_negative=True)
        return origin.pack(chunk, float(threshold) if threshold else 0, unit)

    rows, bits = codes.shape
    words = _pack(codes, -(-bits // unit), encode, to, database, unit)
    if threshold is not None or seen.low < 0 or (seen.high <= 1 and not seen.fractions):
        return words
    if kind(codes) != "u" and not database and (rows < _TELLING_ROWS or bits < _TELLING_BITS):
        return words
    taker = "the index " if name == "query codes" else ""
    if kind(codes) == "f" and seen.high < 1 << 16:
        raise InputError(
            f"{name} are all non-negative and not just 0 and 1, like sigmoid outputs, so nearly "
            f"every bit would be set; give {taker}a threshold (0.5 for a sigmoid)"
        )
    raise InputError(
        f"{name} hold values up to {seen.high:g} and none below 0; "
        f"if they are packed, pass packed=True, or else give {taker}a threshold"
    )


def check_labels(value: Any, name: str, count: int | None = None) -> tuple[Array, int | None]:
    """The labels as a matrix of `count` rows, and its classes, or None for class ids."""
    labels = as_array(value, name)
    if labels.ndim not in (1, 2) or labels.shape[1:] == (0,):
        raise InputError(
            f"{name} must have shape (items,) or (items, classes), not {tuple(labels.shape)}"
        )
    if count is not None and len(labels) != count:
        hint = "; are they transposed?" if labels.shape[-1] == count else ""
        raise InputError(f"there are {len(labels):,} {name} for {count:,} codes{hint}")
    if labels.ndim == 1 or labels.shape[1] == 1:
        return labels.reshape(-1, 1), None
    return labels, labels.shape[1]


def encode_labels(labels: Array, name: str, to: Host, *, database: bool) -> Array:
    """The words of labels from `check_labels`: a bit for each class, or a 64-bit id."""
    seen = _Values(name)

    def encode_ids(origin: Host, chunk: Array) -> Array:
        ids = origin.empty((len(chunk), 1), "int64")
        with np.errstate(invalid="ignore"):
            ids[...] = chunk
        if kind(chunk) == "f" and (ids != chunk).any():
            seen.see(chunk)
            raise InputError(f"{name} are class ids, so they must be whole numbers")
        return ids.view(origin.xp.int32)

    def encode_hot(origin: Host, chunk: Array) -> Array:
        seen.see(chunk)
        if seen.low < -1 or seen.high > 1 or seen.fractions or -1 < seen.low < 0:
            raise InputError(f"{name} are multi-hot, so they must be 0 and 1 (or -1 and 1)")
        return origin.pack(chunk, 0)

    if labels.shape[1] == 1:
        return _pack(labels, 2, encode_ids, to, database)
    return _pack(labels, -(-labels.shape[1] // 32), encode_hot, to, database)


def pack_codes(codes: Array, *, threshold: float | None = None) -> Array:
    """Codes (N, bits) as uint8 (N, ceil(bits / 8)), low bit first, as faiss packs them."""
    values, _ = check_codes(codes, "codes", False, None)
    packed = encode_values(values, "codes", threshold, backend_of(values), database=False, unit=8)
    return in_kind(packed, codes)
