"""Recorded and compiled steps against plain ones: CUDA graphs on a GPU, and else a tape."""

import itertools
import random

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd

from advfast.errors import InputError
from advfast.ops import sample_views
from advfast.settings.training import Length
from advfast.training import op_log
from advfast.training.loop import fit, stepper, updater
from advfast.training.method import Method, parameters_of, ramp
from advfast.training.stepper import RECORDED, GpuStepper
from tests.gpu.toys import CASES, DEVICE, network, plain, replaying

pytestmark = [pytest.mark.usefixtures("as_on_a_gpu"), pytest.mark.filterwarnings("error:the step")]
on_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
STEPS = RECORDED + 4


def weights(method):
    trained = [x for optimizer in method.optimizers for x in parameters_of(optimizer)]
    return torch.cat([x.detach().flatten() for x in trained])


def trained(make, steps_of, shares=tuple(step / STEPS for step in range(STEPS))):
    """The stepper, its losses, and the change in the weights."""
    torch.manual_seed(0)
    method, batch = make(DEVICE)
    for group in (group for optimizer in method.optimizers for group in optimizer.param_groups):
        group["eps"] = 1e-3  # or Adam makes a full step of a gradient that is only rounding
    advance, start = steps_of(method), weights(method)
    losses = [advance(batch(DEVICE), done) for done in shares]
    rows = torch.stack([torch.stack([*row.values()]) for row in losses])
    return advance, rows, weights(method) - start


def assert_trains_alike(make, steps_of, tolerance=2e-3, **options):
    _, expected, expected_change = trained(make, plain, **options)
    advance, losses, change = trained(make, steps_of, **options)
    torch.testing.assert_close(losses, expected, rtol=tolerance, atol=tolerance / 10)
    assert (change - expected_change).norm() <= 25 * tolerance * expected_change.norm() > 0
    return advance


class Walk(Method):
    """Its weights add up the rate, the progress, the batch and the views of every step."""

    def __init__(self, device, extra):
        self.weight = torch.zeros(4, device=device, requires_grad=True)
        self.optimizers = [torch.optim.SGD([self.weight], 1, fused=True)]
        self.extra, self.used, self.state = extra, 4, torch.ones((), device=device)

    def rate(self, done):
        return 2 - done

    def loss(self, batch, done):
        views = sample_views(self.used, device=batch.device).sum(1)
        slope = views + batch.sum() + ramp(done, 0.5, 0.8) + self.extra(self, done)
        return (self.weight[: self.used] * slope).sum()


def walk(extra=lambda method, done: 0, kind=Walk):
    return lambda device: (kind(device, extra), lambda device: torch.rand(3, device=device))


@pytest.mark.parametrize("name", CASES)
def test_replay_trains_as_plain_steps_do(name):
    assert assert_trains_alike(CASES[name], replaying).replayed


def test_each_replay_has_its_own_views_rate_progress_and_batch():
    assert assert_trains_alike(walk(), replaying, 1e-6).replayed


def test_a_new_phase_is_recorded_anew():
    class Growing(Walk):
        def phase(self, done):
            self.used = 2 if done < 0.5 else 4
            return self.used

    shares = [step / 20 for step in range(20)]
    assert assert_trains_alike(walk(kind=Growing), replaying, 1e-6, shares=shares).replayed


def test_a_batch_of_another_shape_is_not_copied_into_the_old_one():
    def make(device):
        sizes = itertools.chain([3] * (STEPS - 1), [1])
        return walk()(device)[0], lambda device: torch.rand(next(sizes), device=device)

    assert not assert_trains_alike(make, replaying, 1e-6).replayed


def _replaced(method, done):
    method.state = method.state + 1
    return method.state


def _counted(method, done):
    method.calls = getattr(method, "calls", 0) + 1
    return method.calls


FAULTS = {
    "branches": (lambda method, done: 1 if done > 0.7 else 0, "waits for"),
    "masks": (lambda method, done: method.state[method.state > 0].sum(), "waits for"),
    "uploads": (lambda method, done: method.state.new_tensor([1, 2]).sum(), "the host"),
    "draws": (lambda method, done: random.random() * 0, "random numbers on the host"),
    "counts": (_counted, "changes from step to step"),
    "replaces": (_replaced, "changes from step to step"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_step_that_a_graph_would_get_wrong_runs_plainly(name):
    extra, reason = FAULTS[name]
    with pytest.warns(UserWarning, match=reason):
        advance = assert_trains_alike(walk(extra), replaying, 1e-6)
    assert not advance.replayed


@pytest.mark.parametrize("name", ["cbla", "cbla-fast", "gap", "ttp", "regenet", "dcmh"])
def test_the_loss_compiles_to_one_graph_with_the_fused_ops(name):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    advance = assert_trains_alike(CASES[name], lambda m: GpuStepper(m, updater(m), None, backend))
    (graph,) = graphs
    assert advance.compiled
    if name.startswith("cbla"):
        views = "grid_sample" if "fast" in name else "sic_views"
        assert all(op in graph.code for op in ("smooth_project", views, "cosine_loss"))


def test_more_phases_than_dynamo_would_compile():
    class Restless(Walk):
        def phase(self, done):
            self.level = round(done * 50) // 5
            return self.level

    make, shares = walk(lambda m, _: m.level, Restless), [step / 50 for step in range(50)]
    compiling = lambda method: GpuStepper(method, updater(method), None, "eager")  # noqa: E731
    assert assert_trains_alike(make, compiling, 1e-6, shares=shares).compiled


def test_a_surrogate_that_cannot_be_compiled_is_still_replayed():
    class Opaque(nn.Module):
        @torch.compiler.disable
        def forward(self, x):
            return x * len(x) / len(x)

    def make(device):
        return CASES["cbla"](device, model=nn.Sequential(network(), Opaque()))

    with pytest.warns(UserWarning, match="not compiled"):
        advance = assert_trains_alike(make, lambda method: replaying(method, "eager"))
    assert advance.replayed
    assert not advance.compiled


class Slide(Walk):
    """It draws nothing, so a step that starts again is the same step."""

    def loss(self, batch, done):
        return (self.weight * (batch.sum() + done + self.extra(self, done))).sum()


def test_a_backward_pass_that_cannot_be_compiled_runs_plainly():
    def refuse(graph, inputs):
        raise NotImplementedError("no kernel for this")

    backend = aot_autograd(fw_compiler=lambda graph, inputs: graph, bw_compiler=refuse)
    with pytest.warns(UserWarning, match="not compiled.*no kernel for this"):
        advance = assert_trains_alike(walk(kind=Slide), lambda m: replaying(m, backend), 1e-6)
    assert advance.replayed
    assert not advance.compiled


@pytest.mark.parametrize("scaled", [False, True])
def test_a_failed_capture_leaves_plain_steps(scaled):
    def wait_in_capture(method, done):
        if method.optimizers[0].param_groups[0].get("capturable"):
            torch.cuda.synchronize()  # which ends a capture, and raises with no GPU too
        return 0

    def make(device):
        method, batch = walk(wait_in_capture, Walk if device.type == "cuda" else Slide)(device)
        method.scaler = torch.amp.GradScaler(device.type) if scaled else None
        return method, batch

    with pytest.warns(UserWarning, match="not replayed"):
        assert not assert_trains_alike(make, replaying, 1e-6).replayed


def test_a_torch_without_dispatch_modes_takes_plain_steps(monkeypatch):
    monkeypatch.setattr(op_log, "DispatchMode", object)
    with pytest.warns(UserWarning, match="does not show its ops"):
        assert not assert_trains_alike(walk(), replaying, 1e-6).replayed


def test_an_unknown_mode_is_refused(monkeypatch):
    monkeypatch.setenv("ADVFAST_STEP", "graphs")
    with pytest.raises(InputError, match="ADVFAST_STEP"):
        stepper(walk()(DEVICE)[0])


def test_fp16_skips_overflows_in_replay_and_then_learns():
    def make(device):
        method, batch = CASES["cbla"](device, torch.float16)
        method.scaler.load_state_dict(method.scaler.state_dict() | {"scale": 2.0**28})
        return method, batch

    for steps, moved in ((RECORDED + 2, False), (24, True)):
        advance, _, change = trained(make, replaying, [0.0] * steps)
        assert advance.replayed
        assert change.isfinite().all()
        assert change.any() == moved


def test_gradients_that_always_overflow_are_an_error():
    method, batch = walk(lambda method, done: (0 * method.weight.sum()).sqrt())(DEVICE)
    method.scaler = torch.amp.GradScaler(DEVICE.type)
    batches, length = itertools.repeat(batch(DEVICE)), Length(steps=40)
    with pytest.raises(FloatingPointError, match="overflow"):
        fit(method, batches, length, batch_size=3, samples=3, log=print, show_progress=False)


@on_gpu
@pytest.mark.parametrize("name", ["cbla", "cbla-fast", "m3d", "regenet-words"])
def test_inductor_within_a_cuda_graph(name):
    advance = assert_trains_alike(CASES[name], lambda m: replaying(m, "inductor"), 1e-2)
    assert advance.compiled
    assert advance.replayed


@on_gpu
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("steps_of", [plain, replaying])
def test_no_step_waits_for_the_gpu(name, steps_of):
    method, batch = CASES[name](DEVICE)
    advance = steps_of(method)
    for _ in range(STEPS):
        advance(batch(DEVICE), 0.5)
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = advance(batch(DEVICE), 0.5)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(loss.isfinite() for loss in losses.values())
