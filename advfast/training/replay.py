"""A function that is called many times on tensors of the same shapes, replayed as a CUDA graph."""

import warnings
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from advfast.training.graphs import Graphs
from advfast.training.op_log import OpLog

# The first call makes what is made lazily, the next two are compared, and then one is recorded.
_LOGGED, RECORDED = (1, 2), 3
_SHAPES = 2  # that keep a graph, and with it the memory of their activations


class _Recording:
    def __init__(self, args: tuple[Any, ...]) -> None:
        self.args = [torch.empty_like(x) if isinstance(x, Tensor) else x for x in args]
        self.calls = 0
        self.logs: list[OpLog] = []
        self.result: Tensor | None = None
        self.replay: Callable[[], None] | None = None


class Replayed:
    """`function`, of tensors and constants. It runs plainly if a graph would get it wrong."""

    def __init__(self, function: Callable[..., Tensor], graphs: Graphs) -> None:
        self._function, self._graphs = function, graphs
        self._recordings: dict[Hashable, _Recording] = {}
        self.fault: str | None = None

    @property
    def replayed(self) -> bool:
        return any(recording.replay for recording in self._recordings.values())

    def __call__(self, *args: Any) -> Tensor:
        if self.fault:
            return self._function(*args)
        key = tuple((x.shape, x.dtype) if isinstance(x, Tensor) else x for x in args)
        recording = self._recordings.pop(key) if key in self._recordings else _Recording(args)
        self._recordings[key] = recording  # the latest comes last
        if len(self._recordings) > _SHAPES:
            del self._recordings[next(iter(self._recordings))]
        for fixed, new in zip(recording.args, args, strict=True):
            if isinstance(new, Tensor):
                fixed.copy_(new.detach())
        result = self._graphs.run(partial(self._next, recording))
        if self.fault:
            self._recordings.clear()
            warnings.warn(f"the step is not replayed, and so slower: {self.fault}", stacklevel=1)
        return result.clone()  # a replay overwrites it

    def _next(self, recording: _Recording) -> Tensor:
        if recording.replay and recording.result is not None:
            recording.replay()
            return recording.result
        work = partial(self._function, *recording.args)
        number, recording.calls = recording.calls, recording.calls + 1
        if number in _LOGGED:
            recording.logs.append(log := OpLog(recording.args[0].device))
            try:
                return log.run(work)
            finally:
                if len(recording.logs) == len(_LOGGED):
                    self.fault, recording.logs = log.verdict(recording.logs[0]), []
        if number == RECORDED:
            try:
                recording.result, recording.replay = self._graphs.record(work)
                return recording.result
            except Exception as error:  # one that is not the capture's comes again below
                self.fault = str(error).strip().partition("\n")[0] or repr(error)
        return work()
