"""Packing, Hamming distances and counts per distance. The layouts are in csrc/hamming."""

import torch
import triton
import triton.language as tl

BLOCK = tl.constexpr(64)
# tl.histogram keeps its bins in registers; past this many, atomics are used.
MAX_REGISTER_BINS = 512


@triton.jit
def _count_bits(word: tl.tensor) -> tl.tensor:
    # The compiler turns this form into one `popc`; the interpreter has no intrinsic.
    x = word.to(tl.uint32, bitcast=True)
    x = x - ((x >> 1) & 0x55555555)
    x = (x & 0x33333333) + ((x >> 2) & 0x33333333)
    x = (x + (x >> 4)) & 0x0F0F0F0F
    return (tl.core.mul(x, 0x01010101, sanitize_overflow=False) >> 24).to(tl.int32)


@triton.jit
def _load_word(
    blocks: tl.tensor, item: tl.tensor, live: tl.tensor, word: tl.tensor, WORDS: tl.constexpr
) -> tl.tensor:
    return tl.load(blocks + (item // BLOCK * WORDS + word) * BLOCK + item % BLOCK, live, other=0)


@triton.jit
def pack_kernel(
    values: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    words = tl.cdiv(width, 32)
    program = tl.program_id(0).to(tl.int64)
    row = program // words * ROWS + tl.arange(0, ROWS)
    bit = tl.arange(0, 32)
    column = program % words * 32 + bit
    live = (row < rows)[:, None] & (column < width)[None, :]
    x = tl.load(values + row[:, None] * row_stride + column[None, :] * column_stride, live, other=0)
    word = tl.sum((x > 0).to(tl.uint32) << bit.to(tl.uint32)[None, :], 1)
    tl.store(out + row * words + program % words, word.to(tl.int32, bitcast=True), row < rows)


@triton.jit
def distances_kernel(
    codes: tl.tensor,
    queries: tl.tensor,
    out: tl.tensor,
    size: tl.tensor,
    query_count: tl.tensor,
    WORDS: tl.constexpr,
    QUERIES: tl.constexpr,
    ITEMS: tl.constexpr,
) -> None:
    groups = tl.cdiv(query_count, QUERIES)
    program = tl.program_id(0).to(tl.int64)
    query = program % groups * QUERIES + tl.arange(0, QUERIES)
    item = program // groups * ITEMS + tl.arange(0, ITEMS)
    distance = tl.zeros((QUERIES, ITEMS), tl.int32)
    for word in range(WORDS):
        ours = tl.load(queries + query * WORDS + word, query < query_count, other=0)
        theirs = _load_word(codes, item, item < size, word, WORDS)
        distance += _count_bits(ours[:, None] ^ theirs[None, :])
    live = (query < query_count)[:, None] & (item < size)[None, :]
    tl.store(out + query[:, None] * size + item[None, :], distance, live)


@triton.jit
def count_kernel(
    codes: tl.tensor,
    queries: tl.tensor,
    labels: tl.tensor,
    query_labels: tl.tensor,
    out: tl.tensor,
    size: tl.tensor,
    query_count: tl.tensor,
    keys: tl.tensor,
    WORDS: tl.constexpr,
    LABEL_WORDS: tl.constexpr,
    CLASS_IDS: tl.constexpr,
    CHUNK: tl.constexpr,
    ITEMS: tl.constexpr,
    BINS: tl.constexpr,
) -> None:
    """Counts one query's keys, 2 * distance + relevant, in one chunk. BINS = 0 uses atomics."""
    program = tl.program_id(0).to(tl.int64)
    query, chunk = program % query_count, program // query_count
    counts = out + (query * tl.cdiv(size, CHUNK) + chunk) * keys
    if BINS > 0:
        histogram = tl.zeros((BINS,), tl.int32)
    for start in range(0, CHUNK, ITEMS):
        item = chunk * CHUNK + start + tl.arange(0, ITEMS)
        live = item < size
        key = tl.zeros((ITEMS,), tl.int32)
        for word in range(WORDS):
            ours = tl.load(queries + query * WORDS + word)
            key += 2 * _count_bits(ours ^ _load_word(codes, item, live, word, WORDS))
        if LABEL_WORDS > 0:
            found = tl.zeros((ITEMS,), tl.int32)
            for word in range(LABEL_WORDS):
                ours = tl.load(query_labels + query * LABEL_WORDS + word)
                theirs = _load_word(labels, item, live, word, LABEL_WORDS)
                found |= (ours ^ theirs) if CLASS_IDS else (ours & theirs)
            key += ((found == 0) if CLASS_IDS else (found != 0)).to(tl.int32)
        if BINS > 0:
            histogram += tl.histogram(tl.where(live, key, BINS - 1), BINS)  # the last bin is spare
        else:
            tl.atomic_add(counts + key, 1, live, sem="relaxed")
    if BINS > 0:
        # Triton 3.5's interpreter holds a histogram in 64 bits, and would store it so if not cast.
        tl.store(counts + tl.arange(0, BINS), histogram.to(tl.int64), tl.arange(0, BINS) < keys)


def pack(values: torch.Tensor) -> torch.Tensor:
    """(rows, words) int32 with a bit set where a value is above 0. Any strides."""
    rows, width = values.shape
    out = values.new_empty((rows, triton.cdiv(width, 32)), dtype=torch.int32)
    values = values.view(torch.uint8) if values.dtype == torch.bool else values
    grid = (triton.cdiv(rows, 64) * out.shape[1],)
    pack_kernel[grid](values, out, rows, width, *values.stride(), ROWS=64)
    return out


def distances(codes: torch.Tensor, queries: torch.Tensor, out: torch.Tensor) -> None:
    """Fill the contiguous (queries, size) `out`."""
    count, size = out.shape
    grid = (triton.cdiv(count, 16) * triton.cdiv(size, 256),)
    distances_kernel[grid](
        codes, queries, out, size, count, WORDS=queries.shape[1], QUERIES=16, ITEMS=256
    )


def count(
    codes: torch.Tensor,
    queries: torch.Tensor,
    labels: tuple[torch.Tensor, torch.Tensor] | None,
    *,
    size: int,
    bits: int,
    chunk: int,
    class_ids: bool,
) -> torch.Tensor:
    """(queries, chunks, bits + 1, 2): the irrelevant and the relevant items at each distance.

    `labels` are the database's and the queries'. `chunk` is a multiple of 1,024.
    """
    out = queries.new_zeros((len(queries), triton.cdiv(size, chunk), bits + 1, 2))
    keys = 2 * (bits + 1)
    bins = max(32, triton.next_power_of_2(keys + 1))
    count_kernel[(out.shape[0] * out.shape[1],)](
        codes,
        queries,
        *(labels or (codes, queries)),
        out,
        size,
        len(queries),
        keys,
        WORDS=queries.shape[1],
        LABEL_WORDS=labels[1].shape[1] if labels else 0,
        CLASS_IDS=class_ids,
        CHUNK=chunk,
        ITEMS=1024,
        BINS=bins if bins <= MAX_REGISTER_BINS else 0,
    )
    return out
