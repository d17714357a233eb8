"""The retrieval system under attack: a pair of encoders over a database."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from advfast.data.pairs import Pairs
from advfast.engine.frozen import frozen_copy
from advfast.errors import InputError
from advfast.models.classifier import Classifier, FrozenClassifier
from advfast.ops.pieces import Pieces
from advfast.ops.precision import ieee_fp32
from advfast.ops.uploads import upload
from advfast.retrieval.crossmodal.inputs import MODALITIES, OTHER, Rows, chunks, load, vectors
from advfast.retrieval.index import HammingIndex
from advfast.training.hardware import pick_device, pick_dtype
from advfast.training.progress import progress_bar

NEIGHBOURS = 10
_LEAST_SLOPE = 1e-7  # about where tanh's own rounds to 0

Encoder = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Encoders:
    """Two modules or functions from a batch to (N, bits) real values, whose signs are the codes.

    `image` takes (N, 3, size, size) images in [0, 1], normalised first if `mean` and `std` are
    given, or else image features. Modules and their methods are copied, and so left as they were.
    With a `threshold`, such as 0.5 for sigmoid outputs, a bit is set where a value is above it.
    """

    image: Encoder
    text: Encoder
    size: int = 224
    mean: Sequence[float] = (0, 0, 0)
    std: Sequence[float] = (1, 1, 1)
    name: str = "own encoders"
    threshold: float | None = None

    def __post_init__(self) -> None:
        if self.threshold is not None and not np.isfinite(self.threshold):
            raise InputError(f"threshold must be finite, not {self.threshold}")


def batch_size_for(pairs: Pairs, modality: str, device: torch.device) -> int:
    if vectors(pairs, modality) is not None:
        return 256
    return 8 if device.type == "cpu" else 64


@torch.no_grad()
@ieee_fp32()
def encode(
    encoder: Encoder,
    pairs: Pairs,
    modality: str,
    rows: np.ndarray,
    size: int,
    device: torch.device,
    progress: bool,
) -> Tensor:
    batches = chunks(rows, batch_size_for(pairs, modality, device))
    outputs: list[Tensor] = []
    pieces = Pieces()

    def encoded(batch: Tensor, piece: slice) -> Tensor:
        return encoder(batch[piece]).float()

    with progress_bar(
        f"encoding {modality}s", progress and vectors(pairs, modality) is None
    ) as update:
        for done, batch in enumerate(load(pairs, modality, batches, size, device), 1):
            outputs += pieces(partial(encoded, batch), len(batch))
            update(done / len(batches), f"{len(rows)} rows")
    return torch.cat(outputs)


class Target:
    """Frozen encoders with the clean codes of a set of pairs. Each field is keyed by modality."""

    @torch.inference_mode(False)
    def __init__(
        self,
        encoders: Encoders,
        pairs: Pairs,
        *,
        device: str | torch.device | None = None,
        precision: str = "auto",
        progress: bool = True,
    ) -> None:
        self.name, self.size, self.pairs = encoders.name, encoders.size, pairs
        self.device = pick_device(device)
        self.dtype = pick_dtype(self.device, precision)
        # Scores always come from fp32; the attacks' gradients may come from bf16.
        self.exact = {m: self._frozen(encoders, m, torch.float32) for m in MODALITIES}
        self._fast = self.exact | {"image": self._frozen(encoders, "image", self.dtype)}
        self._check_outputs()
        centre = None
        if encoders.threshold is not None:  # from here on, signs are the codes
            centre = 0.0
            for group in (self.exact, self._fast):
                group |= {m: partial(_centred, group[m], encoders.threshold) for m in MODALITIES}

        self.index: dict[str, HammingIndex] = {}
        self.train_codes: dict[str, Tensor] = {}
        self._scale: dict[str, Tensor] = {}
        rows = np.union1d(pairs.database, pairs.train)
        for m in MODALITIES:
            outputs = encode(self.exact[m], pairs, m, rows, self.size, self.device, progress)
            database, train = (outputs[rows.searchsorted(r)] for r in (pairs.database, pairs.train))
            self.index[m] = HammingIndex(
                database, labels=pairs.labels[pairs.database], threshold=centre
            )
            self.train_codes[m] = torch.where(train > 0, 1.0, -1.0)
            self._scale[m] = train.square().mean().sqrt().clamp(min=1e-18)
        self.train_labels = self.labels(pairs.train)

    def _frozen(self, encoders: Encoders, modality: str, dtype: torch.dtype) -> Encoder:
        encoder = getattr(encoders, modality)
        module = encoder if isinstance(encoder, nn.Module) else _AsModule(encoder)
        if vectors(self.pairs, modality) is not None:
            return frozen_copy(module).to(self.device)
        source = Classifier(module, encoders.size, encoders.mean, encoders.std, "the image encoder")
        return FrozenClassifier(source, self.device, dtype, encoder=True)

    @torch.enable_grad()
    def _check_outputs(self) -> None:
        shapes = []
        for m in MODALITIES:
            (x,) = self.load(m, [self.pairs.train[:2]])
            try:
                output = self.exact[m](x.requires_grad_())
            except RuntimeError as error:
                raise InputError(f"the {m} encoder fails on {tuple(x.shape)}: {error}") from error
            if not isinstance(output, Tensor):
                raise InputError(f"the {m} encoder gives a {type(output).__name__}, not a tensor")
            if output.isinf().any():
                raise InputError(f"the {m} encoder gives infinite values")
            # With no gradient every attack would fail, and the model would look robust.
            grad = None
            if output.requires_grad:
                (grad,) = torch.autograd.grad(output, x, output.sign(), allow_unused=True)
            if grad is None or not grad.any():
                raise InputError(f"the {m} encoder has no gradient: return the values before sign")
            again = self.exact[m](x[[0, 0]])
            if (again[0] - output[0]).norm() > 1e-2 * output[0].norm():
                raise InputError(f"the {m} encoder's output varies: put its modules in eval mode")
            shapes.append(tuple(output.shape))
        if shapes[0] != shapes[1] or len(shapes[0]) != 2:
            raise InputError(f"the encoders must both return (N, bits), not {shapes}")

    def load(self, modality: str, batches: Iterable[Rows]) -> Iterator[Tensor]:
        return load(self.pairs, modality, batches, self.size, self.device)

    def labels(self, rows: Rows) -> Tensor:
        return upload(torch.from_numpy(self.pairs.labels[rows]), self.device)

    def relaxed(self, modality: str, x: Tensor, softness: float = 1.0) -> Tensor:
        """Differentiable codes in (-1, 1). Scaling keeps tanh from saturating for any encoder."""
        scaled = self._fast[modality](x).float() / (softness * self._scale[modality])
        # It adds 0, and leaves a gradient to a query that lies far outside the training rows.
        return scaled.tanh() + _LEAST_SLOPE * (scaled - scaled.detach())

    def nearest(self, modality: str, codes: Tensor, k: int) -> np.ndarray:
        """The rows of the pairs that queries of `modality` retrieve from the other one."""
        _, ids = self.index[OTHER[modality]].search(codes > 0, k)
        return self.pairs.database[ids.cpu().numpy()]

    @torch.no_grad()
    def infer_labels(self, modality: str, x: Tensor) -> Tensor:
        """For unlabelled queries: the commonest labels of their nearest database items."""
        votes = self.labels(self.nearest(modality, self._fast[modality](x), NEIGHBOURS)).sum(1)
        return 2 * votes > votes.amax(1, keepdim=True)

    def score(self, modality: str, codes: Tensor, rows: Rows) -> float:
        """Tie-averaged MAP of queries of `modality` against the other one."""
        return self.index[OTHER[modality]].mean_average_precision(
            codes, self.pairs.labels[rows], ties="average"
        )


def _centred(encoder: Encoder, threshold: float, x: Tensor) -> Tensor:
    return encoder(x).float() - threshold


class _AsModule(nn.Module):
    def __init__(self, function: Encoder) -> None:
        super().__init__()
        self.function = function
        # For a module's method, so that the module is frozen along with it.
        self.owner = getattr(function, "__self__", None)

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)
