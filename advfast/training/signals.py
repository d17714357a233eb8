"""Hold SIGTERM and Ctrl-C back until the work is saved."""

import signal
import threading
from types import FrameType
from typing import Any, Self


class HeldSignals:
    """`pending` is the signal that has come, or 0. It is delivered at the end of the block."""

    def __init__(self) -> None:
        self.pending = 0
        self._before: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # no other may set handlers
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._before[number] = signal.signal(number, self._hold)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)
        if self.pending and kind is None:
            self.deliver(self.pending)

    def _hold(self, number: int, frame: FrameType | None) -> None:
        # A second Ctrl-C is an order. A second SIGTERM is not: Slurm and torchrun each send one.
        if number == self.pending == signal.SIGINT:
            self.deliver(number)
        else:
            self.pending = max(self.pending, number)

    def deliver(self, number: int) -> None:
        """Do what the signal would have done. That returns if the program's own handler does."""
        self.pending = 0
        handler = self._before.get(number)
        if not callable(handler):
            raise SystemExit(128 + number)
        handler(number, None)
