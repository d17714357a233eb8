"""The machine code of the image kernels, and of the CUDA kernel, for each architecture."""

import itertools
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from advfast.ops import (
    cosine_loss,
    projected_step,
    sample_views,
    sic_views,
    smooth_project,
    use_backend,
)
from tests.triton_aot import ARCHITECTURES, compile_launches

pytest.importorskip("triton")
NAMES = {
    "smooth_project.forward_kernel", "smooth_project.backward_kernel", "cosine_loss.forward_kernel",
    "sic_views.grey_kernel", "sic_views.forward_kernel", "sic_views.colour_backward_kernel",
    "sic_views.backward_kernel",
}  # fmt: skip


def both_ways(op, x, *args, **options):
    with use_backend("triton"):
        result = op(x.requires_grad_(), *args, **options)
        result.backward(torch.ones_like(result))


def images(count, side, packed=True):
    layout = torch.channels_last if packed else torch.contiguous_format
    return torch.empty(count, 3, side, side, memory_format=layout)


def launch_as_training_does():
    both_ways(smooth_project, images(16, 224), images(16, 224), 0.1)
    both_ways(sic_views, images(16, 224), sample_views(16), dtype=torch.bfloat16)
    both_ways(cosine_loss, torch.empty(48, 1008, dtype=torch.bfloat16), 3)


def launch_the_smallest():
    """Triton turns an argument of 1 into a constant."""
    both_ways(smooth_project, images(1, 1), images(1, 1), 0.1, smooth="delta")
    both_ways(sic_views, images(1, 1), sample_views(1))
    both_ways(cosine_loss, torch.empty(2, 1), torch.zeros(2, dtype=torch.long))


def launch_every_specialisation():
    """Each layout, type and mode, at sides that divide by 16, by 4 and by neither."""
    for side, packed in itertools.product((224, 300, 299), (True, False)):
        for options in ({}, {"smooth": "delta"}, {"sigma": None}):
            both_ways(smooth_project, *(images(2, side, packed) for _ in "ab"), 0.1, **options)
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            both_ways(sic_views, images(2, side, packed), sample_views(2), dtype=dtype)
    for dtype, target in itertools.product((torch.float32, torch.bfloat16), (0, torch.arange(2))):
        both_ways(cosine_loss, torch.empty(2, 1000, dtype=dtype), target)


def assert_whole_and_unspilled(binaries):
    assert {binary[:2] for binary in binaries} == set(itertools.product(NAMES, ARCHITECTURES))
    assert not [binary for binary in binaries if binary.stack]


@pytest.mark.slow
def test_training_moves_pixels_as_vectors():
    assert_whole_and_unspilled(binaries := compile_launches(launch_as_training_does))
    for binary in binaries:
        kinds = binary.accesses.keys()
        assert kinds & {"LDG.64", "LDG.128"}, binary
        assert "grey" in binary.name or kinds & {"STG.64", "STG.128"}, binary
        if binary.name.startswith("sic_views"):
            assert not kinds & {"LDG.16", "STG.16"}, binary  # no bf16 value moves by itself
        if binary.name == "smooth_project.forward_kernel":
            assert {kind for kind in kinds if "LDG" in kind} == {"LDG.128"}, binary


def launch_on_other_channels():
    for channels in (1, 4):
        x = torch.empty(2, channels, 32, 48)
        both_ways(smooth_project, x.clone(), x, 0.1)
        both_ways(sic_views, x, sample_views(2, square=False))
    both_ways(cosine_loss, torch.empty(2, 10), 3)


@pytest.mark.slow
def test_other_channels_compile_and_spill_nothing():
    assert_whole_and_unspilled(compile_launches(launch_on_other_channels))


def launch_projected_steps():
    with use_backend("triton"):
        for x, norm in itertools.product((images(2, 224), torch.empty(1, 1)), ("linf", "l2")):
            projected_step(x, x, x, 0.1, 0.1, norm=norm)


@pytest.mark.slow
@pytest.mark.slow
def test_the_projected_step_compiles_and_spills_nothing():
    binaries = compile_launches(launch_projected_steps)
    assert len({binary[:2] for binary in binaries}) == 2 * len(ARCHITECTURES)
    assert not [binary for binary in binaries if binary.stack]


@pytest.mark.slow
def test_the_smallest_inputs_compile():
    assert_whole_and_unspilled(compile_launches(launch_the_smallest))


@pytest.mark.skipif(not os.environ.get("ADVFAST_ALL_KERNELS"), reason="takes minutes")
def test_every_specialisation_compiles():
    assert_whole_and_unspilled(compile_launches(launch_every_specialisation))


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_cuda_kernel_spills_nothing(tmp_path, architecture):
    if f"sm_{architecture}" not in subprocess.getoutput("nvcc --list-gpu-code").split():
        pytest.skip("this nvcc is too old")
    csrc = Path(__file__).parents[2] / "csrc"
    options = f"-x cu -std=c++17 -O3 -cubin -arch=sm_{architecture} --resource-usage".split()
    command = [
        "nvcc",
        *options,
        "-I",
        csrc,
        csrc / "hamming/cuda.cuh",
        "-o",
        tmp_path / "kernel.cubin",
    ]
    text = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", text)) == {"0"}
