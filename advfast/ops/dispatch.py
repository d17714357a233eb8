"""Chooses an op's backend, and registers its kernels with torch."""

import importlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from advfast.errors import InputError
from advfast.native import extension
from advfast.torch_internals import ops_are_watched
from advfast.triton_probe import TRITON_INSTALLED, why_no_triton

BACKENDS = ("reference", "cpp", "triton")

_LIBRARY = torch.library.Library("advfast", "FRAGMENT")
_forced: str | None = None


def backend_for(tensor: Tensor) -> str:
    """The backend that an op uses for this tensor."""
    if tensor.dtype is torch.float64 or _forced == "reference":
        return "reference"
    if tensor.is_cpu:
        return _forced or "cpp"
    return "triton" if tensor.is_cuda and _triton_works() else "reference"


def _triton_works() -> bool:
    # torch.compile cannot trace the probe, and itself needs all that the probe looks for.
    return TRITON_INSTALLED if torch.compiler.is_compiling() else not why_no_triton()


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Force a backend, to test or compare it. Triton takes CPU tensors only in its interpreter."""
    global _forced
    if name not in BACKENDS:
        raise InputError(f"backend must be one of {', '.join(BACKENDS)}, not {name!r}")
    before, _forced = _forced, name
    try:
        yield
    finally:
        _forced = before


def untraced(args: Sequence[Any]) -> bool:
    """Whether nothing watches this call, so that it may skip the dispatcher's cost."""
    if torch.compiler.is_compiling() or ops_are_watched():
        return False
    for arg in args:
        if type(arg) not in (Tensor, torch.nn.Parameter) and isinstance(arg, Tensor):
            return False
    return True


def refuse_second_derivative(name: str) -> None:
    """For the start of a backward pass that autograd cannot see into."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            f"{name} has no second derivative on its fused kernels: call it in"
            ' float64 or under advfast.ops.use_backend("reference")'
        )


class Kernel:
    """`torch.ops.advfast.<name>`, run by C++ on the CPU and by Triton on CUDA.

    `allocate` checks the arguments and returns the empty outputs, so it is also the fake kernel.
    `cpp` and the function of the same name in `advfast.kernels` take the arguments, then the
    outputs.
    """

    def __init__(self, schema: str, allocate: Callable[..., Any], cpp: Callable[..., None]) -> None:
        self.name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        self.allocate, self.cpp = allocate, cpp
        self.op = getattr(torch.ops.advfast, self.name).default
        for key in ("CPU", "CUDA"):
            _LIBRARY.impl(self.name, self.launch, key)
        torch.library.register_fake(self.op, allocate, lib=_LIBRARY)
        self.direct: Callable[..., Any] = self.launch

    def launch(self, *args: Any) -> Any:
        result = self.allocate(*args)
        outputs = result if type(result) is tuple else (result,)
        if args[0].is_cpu and _forced != "triton":
            if outputs[0].nbytes > 1 << 22:
                for output in outputs:
                    extension.use_huge_pages(output.data_ptr(), output.nbytes)
            self.cpp(*args, *outputs)
        else:
            module = f"advfast.kernels.{self.name.removesuffix('_backward')}"
            with torch.cuda.device_of(args[0]):
                getattr(importlib.import_module(module), self.name)(*args, *outputs)
        return result

    def differentiate(self, save: Callable[..., None], backward: Callable[..., Any]) -> None:
        """Give a gradient to the first of two outputs; the second only serves that gradient.

        Takes `save(ctx, inputs, second_output)` and `backward(ctx, grad)`.
        """

        def checked_backward(ctx: Any, grad: Tensor, _: None = None) -> Any:
            refuse_second_derivative(self.name)
            return backward(ctx, grad)

        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
            ctx.mark_non_differentiable(output[1])
            save(ctx, inputs, output[1])

        def forward(ctx: Any, *args: Any) -> Tensor:
            result, extra = self.launch(*args)
            save(ctx, args, extra)
            return result

        torch.library.register_autograd(
            self.op, checked_backward, setup_context=setup_context, lib=_LIBRARY
        )
        methods = {"forward": staticmethod(forward), "backward": staticmethod(checked_backward)}
        function: Any = type(self.name, (torch.autograd.Function,), methods)
        # The base class's, without a Python wrapper that only serves torch.func.
        self.direct = super(torch.autograd.Function, function).apply  # type: ignore[misc]

    def __call__(self, *args: Any) -> Tensor:
        """The first output."""
        if untraced(args):
            return self.direct(*args)
        result = self.op(*args)
        return result[0] if isinstance(result, tuple) else result


def strided(tensor: Tensor) -> tuple[int, bool, tuple[int, ...]]:
    """A batch of images as the extension takes it."""
    return tensor.data_ptr(), tensor.dtype is torch.bfloat16, tensor.stride()
