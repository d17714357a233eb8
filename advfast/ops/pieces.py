"""Work on a batch that goes on in smaller pieces when memory runs out."""

import gc
import re
import warnings
from collections.abc import Callable, Iterator
from typing import TypeVar

T = TypeVar("T")


def is_out_of_memory(error: BaseException) -> bool:
    # torch's CPU allocator, cuBLAS and cuDNN raise a plain RuntimeError.
    said = re.search("out of memory|allocate memory|ALLOC(ATION)?_FAILED", str(error))
    return isinstance(error, MemoryError) or said is not None


class Pieces:
    """Keeps the size that fitted, so that later batches do not run out again."""

    def __init__(self) -> None:
        self.most: int | None = None

    def __call__(self, work: Callable[[slice], T], count: int) -> Iterator[T]:
        """The results of `work` on slices that cover `count` items. One that fails is redone."""
        start = 0
        while start < count:
            size = min(self.most or count, count - start)
            try:
                result = work(slice(start, start + size))
            except (MemoryError, RuntimeError) as error:
                if size == 1 or not is_out_of_memory(error):
                    raise
            else:
                start += size
                yield result
                continue
            gc.collect()  # only now has the error let go of the failed attempt's tensors
            self.most = size // 2
            warnings.warn(f"memory ran out, so scoring {self.most} at a time", stacklevel=2)
