"""What can be known of the GPU code without a GPU: that it compiles, and that it is optional."""

import shutil
import sys

import pytest
import torch

from tests.triton_aot import ARCHITECTURES, compile_launches


def launch_every_kernel():
    from advfast.kernels import hamming

    def words(*shape):
        return torch.zeros(shape, dtype=torch.int32)

    for dtype in (torch.bool, torch.int64, torch.bfloat16, torch.float32, torch.float64):
        hamming.pack(torch.zeros(5, 45, dtype=dtype))
    hamming.pack(torch.zeros(1, 1))
    hamming.distances(words(2, 2, 64), words(3, 2), words(3, 100))
    hamming.distances(words(1, 1, 64), words(1, 1), words(1, 1))
    for bits, label_words, class_ids in [
        (1, 0, True),
        (64, 2, True),
        (254, 1, False),
        (4096, 3, False),
    ]:
        width, count = -(-bits // 32), 1 if bits == 1 else 3
        hamming.count(
            words(1, width, 64),
            words(count, width),
            (words(1, label_words, 64), words(count, label_words)) if label_words else None,
            size=count,
            bits=bits,
            chunk=4096,
            class_ids=class_ids,
        )


@pytest.mark.slow
def test_triton_kernels_compile_for_gpus():
    pytest.importorskip("triton")
    binaries = compile_launches(launch_every_kernel)
    assert not [binary for binary in binaries if binary.stack]
    assert {binary[:2] for binary in binaries} == {
        (f"hamming.{name}_kernel", architecture)
        for name in ("pack", "distances", "count")
        for architecture in ARCHITECTURES
    }


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_cuda_module_is_built_and_knows_if_it_can_run():
    from advfast import _cuda

    assert _cuda.usable() == torch.cuda.is_available()


def test_a_missing_cuda_module_leaves_the_walk_to_the_host(monkeypatch):
    pytest.importorskip("triton")
    from advfast.retrieval.device import cuda_backend

    monkeypatch.setitem(sys.modules, "advfast._cuda", None)
    assert cuda_backend.__wrapped__(torch.device("cuda", 0))._walk is None
