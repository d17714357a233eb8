import os
import signal
import threading
import tracemalloc

import numpy as np
import pytest

from advfast.retrieval import HammingIndex, mean_average_precision
from advfast.retrieval.backend import HOST


@pytest.mark.parametrize("kernel", ["nearest", "sum_precisions"])
def test_ctrl_c_stops_a_long_call(monkeypatch, kernel):
    rng = np.random.default_rng(0)
    codes, labels = rng.integers(0, 256, (500_000, 8), np.uint8), np.zeros(500_000)
    index = HammingIndex(codes, packed=True, labels=labels)
    ctrl_c = threading.Thread(target=os.kill, args=(os.getpid(), signal.SIGINT))
    original, calls = getattr(HOST, kernel), []

    def interrupted(*arguments):
        calls.append(arguments[1])
        if len(calls) == 1:
            ctrl_c.start()
        return original(*arguments)

    monkeypatch.setattr(type(HOST), kernel, staticmethod(interrupted))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    work = index.search if kernel == "nearest" else index.mean_average_precision
    try:
        with pytest.raises(KeyboardInterrupt):
            work(codes, 10 if kernel == "nearest" else labels)
    finally:
        signal.signal(signal.SIGINT, before)
    first = calls[0] if kernel == "nearest" else calls[0].codes
    assert len(first) * len(calls) < len(codes) / 10


def test_nothing_of_the_inputs_size_is_allocated():
    size = 1_000_000
    codes = np.broadcast_to(np.linspace(-1, 1, 64), (size, 64))
    labels = np.broadcast_to(np.ones(21), (size, 21))
    tracemalloc.start()
    try:
        assert mean_average_precision(codes[:50], codes, labels[:50], labels) == pytest.approx(1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < size * (8 + 4) + 2_000_000
