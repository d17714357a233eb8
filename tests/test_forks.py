"""A fork copies OpenMP's pool without its threads. Nothing may wait for them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux builds use threads")

PRELUDE = """
import os, signal, sys, traceback
import numpy as np

draws = np.random.default_rng(0)
codes, labels = draws.normal(size=(20_000, 32)), draws.integers(0, 10, 20_000)

def threads():
    return len(os.listdir("/proc/self/task"))

def hamming(codes=codes):
    from advfast.retrieval import mean_average_precision
    return mean_average_precision(codes[:100], codes, labels[:100], labels)

def forked(check):
    if not (child := os.fork()):
        signal.alarm(120)
        try:
            check()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0, "the child failed or hung"
"""


def run(script):
    env = os.environ | dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), "2")
    command = [sys.executable, "-c", PRELUDE + script]
    subprocess.run(command, env=env, cwd=Path(__file__).parents[1], check=True)


def test_children_and_theirs_have_threads_after_the_kernels_used_some():
    run("""
def check():
    assert threads() == 1
    assert hamming() == expected
    assert threads() > 1

expected = hamming()
assert "torch" not in sys.modules
forked(lambda: (check(), forked(check)))
assert hamming() == expected
""")


def test_ops_layers_and_torch_run_in_a_child():
    run("""
import torch
from advfast import freeze
from advfast.ops import cosine_loss, sample_views, sic_views, smooth_project

torch.set_num_threads(2)
images, params, half = torch.rand(4, 3, 96, 96), sample_views(4), torch.tensor(codes).half()
nn = torch.nn
model = freeze(nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3, 4)).eval())

def step():
    x = images.flip(0).requires_grad_()
    cosine_loss(model(sic_views(smooth_project(x, images, 0.1), params)).flatten(1), 1).backward()
    return x.grad, hamming(half)

expected = step()
forked(lambda: torch.testing.assert_close(step(), expected))
torch.testing.assert_close(step(), expected)
""")


def test_advfast_may_be_imported_after_the_fork():
    run("""
import torch

torch.set_num_threads(2)
signs = torch.tensor(codes).sign().bfloat16()  # starts torch's threads

def check():
    from advfast.ops import smooth_project
    from advfast.retrieval import pack_codes

    assert (pack_codes(signs).numpy() == np.packbits(codes > 0, 1, "little")).all()
    assert hamming(signs) == hamming()
    grey = torch.from_numpy(np.full((4, 3, 96, 96), 0.5, np.float32))
    np.testing.assert_allclose(smooth_project(grey, grey, 0.1).numpy()[..., 1:-1, 1:-1], 0.5, 1e-6)

assert "advfast.native" not in sys.modules
forked(lambda: (check(), forked(check)))
""")


def test_the_kernels_and_torch_share_one_runtime():
    run("""
hamming()
import torch

with open("/proc/self/maps") as maps:
    files = {line.split()[-1] for line in maps}
found = {file for file in files if os.path.basename(file).startswith(("libgomp.", "libomp."))}
assert len(found) == 1, found
""")
