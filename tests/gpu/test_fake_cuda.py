"""Whole steps on fake CUDA tensors, which have devices, shapes and types but no values."""

import copy
from collections import defaultdict

import pytest
import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily

from advfast.data.pairs import Pairs
from advfast.ops.draws import host_random_state
from advfast.training import op_log
from advfast.training.loop import step, updater
from advfast.training.op_log import OpLog
from advfast.training.stepper import GpuStepper
from tests.gpu.toys import CASES, CPU, network

pytestmark = [pytest.mark.usefixtures("as_on_a_gpu"), pytest.mark.filterwarnings("error:the step")]
CUDA = torch.device("cuda", 0)


def backward(loss, inputs):
    """Autograd's own formulas in its own order. Its engine would ask the driver for streams."""
    nodes, stack = set(), [loss.grad_fn]
    while stack:
        if (node := stack.pop()) is not None and node not in nodes:
            nodes.add(node)
            stack += [earlier for earlier, _ in node.next_functions]
    grads = defaultdict(dict, {loss.grad_fn: {0: torch.ones_like(loss)}})
    with torch.no_grad():
        for node in sorted(nodes, key=lambda n: (hasattr(n, "variable"), -n._sequence_nr())):
            given = [grads[node].get(index) for index in range(len(node._input_metadata))]
            if hasattr(node, "variable"):
                if any(node.variable is x for x in inputs):
                    node.variable.grad = given[0]
                continue
            results = getattr(node, "apply", node)(*given)
            results = results if isinstance(results, tuple) else (results,)
            for (earlier, index), grad in zip(node.next_functions, results, strict=False):
                if earlier is not None and grad is not None:
                    form = earlier._input_metadata[index]
                    grad = grad.sum_to_size(form.shape).to(form.dtype)
                    grads[earlier][index] = grads[earlier].get(index, 0) + grad


@pytest.fixture
def on_fake_cuda(monkeypatch):
    """Makes a case on the CPU, and gives a copy whose every tensor is a fake on the GPU."""
    mode = FakeTensorMode()
    monkeypatch.setattr(op_log, "host_random_state", unset_fake_temporarily()(host_random_state))
    library = torch.library.Library("aten", "IMPL")  # these have no fake kernel, and no outputs
    for name in ("adam", "adamw", "sgd"):
        library.impl(f"_fused_{name}_.tensor_lr", lambda *_, **__: None, "Meta")

    def fake(x, memo):
        with mode:
            empty = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=CUDA)
            return nn.Parameter(empty, x.requires_grad) if isinstance(x, nn.Parameter) else empty

    def make(name):
        method, batch = CASES[name](CPU, torch.bfloat16)
        step(method, batch(CPU))  # so that its models are frozen
        with monkeypatch.context() as patch:
            for kind in (Tensor, nn.Parameter):
                patch.setattr(kind, "__deepcopy__", fake)
            patch.setattr(Pairs, "__deepcopy__", lambda self, memo: self, raising=False)
            method = copy.deepcopy(method)
        if name.startswith("regenet"):
            method.target.device = CUDA
        monkeypatch.setattr(Tensor, "backward", backward)
        # Or autocast would turn itself off.
        monkeypatch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda *_, **__: True)
        return mode, method, batch

    yield make
    library._destroy()


@pytest.mark.parametrize("name", CASES)
def test_a_step_stays_on_the_gpu_and_reads_nothing(on_fake_cuda, name):
    mode, method, batch = on_fake_cuda(name)
    with mode:
        advance, logs = GpuStepper(method, updater(method), None, None), []
        advance(batch(CUDA), 0.0)
        for _ in range(2):
            logs.append(OpLog(CUDA))
            losses = logs[-1].run(advance._step)
    assert logs[1].verdict(logs[0]) is None
    assert {loss.device for loss in losses.values()} == {CUDA}
    calls = {str(op.overloadpacket): inputs for op, inputs in logs[1].calls}
    assert {"aten.convolution_backward", "aten._fused_adamw_"} <= calls.keys()
    assert calls["aten.convolution"][0][2] is torch.bfloat16


@pytest.mark.parametrize("name", ["cbla", "m3d", "dcmh"])
def test_no_gradient_goes_through_a_padded_channels_last_pool(on_fake_cuda, monkeypatch, name):
    """Before torch 2.14 CUDA gets it wrong."""
    pooling = network().insert(3, nn.AvgPool2d(3, 1, 1))
    monkeypatch.setattr("tests.gpu.toys.network", lambda: pooling)
    mode, method, batch = on_fake_cuda(name)
    with mode:
        advance = GpuStepper(method, updater(method), None, None)
        (log := OpLog(CUDA)).run(lambda: advance(batch(CUDA), 0.0))
    pools = [(x[1][1], x[6:8]) for op, x in log.calls if "aten.avg_pool2d_backward" in str(op)]
    assert pools
    assert all(strides[1] > 1 or padding == ["0", "0"] for strides, padding in pools)


def test_the_log_sees_the_host(on_fake_cuda):
    mode, *_ = on_fake_cuda("pattern")
    with mode:
        x, count = torch.ones(3, device=CUDA), torch.zeros(())
        for work in (
            x.cpu,
            lambda: x * torch.rand(3).to(CUDA),
            lambda: x[torch.arange(2)],
            lambda: x * count.add_(1),
        ):
            (watch := OpLog(CUDA)).run(work)
            assert "the host" in watch.fault


@pytest.mark.parametrize("name", ["cbla", "cbla-fast"])
def test_the_loss_is_one_graph_on_the_gpu(on_fake_cuda, name):
    mode, method, batch = on_fake_cuda(name)
    devices = []

    def backend(graph, inputs):
        values = [node.meta.get("example_value") for node in graph.graph.nodes]
        devices.append({value.device for value in values if isinstance(value, Tensor)})
        return graph

    with mode:
        compiled = torch.compile(
            lambda *args: method.loss(*args), fullgraph=True, dynamic=False, backend=backend
        )
        compiled(batch(CUDA), torch.zeros((), device=CUDA))
    assert devices == [{CUDA}]
