"""The contenders of a case do the same work, and the figures are those of that work."""

import time
from dataclasses import replace

import pytest
import torch

from advfast import bench
from advfast.bench import plain
from advfast.bench.case import compiled
from advfast.engine.program import Program
from advfast.errors import InputError
from advfast.ops.dispatch import Kernel
from advfast.transfer.methods.registry import METHODS
from tests.toys import colour_classifier

CPU = torch.device("cpu")


def result(case, name):
    torch.manual_seed(0)
    return case.contenders[name]()()


@pytest.fixture
def quick_compiler(monkeypatch):
    """Traces as torch.compile does, but generates no code, and refuses a broken graph."""
    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **_: real(f, backend="eager", fullgraph=True))


@pytest.mark.parametrize(
    "case",
    [
        bench.smooth_project(CPU, batch=2, size=9),
        bench.smooth_project(CPU, batch=1, size=8, channels_last=True),
        bench.cosine_loss(CPU, batch=3, classes=10),
        bench.projected_step(CPU, batch=2, size=8, norm="l2"),
        bench.mean_average_precision(CPU, queries=20, database=300, bits=48),
        bench.mean_average_precision(CPU, queries=5, database=50, bits=600),
    ],
    ids=lambda case: case.title,
)
def test_contenders_agree(quick_compiler, case):
    for name in case.contenders:
        torch.testing.assert_close(result(case, name), result(case, "advfast"), atol=1e-5, rtol=0)


@pytest.mark.parametrize("crop", [None, 0.3])
def test_views_agree(crop):
    case = bench.sic_views(CPU, batch=4, size=8, crop=crop)
    torch.testing.assert_close(result(case, "eager"), result(case, "advfast"), atol=1e-3, rtol=0)


def test_searches_agree():
    case = bench.search(CPU, queries=9, database=70, bits=16, k=100)
    assert torch.equal(result(case, "eager")[0].int(), result(case, "advfast")[0])


def test_frozen_models_agree():
    case = bench.freeze(CPU, model="test_resnet", batch=1, size=32)
    torch.testing.assert_close(result(case, "eager"), result(case, "advfast fp32"))


@pytest.mark.parametrize("method", METHODS)
def test_a_baseline_has_the_methods_losses_and_none_of_its_kernels(monkeypatch, method):
    monkeypatch.setattr("advfast.bench.training._precision", lambda tuned: "fp32")
    case = bench.step(CPU, method=method, recipe="fast", surrogate=colour_classifier(), batch=2)
    ours = result(case, "advfast")
    monkeypatch.delattr(Program, "run")
    monkeypatch.delattr(Kernel, "__call__")
    torch.testing.assert_close(result(case, "autocast"), ours, atol=0.02, rtol=0.02)


def test_the_papers_step_written_out_has_the_same_loss(monkeypatch):
    monkeypatch.setattr("advfast.bench.training._precision", lambda tuned: "fp32")
    model = replace(colour_classifier(30), mean=plain.MEAN, std=plain.STD)
    case = bench.step(CPU, surrogate=model, batch=2)
    torch.testing.assert_close(result(case, "autocast"), result(case, "advfast"), atol=1e-3, rtol=0)


def test_a_gpu_also_gets_cuda_graphs():
    assert list(compiled(torch.device("cuda"), print)) == ["compile", "reduce-overhead"]


def test_figures(monkeypatch):
    now = [0.0]

    def contender():
        kept = torch.ones(10_000_000)

        def work():
            now[0] += 0.25
            return kept.repeat(2)

        return work

    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    timing = bench.measure(bench.Case("toy", CPU, {"advfast": contender}, 10**9), seconds=1.1)
    assert (timing.seconds, timing.rounds, timing.gb_per_second) == (0.25, 5, 4)
    assert timing.call_bytes == pytest.approx(80e6, rel=0.1)
    assert timing.peak_bytes == pytest.approx(120e6, rel=0.1)


def test_an_unknown_contender_is_refused():
    with pytest.raises(InputError, match="no 'jax'"):
        bench.measure(bench.copy(CPU), "jax")
