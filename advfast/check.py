"""Each kernel against its reference, on the user's own device."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from advfast.engine.frozen import Frozen, freeze
from advfast.engine.fused import fused
from advfast.ops import cosine_loss, projected_step, sample_views, sic_views, smooth_project
from advfast.ops.precision import ieee_fp32
from advfast.retrieval import HammingIndex
from advfast.training.hardware import pick_dtype
from advfast.training.loop import seeded

_CPU = torch.device("cpu")


class Outcome(NamedTuple):
    name: str
    passed: bool
    note: str  # the relative error, or what was raised


def check_kernels(device: torch.device) -> Iterator[Outcome]:
    """Goes on past a failure. Every reference runs on the CPU, the ops' in float64."""
    for name, (error_on, limit) in _CHECKS.items():
        try:
            with seeded(0, _CPU):
                error = error_on(device)
            yield Outcome(name, error <= limit, f"error {error:.1e}, limit {limit:.0e}")
        except Exception as raised:  # a compiler or a driver may raise anything
            yield Outcome(name, False, " ".join(f"{type(raised).__name__}: {raised}".split())[:300])


def _error(actual: list[Tensor], expected: list[Tensor], quantiles: list[float]) -> float:
    """The worst of these quantiles of the errors, as a share of the largest value. NaN stays."""
    errors = [
        (a.cpu().double() - b).abs().quantile(quantile) / b.abs().max()
        for a, b, quantile in zip(actual, expected, quantiles, strict=True)
    ]
    return torch.stack(errors).max().item()


def _op_error(op: Callable[..., Tensor], inputs: list[Tensor], device: torch.device) -> float:
    """Of the result, and of the first input's gradient."""

    def results(x: Tensor, *rest: Tensor) -> list[Tensor]:
        value = op(x.requires_grad_(), *(other.to(x.device) for other in rest))
        outer = torch.rand(value.shape, generator=torch.Generator().manual_seed(0))
        outer = torch.empty_like(value).copy_(outer.bfloat16())  # exact in every type
        return [value.detach(), *torch.autograd.grad(value, x, outer)]

    first, *rest = inputs
    actual, expected = (results(x, *rest) for x in (first.to(device, copy=True), first.double()))
    return _error(actual, expected, [1, 0.999])  # rounding puts a few pixels across a kink


def _images(side: int, packed: bool) -> Tensor:
    layout = torch.channels_last if packed else torch.contiguous_format
    return torch.rand(4, 3, side, side).contiguous(memory_format=layout)


def _smooth_project(side: int, packed: bool, device: torch.device) -> float:
    op = partial(smooth_project, eps=0.2, smooth="delta" if packed else "image")
    return _op_error(op, [_images(side, packed), _images(side, packed)], device)


def _sic_views(side: int, dtype: torch.dtype, device: torch.device) -> float:
    def op(x: Tensor, params: Tensor) -> Tensor:
        kind = torch.float64 if x.dtype is torch.float64 else dtype
        return sic_views(x, params, mean=[0.5, 0.4, 0.3], std=[0.2, 0.3, 0.4], dtype=kind)

    params = torch.cat([sample_views(2, strength=1), sample_views(2, strength=1, crop=0.3)])
    params[:, 0], params[:, 6] = torch.arange(4) % 2, torch.arange(4)  # flips and every turn
    return _op_error(op, [_images(side, dtype is not torch.float32), params], device)


def _cosine_loss(device: torch.device) -> float:
    op = partial(cosine_loss, reduction="none")
    return _op_error(op, [torch.randn(7, 1500), torch.randint(1500, (7,))], device)


def _projected_step(norm: str, eps: float, device: torch.device) -> float:
    def result(x: Tensor, grad: Tensor, clean: Tensor, last: Tensor) -> list[Tensor]:
        return [projected_step(x, grad, clean, eps, eps, previous=last, momentum=0.25, norm=norm)]

    inputs = torch.rand(4, 3, 3, 45, 45) - torch.tensor([0, 0.5, 0, 0]).view(4, 1, 1, 1, 1)
    return _error(result(*inputs.to(device)), result(*inputs.double()), [1])


class _Layers(nn.Module):
    """Every kind of layer that `freeze` fuses, with both of Winograd's tiles."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 5, 2, 2), nn.BatchNorm2d(16), nn.ReLU())
        self.branch = nn.Sequential(nn.ReflectionPad2d(1), nn.Conv2d(16, 16, 3))
        self.average = nn.AvgPool2d(3, 1, 1)
        self.down = nn.Sequential(nn.BatchNorm2d(32), nn.MaxPool2d(2), nn.Conv2d(32, 16, 3))
        self.head = nn.Sequential(nn.ConvTranspose2d(16, 4, 3, 2), nn.Flatten(2), nn.Linear(289, 7))

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        return self.head(self.down(torch.cat([x + self.branch(x), self.average(x)], 1)))


def _network_error(training: bool, dtype: torch.dtype, device: torch.device) -> float:
    """Of the output, the input's gradient and, in training, the weights'. In relative norm."""

    def results(run: Callable[[Tensor], Tensor], network: nn.Module, x: Tensor) -> list[Tensor]:
        y = run(x.requires_grad_())
        weights = [weight for weight in network.parameters() if training]
        first, *rest = torch.autograd.grad(y.square().sum(), [x, *weights])
        return [y, first, *([torch.cat([grad.flatten() for grad in rest])] if rest else [])]

    network, x = _Layers().train(training), torch.randn(3, 3, 40, 40)
    exact = copy.deepcopy(network).double()
    expected = results(exact, exact, x.double())
    network.to(device)
    run = partial(fused, network) if training else freeze(network, dtype=dtype)
    with ieee_fp32():
        actual = results(run, network, x.to(device))
    if isinstance(run, Frozen) and not (whole := run.explain()[""]).accelerated:
        raise RuntimeError(f"freeze fell back to torch, since {whole.detail}")
    pairs = zip(actual, expected, strict=True)
    return torch.stack([(a.cpu() - b).norm() / b.norm() for a, b in pairs]).max().item()


def _narrow_network_error(device: torch.device) -> float:
    """In the type that attacks take on this device."""
    return _network_error(False, pick_dtype(device), device)


def _hamming(device: torch.device) -> float:
    """Distances, search and average precision, against a sort."""
    queries, codes = (torch.randn(count, 40).sign() for count in (9, 2500))
    wanted, labels = (torch.randint(5, (len(x),)) for x in (queries, codes))
    distances = (40 - queries @ codes.T) / 2
    order = distances.argsort(dim=1, stable=True)
    hits = (labels[order] == wanted[:, None]).double()
    precisions = (hits * hits.cumsum(1) / torch.arange(1, len(codes) + 1)).sum(1) / hits.sum(1)

    index, queries = HammingIndex(codes.to(device), labels=labels.to(device)), queries.to(device)
    found = [index.distances(queries), index.search(queries, 100)[1]]
    scores = index.average_precision(queries, wanted.to(device))
    return _error([*found, scores], [distances, order[:, :100], precisions], [1, 1, 1])


_CHECKS: dict[str, tuple[Callable[[Any], float], float]] = {
    "smooth_project": (partial(_smooth_project, 45, False), 1e-5),
    "smooth_project, channels-last": (partial(_smooth_project, 48, True), 1e-5),
    "sic_views": (partial(_sic_views, 45, torch.float32), 1e-4),
    "sic_views, channels-last bf16": (partial(_sic_views, 48, torch.bfloat16), 1e-2),
    "cosine_loss": (_cosine_loss, 1e-5),
    "projected_step, L∞": (partial(_projected_step, "linf", 0.3), 1e-5),
    "projected_step, L2": (partial(_projected_step, "l2", 5.0), 1e-5),
    "freeze's layers, fp32": (partial(_network_error, False, torch.float32), 5e-3),
    "freeze's layers, automatic precision": (_narrow_network_error, 0.2),
    "layers in training": (partial(_network_error, True, torch.float32), 5e-3),
    "Hamming search and MAP": (_hamming, 1e-6),
}
