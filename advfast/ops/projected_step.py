"""One step of PGD or APGD: ascent, momentum and both projections."""

import torch
from torch import Tensor

from advfast.errors import InputError
from advfast.native import extension
from advfast.ops.checks import check_tensor, widened
from advfast.ops.dispatch import Kernel, backend_for

NORMS = ("linf", "l2")
_MAX_VALUES = 2**30  # in one image, so that the GPU's offsets fit in 32 bits


def projected_step(
    images: Tensor,
    grad: Tensor,
    clean: Tensor,
    eps: float,
    step: float | Tensor,
    *,
    previous: Tensor | None = None,
    momentum: float | Tensor = 0.0,
    norm: str = "linf",
) -> Tensor:
    """The next iterate of APGD (Croce and Hein 2020), or with no momentum that of PGD.

        z = P(images + step · direction)
        result = P(z + momentum · (2 · images - previous - z))

    P projects to within `eps` of `clean`, and clips to [0, 1]. The direction is the sign of `grad`
    for "linf", and `grad` over its norm for "l2"; a NaN in it, or for "l2" an infinity, counts as
    0. The tensors are (N, ...), and `step` and `momentum` numbers or (N,). It has no gradient.
    """
    if images.dim() < 2 or not images.is_floating_point():
        raise InputError(f"images must be (N, ...) floats, not {images.dtype} {images.shape}")
    x = widened(images.detach())
    packed = x.dim() == 4 and x.stride(1) == 1

    def rows(name: str, tensor: Tensor) -> Tensor:
        check_tensor(name, tensor, x.shape, x.device)
        tensor = tensor.detach().to(x.dtype)
        return (tensor.movedim(1, 3) if packed else tensor).flatten(1).contiguous()

    def column(name: str, value: float | Tensor) -> Tensor:
        if not isinstance(value, Tensor):
            return x.new_full(x.shape[:1], value)
        check_tensor(name, value, x.shape[:1], x.device)
        return value.detach().to(x.dtype).contiguous()

    now = rows("images", x)
    result = (reference if backend_for(x) == "reference" else _kernel)(
        now, now if previous is None else rows("previous", previous), rows("grad", grad),
        rows("clean", clean), column("step", step), column("momentum", momentum), eps, norm,
    )  # fmt: skip
    return result.view(x.movedim(1, 3).shape).movedim(3, 1) if packed else result.view(x.shape)


def project(images: Tensor, clean: Tensor, eps: float, norm: str) -> Tensor:
    """Into the ball of radius `eps` around `clean`, and then into [0, 1]."""
    if norm == "linf":
        return images.clamp(clean - eps, clean + eps).clamp_(0, 1)
    length = _l2_norms(images - clean)
    shrunk = clean + (images - clean) * torch.where(length > eps, eps / length, 1).to(images.dtype)
    return shrunk.clamp_(0, 1)


def _l2_norms(x: Tensor) -> Tensor:
    """Of each row, as (N, 1, ...) in float64, where the squares of a faint gradient survive."""
    return x.double().square().sum(tuple(range(1, x.dim())), keepdim=True).sqrt()


def reference(
    images: Tensor, previous: Tensor, grad: Tensor, clean: Tensor, step: Tensor, momentum: Tensor,
    eps: float, norm: str,
) -> Tensor:  # fmt: skip
    """The specification, on (N, values) tensors."""
    _check(images, eps, norm)
    if norm == "linf":
        direction = grad.nan_to_num().sign()
    else:
        grad = grad.nan_to_num(0, 0, 0)
        direction = (grad / _l2_norms(grad).clamp(min=1e-300)).to(images.dtype)
    z = project(images + step[:, None] * direction, clean, eps, norm)
    return project(z + momentum[:, None] * (2 * images - previous - z), clean, eps, norm)


def _check(images: Tensor, eps: float, norm: str) -> None:
    if norm not in NORMS:
        raise InputError(f'norm must be "linf" or "l2", not {norm!r}')
    if not eps >= 0:
        raise InputError(f"eps must be at least 0, not {eps}")
    if images.dim() != 2 or images.shape[1] > _MAX_VALUES:
        raise InputError(f"an image must be a row of at most {_MAX_VALUES:,} values")


def _allocate(
    images: Tensor, previous: Tensor, grad: Tensor, clean: Tensor, step: Tensor, momentum: Tensor,
    eps: float, norm: str,
) -> Tensor:  # fmt: skip
    _check(images, eps, norm)
    for place, tensor in enumerate((images, previous, grad, clean, step, momentum)):
        shape = images.shape if place < 4 else images.shape[:1]
        check_tensor(f"argument {place}", tensor, shape, images.device, torch.float32)
        if not tensor.is_contiguous():
            raise InputError("the kernel takes contiguous tensors")
    return torch.empty_like(images)


def _cpp(
    images: Tensor, previous: Tensor, grad: Tensor, clean: Tensor, step: Tensor, momentum: Tensor,
    eps: float, norm: str, out: Tensor,
) -> None:  # fmt: skip
    addresses = [x.data_ptr() for x in (images, previous, grad, clean, step, momentum, out)]
    extension.projected_step(images.shape, addresses, eps, norm == "l2", torch.get_num_threads())


_kernel = Kernel(
    "projected_step(Tensor images, Tensor previous, Tensor grad, Tensor clean, Tensor step,"
    " Tensor momentum, float eps, str norm) -> Tensor",
    _allocate,
    _cpp,
)
