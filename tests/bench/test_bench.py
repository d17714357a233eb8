"""The contenders of a case do the same work, and the figures are those of that work."""

import time
from dataclasses import replace
from functools import partial

import pytest
import torch

from advfast import bench
from advfast.bench import plain
from advfast.bench.case import compiled
from advfast.engine.program import Program
from advfast.errors import InputError
from advfast.ops.dispatch import Kernel
from advfast.report.timings import timing_table
from advfast.transfer.methods.registry import METHODS
from tests.toys import colour_classifier

CPU = torch.device("cpu")


def result(case, name):
    torch.manual_seed(0)
    return case.contenders[name]()()


@pytest.fixture
def quick_compiler(monkeypatch):
    """Traces as torch.compile does, but generates no code, and refuses a broken graph."""
    torch.compiler.reset()
    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **_: real(f, backend="eager", fullgraph=True))


@pytest.fixture
def fp32(monkeypatch):
    monkeypatch.setattr("advfast.native.extension.has_bf16", lambda: False)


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
    for name in case.contenders:
        assert result(case, name)[0].tolist() == result(case, "advfast")[0].tolist()


def test_frozen_models_agree():
    case = bench.freeze(CPU, model="test_resnet", batch=1, size=32)
    torch.testing.assert_close(result(case, "eager"), result(case, "advfast fp32"))


def test_a_network_with_bf16_weights_gives_bf16s_outputs():
    model, x = torch.nn.Conv2d(3, 4, 3), torch.rand(2, 3, 5, 5)
    expected = model(x).bfloat16()
    found = plain.network(model, plain.Form(torch.bfloat16, True, cast=True))(x)
    torch.testing.assert_close(found, expected, atol=0.02, rtol=0)


def test_mims_agree(fp32):
    case = bench.iterative(CPU, model=colour_classifier(), batch=2, iterations=2)
    ours = result(case, "advfast")
    for name in {"eager", "autocast", "torchattacks"} & case.contenders.keys():
        torch.testing.assert_close(result(case, name), ours)


@pytest.mark.parametrize("method", ["logit", "cfm", "s4st"])
def test_stronger_attacks_agree(fp32, method):
    case = bench.iterative(CPU, method=method, model=colour_classifier(), batch=2, iterations=2)
    # S4ST's colour changes have corners where a pixel is clipped or two channels tie, as 8-bit
    # images' do. tests/transfer/test_iterative.py compares the two away from those.
    most = 0.03 if method == "s4st" else 0.001
    assert ((result(case, "eager") - result(case, "advfast")).abs() > 1e-5).float().mean() < most


def test_generators_agree(quick_compiler):
    case = bench.generate(CPU, batch=1, size=16)
    ours = result(case, "advfast").int()
    assert all((result(case, name) - ours).abs().max() <= 1 for name in ("eager", "compile fp32"))


def test_regenets_steps_agree(fp32):
    case = bench.regenet_step(CPU, model="test_resnet", batch=2, size=32)
    torch.testing.assert_close(result(case, "eager"), result(case, "advfast"), atol=1e-3, rtol=1e-3)


def test_regenets_queries_keep_the_budget_of_pgds():
    case = bench.regenet_queries(CPU, model="test_resnet", batch=2, size=32)
    (stepped,) = result(case, "1 PGD step")
    assert 0 < (result(case, "inferred labels") - stepped).abs().max() < 16.5 / 255


@pytest.mark.parametrize("method", METHODS)
def test_a_baseline_has_the_methods_losses_and_none_of_its_kernels(monkeypatch, fp32, method):
    case = bench.step(CPU, method=method, recipe="fast", surrogate=colour_classifier(), batch=2)
    ours = result(case, "advfast")
    monkeypatch.delattr(Program, "run")
    monkeypatch.delattr(Kernel, "__call__")
    torch.testing.assert_close(result(case, "autocast"), ours, atol=0.02, rtol=0.02)


def test_the_papers_step_written_out_has_the_same_loss(fp32):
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
    timing = bench.measure(bench.Case("toy", CPU, {"advfast": contender}, 10**9), seconds=1.2)
    assert (timing.seconds, timing.rounds, timing.gb_per_second) == (0.25, 6, 4)
    assert timing.call_bytes == pytest.approx(80e6, rel=0.1)
    assert timing.peak_bytes == pytest.approx(120e6, rel=0.1)


def test_contenders_take_turns():
    calls = []
    contenders = {name: lambda name=name: partial(calls.append, name) for name in "ab"}
    bench.alternate(bench.Case("toy", CPU, contenders), ["a", "b"], seconds=0)
    assert "".join(calls) == "aabb" + "ababab"


@pytest.mark.slow
def test_each_process_has_a_figure_and_the_table_their_range():
    make = partial(bench.cosine_loss, "cpu", batch=2, classes=3)
    timings, failures = bench.compare(make, ["advfast", "eager"], seconds=0, processes=2)
    assert not failures
    assert [(len(t.by_process), t.rounds) for t in timings] == [(2, 6), (2, 6)]
    timings = [replace(t, by_process=x) for t, x in zip(timings, ([1, 2], [6, 4]), strict=True)]
    assert "2.00–6.00" in timing_table(timings).text()


def test_an_unknown_contender_is_refused():
    with pytest.raises(InputError, match="no 'jax'"):
        bench.measure(bench.copy(CPU), "jax")
