from collections.abc import Sequence
from typing import Any

_Strided = tuple[int, bool, Sequence[int]]

def level() -> int: ...
def cap_level(cap: int, /) -> None: ...
def may_have_lost_threads() -> bool: ...
def compiler() -> str: ...
def why_no_cuda() -> str: ...
def use_huge_pages(address: int, size: int, /) -> None: ...
def smooth_project(
    size: Sequence[int],
    side: float,
    centre: float,
    channels_last: bool,
    candidate: _Strided,
    clean: _Strided,
    eps: float,
    delta: bool,
    out: int,
    held: int,
    threads: int,
    /,
) -> None: ...
def smooth_project_backward(
    size: Sequence[int],
    side: float,
    centre: float,
    channels_last: bool,
    grad: _Strided,
    held: int,
    out: int,
    threads: int,
    /,
) -> None: ...
def projected_step(
    size: Sequence[int], tensors: Sequence[int], eps: float, l2: bool, threads: int, /
) -> None: ...
def resample(
    size: Sequence[int],
    images: _Strided,
    rows: int,
    columns: int,
    to: Sequence[int],
    out: int,
    threads: int,
    /,
) -> None: ...
def interleave(
    images: Sequence[int], pixels: int, floats: bool, out: int, threads: int, /
) -> None: ...
def cosine_loss(
    logits: int,
    bf16: bool,
    size: Sequence[int],
    strides: Sequence[int],
    targets: int,
    target_stride: int,
    target: int,
    reduction: int,
    loss: int,
    grad: int,
    threads: int,
    /,
) -> bool: ...
def sic_views(
    size: Sequence[int],
    images: _Strided,
    params: int,
    scale: Sequence[float],
    shift: Sequence[float],
    out: _Strided,
    grey_means: int,
    threads: int,
    /,
) -> None: ...
def sic_views_backward(
    size: Sequence[int],
    grad: _Strided,
    images: _Strided,
    params: int,
    grey_means: int,
    scale: Sequence[float],
    out: _Strided,
    threads: int,
    /,
) -> None: ...
def has_bf16() -> bool: ...
def has_layers(bf16: bool, /) -> bool: ...

class Operand:
    def __init__(
        self,
        *,
        base: int,
        slot: int = 0,
        offset: int,
        height: int = 0,
        width: int = 0,
        channels: int = 0,
        image_stride: int = 0,
        row_stride: int = 0,
        column_stride: int = 0,
    ) -> None: ...

class Program:
    def __init__(self, level: int, bf16: bool, /) -> None: ...
    def append(
        self, kind: str, operands: dict[str, Operand], settings: dict[str, Any], /
    ) -> None: ...
    def run(
        self,
        bases: Sequence[int],
        images: int,
        piece: int,
        scratch: int,
        teams: int,
        threads: int,
        /,
    ) -> None: ...

def hamming_distances(
    codes: Any, size: int, bits: int, queries: Any, out: Any, threads: int, /
) -> None: ...
def hamming_count_within(
    codes: Any, size: int, bits: int, queries: Any, radius: int, out: Any, threads: int, /
) -> None: ...
def hamming_nearest(
    codes: Any,
    size: int,
    bits: int,
    queries: Any,
    radius: int,
    offsets: Any,
    distances: Any,
    ids: Any,
    threads: int,
    /,
) -> None: ...
def hamming_count(
    codes: Any,
    size: int,
    bits: int,
    queries: Any,
    labels: Any,
    query_labels: Any,
    class_ids: bool,
    out: Any,
    threads: int,
    /,
) -> None: ...
def hamming_sum_precisions(
    codes: Any,
    size: int,
    bits: int,
    queries: Any,
    labels: Any,
    query_labels: Any,
    class_ids: bool,
    max_rank: int,
    max_hits: int,
    out: Any,
    threads: int,
    /,
) -> None: ...
def hamming_search_few(
    codes: Any, size: int, bits: int, queries: Any, k: int, threads: int, /
) -> tuple[Any, Any] | None: ...
def hamming_walk(**launch: int) -> None: ...
