"""One step after another: plainly, or on a GPU compiled and replayed as a CUDA graph."""

import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from advfast.ops.checks import trusted
from advfast.training import ranks
from advfast.training.graphs import Graphs
from advfast.training.method import Method, Progress, parameters_of
from advfast.training.op_log import OpLog
from advfast.trees import leaves, map_leaves

Losses = dict[str, Tensor]
Update = Callable[[Any, Progress], Losses]

# The steps of a phase, each of them a real one. The first makes what is made lazily, and the next
# two are compared. Then one compiles, and one shows that all is ready before a graph records it.
_LOGGED, _COMPILED, RECORDED = (1, 2), 3, 5


class Stepper:
    """Call it with a batch and the share of the training that is over."""

    setup_seconds = 0.0  # spent on compiling, which is no training time

    def __init__(self, method: Method, update: Update) -> None:
        self.method, self._update = method, update
        self.device = parameters_of(method.optimizers[0])[0].device
        self._groups = [group for each in method.optimizers for group in each.param_groups]
        self._rates = [group["lr"] for group in self._groups]

    def __call__(self, batch: Any, progress: float) -> Losses:
        self.method.phase(progress)
        for group, rate in zip(self._groups, self._rates, strict=True):
            group["lr"] = rate * self.method.rate(progress)
        if self.device.type == "cpu":
            return self._update(batch, progress)
        with trusted():
            return self._update(batch, progress)


class GpuStepper(Stepper):
    """All that changes between steps lies in tensors that stay where they are.

    Without `graphs` nothing is replayed, and without torch.compile's `backend` nothing compiled.
    """

    def __init__(self, method: Method, update: Update, graphs: Graphs | None, backend: Any) -> None:
        super().__init__(method, update)
        self._graphs, self._backend = graphs, backend
        self._progress = torch.zeros((), device=self.device)
        for group in self._groups:
            group["lr"] = torch.zeros((), device=self.device)
        self._begin(None, None)

    def __call__(self, batch: Any, progress: float) -> Losses:
        forms = _map_tensors(lambda x: (x.shape, x.dtype), batch)
        if (key := (self.method.phase(progress), forms)) != self._key:
            self._begin(key, _map_tensors(torch.empty_like, batch))
        for fixed, new in zip(leaves(self._batch), leaves(batch), strict=True):
            if isinstance(new, Tensor):
                fixed.copy_(new)
        self._progress.fill_(progress)
        for group, rate in zip(self._groups, self._rates, strict=True):
            group["lr"].fill_(rate * self.method.rate(progress))
        with trusted():
            losses = self._graphs.run(self._next) if self._graphs else self._next()
        return {name: loss.clone() for name, loss in losses.items()}  # a replay overwrites them

    def _begin(self, key: Any, batch: Any) -> None:
        self._key, self._batch, self._count = key, batch, 0
        self._logs: list[OpLog] = []
        self._replay: Callable[[], None] | None = None
        self._losses: Losses = {}
        self.fault: str | None = None
        self._uncompile()
        self._drop_gradients()

    def _uncompile(self) -> None:
        self.compiled = False
        for name in self.method.compiles:
            vars(self.method).pop(name, None)

    def _drop_gradients(self) -> None:
        for optimizer in self.method.optimizers:
            optimizer.zero_grad()  # the last graph's memory is free only without them

    @property
    def replayed(self) -> bool:
        return self._replay is not None

    def _step(self) -> Losses:
        return self._update(self._batch, self._progress)

    def _next(self) -> Losses:
        if self._replay:
            self._replay()
            return self._losses
        number, self._count = self._count, self._count + 1
        if number in _LOGGED:
            return self._logged()
        if number == _COMPILED and self._backend and not self.fault:
            return self._compiling()
        if number == RECORDED and self._graphs and not self.fault:
            return self._recording(self._graphs)
        return self._compiled_step() if self.compiled else self._step()

    def _logged(self) -> Losses:
        self._logs.append(log := OpLog(self.device))
        losses = log.run(self._step)
        if log is not self._logs[0]:
            self.fault, self._logs = log.verdict(self._logs[0]), []
            if self.fault:
                _warn("neither compiled nor replayed", self.fault)
        return losses

    def _compiling(self) -> Losses:
        start, self.compiled = time.monotonic(), True
        torch.compiler.assume_constant_result(ranks.count)  # here, since it imports Dynamo
        for name in self.method.compiles:
            setattr(self.method, name, self._fast(getattr(self.method, name)))
        losses = self._compiled_step()
        self.setup_seconds += time.monotonic() - start
        return losses

    def _fast(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def entry(*args: Any) -> Any:
            return function(*args)

        # Dynamo compiles one code object at most eight times, over all phases and trainings.
        entry.__code__ = entry.__code__.replace()
        # Torch's own draws, so that a seed means the same views, compiled or not.
        options: Any = {"fallback_random": True} if self._backend == "inductor" else None
        return torch.compile(
            entry, fullgraph=True, dynamic=False, backend=self._backend, options=options
        )

    def _compiled_step(self) -> Losses:
        """The backward pass is compiled only when it runs, so the whole step may have to start
        again. Of several updates, those before the failure are then made twice.
        """
        try:
            return self._step()
        except Exception as error:  # one that is not the compiler's comes again below
            _warn("not compiled", error)
        self._uncompile()
        return self._step()

    def _recording(self, graphs: Graphs) -> Losses:
        try:
            with self._capturable():
                self._losses, self._replay = graphs.record(self._step)
            return self._losses
        except Exception as error:  # a capture runs nothing, so the step is still to be made
            _warn("not replayed", error)
        self._drop_gradients()
        if scaler := self.method.scaler:
            scaler.update(scaler.get_scale())  # so that it forgets a step that it was in
        return self._next()

    @contextmanager
    def _capturable(self) -> Iterator[None]:
        """A fused optimiser works alike either way, but insists on the flag within a capture,
        and warns of it outside one.
        """
        for group in self._groups:
            group["capturable"] = True
        try:
            yield
        finally:
            for group in self._groups:
                group["capturable"] = False


def _map_tensors(function: Callable[[Tensor], Any], batch: Any) -> Any:
    return map_leaves(lambda x: function(x) if isinstance(x, Tensor) else x, batch)


def _warn(state: str, cause: str | Exception) -> None:
    reason = str(cause).strip().partition("\n")[0]
    warnings.warn(f"the step is {state}, and so slower: {reason}", stacklevel=1)
