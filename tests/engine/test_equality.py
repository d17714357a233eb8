"""`freeze` against the module itself, over sequences of calls to models with bad habits."""

import copy
import gc
import random
import threading
import weakref
from functools import partial
from types import MethodType, SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from advfast import freeze
from advfast.engine.region import Region
from tests.toys import with_statistics

SETTINGS = {"gain": 1.0}
OFFSET = 0.0


def stage(inputs=16):
    return nn.Sequential(nn.Conv2d(inputs, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(True))


class Block(nn.Module):
    """Its `forward` is one of the habits below."""

    def __init__(self, habit):
        super().__init__()
        self.body, self.mix, self.habit = stage(), nn.Conv2d(16, 16, 1), habit
        self.calls, self.seen, self.draws = 0, [], np.random.default_rng(0)
        self.options = SimpleNamespace(scale=1.0)
        self.register_buffer("total", torch.zeros(()))
        if habit is reads_a_hooked_feature:
            self.body[1].register_forward_hook(self.keep)

    def keep(self, module, args, output):
        self.feature = output.clone()

    def forward(self, x):
        return self.habit(self, x)


PURE, IMPURE = [], []


def pure(habit):
    PURE.append(habit)
    return habit


def impure(habit):
    IMPURE.append(habit)
    return habit


@pure
def is_residual(self, x):
    out = self.mix(self.body(x))
    out += x
    return F.relu(out)


@pure
def reads_settings(self, x):
    return self.body(x) * self.options.scale * SETTINGS["gain"] + OFFSET


@pure
def reshapes(self, x):
    n, c, h, w = x.shape
    y = self.body(x).view(n, c, h * w)
    return (y * y.softmax(-1) * int(h / 2)).view(n, -1, h, w)


@pure
def calls_functions(self, x):
    y = F.conv2d(x, self.mix.weight.flip(0), self.mix.bias) + F.conv2d(x, weight=self.mix.weight)
    return sum(layer(y) for layer in (self.body[:2], self.mix))


@pure
def passes_grad_mode_on(self, x):
    return self.body(x) + torch.is_grad_enabled()


@pure
def writes_into_a_result(self, x):
    y = self.body(x).clone()
    alias = y
    y[:, :2] = 0
    alias *= 2
    return y


@pure
def branches_on_a_size(self, x):
    for _ in range(x.shape[2] // 4):
        x = self.mix(x)
    return self.body(x if x.size(3) > 5 else -x).reshape(*x.shape[:2], -1, x.size(3))


@pure
def branches_on_a_results_type(self, x):
    y = self.body(x) + 1
    return y[0] if isinstance(y, list) else y


@pure
def branches_on_the_batch(self, x):
    return self.body(x if x.size(0) == 2 else -x)


@impure
def branches_on_a_value(self, x):
    return self.body(x if x[0, 0, 0, 0] > 0.1 else -x)


@impure
def reads_a_hooked_feature(self, x):
    return self.body(x) + self.feature


@impure
def counts_calls(self, x):
    self.calls += 1
    return self.body(x) * (1 + self.calls % 3)


@impure
def appends(self, x):
    self.seen.append(0)
    return self.body(x) * (1 + len(self.seen) % 2)


@impure
def counts_in_a_buffer(self, x):
    return self.body(x) + self.total.add_(0.1)


@impure
def has_its_own_generator(self, x):
    return self.body(x.flip(3) if self.draws.random() < 0.5 else x)


@impure
def draws_in_python(self, x):
    return self.body(x) * random.choice([1, 2])


@impure
def draws_in_torch(self, x):
    y = self.body(x)
    return y + 0.1 * torch.randn_like(y)


@impure
def branches_on_grad_mode(self, x):
    return self.body(x if torch.is_grad_enabled() else x.round())


@impure
def branches_on_requires_grad(self, x):
    return self.body(x if x.requires_grad else -x)


@impure
def branches_on_a_sizes_type(self, x):
    return self.body(x if isinstance(x.size(0), int) else -x)


@impure
def branches_on_a_dtype(self, x):
    return self.body(x if x.dtype is torch.float32 else -x)


@impure
def branches_on_text(self, x):
    return self.body(x) * {"1": 2}.get(f"{x.size(0)}", 1)


@impure
def branches_on_hasattr(self, x):
    return self.body(x if hasattr(x.size(0), "view") else -x)


@impure
def sets_data(self, x):
    y = self.mix(x)
    y.data = y.data.clamp(-0.1, 0.1)
    return y


@impure
def catches_an_error(self, x):
    try:
        x = x + x.view(2, -1).mean()
    except RuntimeError:
        x = -x
    return self.body(x)


@impure
def writes_through_a_view(self, x):
    y = self.mix(x)
    y.flatten(1)[:, ::2] = 0
    return y


@impure
def sets_its_childs_weights(self, x):
    self.mix.weight.data.mul_(-1)
    return self.mix(x)


@impure
def checkpoints(self, x):
    return checkpoint(self.body, x, use_reentrant=False)


def network(habits, seed=0):
    torch.manual_seed(seed)
    head = nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(64, 5)
    return with_statistics(nn.Sequential(stage(3), *map(Block, habits), *head)).eval()


def outcome(model, x, mode, seed):
    random.seed(seed), torch.manual_seed(seed)
    if mode != "gradient":
        with {"no_grad": torch.no_grad, "inference": torch.inference_mode}[mode]():
            return [model(x.clone())]
    x = x.clone().requires_grad_()
    y = model(x)
    return [y, *torch.autograd.grad(y.square().sum(), x)]


def assert_same(frozen, model, x, mode="gradient", seed=0):
    for actual, expected in zip(*(outcome(m, x, mode, seed) for m in (frozen, model)), strict=True):
        assert actual.shape == expected.shape
        assert (actual - expected).norm() <= 2e-3 * expected.norm()


def change(draw, models, habits, monkeypatch):
    """One of the things that users do between calls, to both models."""
    kind, value, fresh = draw.randrange(9), draw.uniform(0.5, 2), network(habits, draw.randrange(9))
    monkeypatch.setitem(*((SETTINGS, "gain") if kind % 2 else (globals(), "OFFSET")), value)
    for model in models:
        block, conv = model.get_submodule("1"), model.get_submodule("0.0")
        if kind == 0:
            model.load_state_dict(fresh.state_dict())
        elif kind == 1:
            conv.weight.data[3, 1] += value
        elif kind == 2:
            conv.weight.data = value * conv.weight.data
        elif kind == 3:
            block.body[1].running_mean.numpy()[5] += value
        elif kind == 4:
            block.options.scale = value
        elif kind == 5:
            block.body[2] = nn.Tanh()
        elif kind == 6:
            block.body[1].eps = value
        elif kind == 7:
            conv.register_forward_hook(lambda module, args, output: output * value)


@pytest.mark.parametrize("seed", range(2 * len(PURE + IMPURE)))
def test_any_sequence_of_calls(seed, monkeypatch):
    draw, every = random.Random(seed), PURE + IMPURE
    habits = [every[seed % len(every)], *draw.choices(PURE, k=draw.randrange(2))]
    habits += draw.choices(every, k=seed % 3 == 0)
    model = network(habits).requires_grad_(False)
    frozen = freeze(model)
    for step in range(8):
        if step and draw.random() < 0.4:
            change(draw, (frozen, model), habits, monkeypatch)
        x = torch.randn(draw.randint(1, 3), 3, draw.randint(4, 9), draw.choice([5, 7]))
        assert_same(frozen, model, x, draw.choice(["gradient", "no_grad", "inference"]), step)


@pytest.mark.parametrize("habit", PURE + IMPURE)
def test_it_says_what_it_accelerated_and_why_not_the_rest(habit):
    frozen = freeze(network([habit]))
    frozen(torch.rand(2, 3, 6, 6))
    decisions = frozen.explain()
    if habit in PURE:
        assert list(decisions) == [""]
        assert decisions[""].accelerated
    else:
        assert [decisions[name].accelerated for name in ("", "0", "1")] == [False, True, False]


def test_an_input_is_changed_once_even_if_the_batch_takes_another_branch():
    def habit(self, x):
        x *= 2
        return self.body(x if x.size(0) == 2 else -x)

    model, x = Block(habit).eval(), torch.randn(3, 16, 6, 6)
    assert_same(freeze(model), model, x, "no_grad")


def test_a_reason_names_the_place():
    frozen = freeze(network([counts_calls]))
    frozen(torch.rand(2, 3, 6, 6))
    line = counts_calls.__code__.co_firstlineno + 2
    assert frozen.explain()["1"].detail == f"it sets Block.calls (counts_calls, line {line})"
    assert frozen.explain()["1.body"].accelerated
    assert frozen.explain()["[2:5]"].accelerated


class Runner:
    def __init__(self, net):
        self.net = net

    def __call__(self, x):
        return self.net(x)


class Linked(nn.Module):
    def forward(self, x):
        return self.run(x)


class ByGlobal(nn.Module):
    def forward(self, x):
        return run_the_global(x)


def run_the_global(x):
    return GLOBAL_NET(x)  # noqa: F821


def link(model, how):
    net = model.net
    layers, runner, forward = list(net), Runner(net), net.forward

    def recursive(x, index=0):
        return x if index == len(layers) else recursive(layers[index](x), index + 1)

    return {
        "closure": lambda x: model.net(x),
        "default": lambda x, net=net: net(x),
        "keyword": lambda x, *, net=net: net(x),
        "list": recursive,
        "object": lambda x: runner(x),
        "bound": lambda x: forward(x),
        "method": MethodType(lambda self, x: net(x), model),
        "partial": partial(lambda f, x: f(x), lambda x: net(x)),
        "weak": partial(lambda reference, x: reference()(x), weakref.ref(net)),
        "global": lambda x: run_the_global(x),
        "class": None,
    }[how]


@pytest.mark.parametrize(
    "how",
    [
        "closure", "default", "keyword", "list", "object", "bound", "method", "partial", "weak",
        "global", "class",
    ],
)  # fmt: skip
def test_no_function_reaches_the_users_model(how, monkeypatch):
    model, x = (ByGlobal if how == "class" else Linked)(), torch.randn(3, 3, 5, 5)
    model.net = stage(3)
    model.run, before = link(model, how), copy.deepcopy(model.net).eval()
    monkeypatch.setitem(globals(), "GLOBAL_NET", model.net)
    frozen = freeze(model)
    twin, other = copy.deepcopy(frozen), stage(3).eval()
    twin.net.load_state_dict(other.state_dict())
    assert_same(frozen, before, x)
    assert_same(twin, other, x)
    torch.testing.assert_close(model.net.state_dict(), before.state_dict())
    assert model.net.training


class Recorder:
    def __init__(self, model):
        self.model, self.outputs = model, []

    def __call__(self, module, args, output):
        self.outputs.append(output)


@pytest.mark.parametrize("form", ["object", "method", "closure", "partial"])
def test_the_users_hooks_record_each_call_once(form):
    model, batches = network([is_residual]), torch.randn(3, 2, 3, 6, 6)
    recorder = Recorder(model)
    hooks = {
        "object": recorder,
        "method": recorder.__call__,
        "closure": lambda *args: recorder(*args),
        "partial": partial(lambda outputs, *args: outputs.append(args[2]), recorder.outputs),
    }
    model[0].register_forward_hook(hooks[form])
    frozen = freeze(model)
    for x in batches:
        frozen(x)
    torch.testing.assert_close(recorder.outputs, [model[0].forward(x) for x in batches])


def test_what_cannot_be_copied_is_shared_or_detached():
    model, x = network([is_residual]), torch.randn(2, 3, 6, 6)
    model.lock, model.library = threading.Lock(), np
    model.features = {"last": [model(x)]}
    frozen = freeze(model)
    assert frozen.lock is model.lock
    assert_same(frozen, model, x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("form", ["script", "trace", "export", "parallel", "frozen"])
def test_other_forms_of_a_model(form):
    model, x = nn.Sequential(stage(3), stage()).eval(), torch.randn(2, 3, 6, 6)
    wrapped = {
        "script": lambda: torch.jit.script(model),
        "trace": lambda: torch.jit.trace(model, x),
        "export": lambda: torch.export.export(model, (x,)).module(),
        "parallel": lambda: nn.DataParallel(model).cpu(),
        "frozen": lambda: freeze(model),
    }[form]()
    for frozen in (freeze(wrapped), freeze(nn.Sequential(wrapped))):
        assert_same(frozen, model, x)
        assert not any(weight.requires_grad for weight in frozen.parameters())
        assert frozen.to("cpu").state_dict().keys()


def test_outputs_and_gradients_can_be_viewed():
    class Features(nn.ModuleList):
        def forward(self, x):
            return {"maps": [self[0](x)], "tokens": self[1](x).flatten(2).transpose(1, 2)}

    model, x = Features([stage(3), stage(3)]).eval(), torch.randn(2, 3, 6, 6, requires_grad=True)
    frozen = freeze(model)
    actual, expected = frozen(x), model(x)
    assert frozen.explain()[""].accelerated
    torch.testing.assert_close(actual, expected, check_stride=True)
    assert torch.autograd.grad(actual["maps"][0].sum(), x)[0].view(2, -1).any()


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_first_call_may_be_checkpointed(reentrant):
    model, x = network([is_residual]), torch.randn(2, 3, 6, 6)
    frozen, grads = freeze(model), []
    for run in (partial(checkpoint, frozen, use_reentrant=reentrant), model):
        run(leaf := x.clone().requires_grad_()).square().sum().backward()
        grads.append(leaf.grad)
    torch.testing.assert_close(*grads)
    assert frozen.explain()[""].accelerated


def test_all_of_it_within_inference_mode():
    with torch.inference_mode():
        model, x = network([is_residual]), torch.randn(2, 3, 6, 6)
        frozen = freeze(model)
        torch.testing.assert_close(frozen(x), model(x))
    assert frozen.explain()[""].accelerated
    assert outcome(frozen, x, "gradient", 0)[1].any()


def test_a_shared_layer_is_renewed_in_every_graph():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = stage(3)
            self.second = nn.Sequential(self.first[0], nn.Tanh())

        def forward(self, x):
            return self.first(x) + self.second(x) if len(x) else x

    model, x = Twice().eval(), torch.randn(2, 3, 6, 6)
    frozen = freeze(model)
    for _ in range(2):
        assert_same(frozen, model, x)
        for each in (frozen, model):
            each.first[0].weight.data.neg_()


def test_weights_load_through_a_parent_too():
    parent, other = (nn.ModuleDict({"net": network([is_residual], seed)}) for seed in (0, 1))
    parent["net"], x = freeze(parent["net"]), torch.randn(2, 3, 6, 6)
    parent["net"](x)
    assert parent.state_dict().keys() == other.state_dict().keys()
    parent.load_state_dict(other.state_dict())
    assert_same(parent["net"], other["net"], x)


@pytest.mark.parametrize("habit", [is_residual, counts_calls, draws_in_torch])
def test_deleting_it_frees_it_without_the_collector(habit):
    def alive():
        return {id(x) for x in gc.get_objects() if type(x) in (Region, nn.Conv2d)}

    model = network([habit])
    gc.collect(0)
    gc.disable()
    try:
        before, frozen = alive(), freeze(model)
        outcome(frozen, torch.randn(2, 3, 6, 6), "gradient", 0)
        assert alive() - before
        del frozen
        assert not alive() - before
    finally:
        gc.enable()
