"""Recording and replaying on a GPU: all of a step's calls into CUDA."""

import gc
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol, TypeVar

import torch

from advfast.torch_internals import end_graph_allocations

_T = TypeVar("_T")
_AHEAD = 4  # steps in the queue: enough to keep a GPU busy, and few enough to trust the clock


class Graphs(Protocol):
    def run(self, work: Callable[[], _T]) -> _T:
        """Run a step on the stream that graphs are recorded on."""

    def record(self, work: Callable[[], _T]) -> tuple[_T, Callable[[], None]]:
        """Do `work` once. Returns its tensors, and a function that does it again into them.

        If it raises, `work` may be done without a graph.
        """


class CudaGraphs:
    def __init__(self, device: torch.device) -> None:
        # Torch records on no default stream, and wants the steps before on the same one.
        self._stream = torch.cuda.Stream(device)
        self._queued: deque[torch.cuda.Event] = deque()

    def run(self, work: Callable[[], _T]) -> _T:
        caller = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(caller)
        with torch.cuda.stream(self._stream):
            result = work()
        caller.wait_stream(self._stream)
        self._queued.append(self._stream.record_event())
        if len(self._queued) > _AHEAD:
            self._queued.popleft().synchronize()
        return result

    def record(self, work: Callable[[], _T]) -> tuple[_T, Callable[[], None]]:
        gc.collect()  # an old graph that was freed within the capture would end it
        graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
        draws = torch.cuda.default_generators[self._stream.device.index]
        before = draws.clone_state()
        try:
            # The loader's thread goes on allocating and copying, which the default mode forbids.
            with torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
                result = work()
        except Exception:
            # Where CUDA ended the capture, torch's generator and allocator still wait for its end.
            draws.graphsafe_set_state(before)
            with suppress(RuntimeError):
                end_graph_allocations(self._stream.device.index, pool)
            raise
        graph.replay()  # a capture runs nothing
        return result, graph.replay
