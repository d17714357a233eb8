import pytest
import torch

from advfast.ops import smooth_project
from bench import plain

CASES = {
    "advfast": lambda: smooth_project,
    "eager": lambda: plain.smooth_project,
    "compile": lambda: plain.compiled(plain.smooth_project),
    "compile, slices": lambda: plain.compiled(plain.smooth_project_slices),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_smooth_project(measure, device, name, layout):
    clean = torch.rand(16, 3, 224, 224, device=device).contiguous(memory_format=layout)
    work = plain.forward_and_backward(CASES[name](), torch.rand_like(clean), clean, 16 / 255)
    measure(f"smooth_project 16×3×224×224, {layout}", name, work)
