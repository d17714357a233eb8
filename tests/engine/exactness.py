"""Comparing outputs and gradients with those in float64."""

import torch

from advfast.ops.precision import autocast

CPU = torch.device("cpu")


def results(function, x, weights=()):
    """The outputs, and the gradients of a fixed random sum of them."""
    x = x.clone().requires_grad_()
    outputs, generator = function(x), torch.Generator().manual_seed(0)
    loss = sum((y * torch.randn(y.shape, generator=generator)).sum() for y in outputs)
    grads = torch.autograd.grad(loss, [x, *weights], materialize_grads=True)
    return [*outputs, grads[0], *([torch.cat([g.flatten() for g in grads[1:]])] if weights else [])]


def assert_as_exact(actual, plain, exact, dtype):
    """As near to float64 as torch's own result in this precision, within a small factor."""
    floor = 2e-5 if dtype is torch.float32 else 0.05
    for ours, theirs, truth in zip(actual, plain, exact, strict=True):
        assert ours.shape == truth.shape
        assert (ours - truth).norm() <= 3 * (theirs - truth).norm() + floor * truth.norm()


def under(dtype, function):
    def call(x):
        with autocast(CPU, dtype):
            return function(x)

    return call
