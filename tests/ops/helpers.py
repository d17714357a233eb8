import torch
from torch.overrides import TorchFunctionMode


def _window(x):
    wide = x.new_full((x.shape[0], 4, 2 * x.shape[2] + 1, 2 * x.shape[3]), torch.nan)
    return wide[:, 1:, 1::2, ::2].copy_(x)


LAYOUTS = {
    "contiguous": lambda x: x.contiguous(),
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "window": _window,
    "transposed": lambda x: x.mT.contiguous().mT,
}


def value_and_grads(function, inputs, outer):
    inputs = [x.detach().requires_grad_() for x in inputs]
    value = function(*inputs)
    grads = torch.autograd.grad(value, inputs, outer.to(value))
    return [x.detach().double().cpu() for x in (value, *grads)]


def assert_matches(function, oracle, inputs, outer, *, atol, rtol=0.0):
    """Values and gradients agree with the oracle's, computed in float64 on the CPU."""
    with InclusiveClamp():
        expected = value_and_grads(oracle, [x.double().cpu() for x in inputs], outer)
    actual = value_and_grads(function, inputs, outer)
    torch.testing.assert_close(actual, expected, atol=atol, rtol=rtol)


class InclusiveClamp(TorchFunctionMode):
    """Pins the gradient of `clamp` on a bound to 1; it differs between torch versions."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func not in (torch.clamp, torch.Tensor.clamp):
            return func(*args, **(kwargs or {}))
        x, low, high = args
        return torch.where((x >= low) & (x <= high), x, func(x.detach(), low, high))
