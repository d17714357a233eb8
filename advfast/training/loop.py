"""The one training loop. A method brings its networks, optimisers and losses."""

import math
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import astuple, dataclass
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.utils.checkpoint import checkpoint

from advfast.errors import InputError
from advfast.ops.seeds import seeded as seeded
from advfast.settings.training import Length
from advfast.training import ranks
from advfast.training.graphs import CudaGraphs, Graphs
from advfast.training.hardware import peak_memory, reset_peak_memory
from advfast.training.method import Method, Progress, parameters_of
from advfast.training.progress import progress_bar
from advfast.training.stepper import GpuStepper, Stepper, Update

_REPORT_SECONDS = 2  # reading a loss waits for the GPU, so it is not done at every step
_STEP_MODES = ("auto", "plain", "compile", "replay", "both")
# Compiling takes about a minute, which a shorter training would not win back.
_LONG_STEPS, _LONG_MINUTES = 10_000, 5
_LEAST_SCALE = 2.0**-10


class WholeBatch:
    """A method whose loss compares samples, and so is no sum over the pieces of a batch.

    It gets its rank's batch uncut, and takes the other ranks' samples from `ranks.all_gather`.
    """

    pieces = 1

    def in_pieces(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """function(x), with one piece's activations in memory: backward computes each again."""
        if self.pieces == 1:
            return function(x)
        return torch.cat(
            [
                checkpoint(function, part, use_reentrant=False)
                for part in x.tensor_split(self.pieces)
            ]
        )


def cosine_decay(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


def faded(images: Tensor, start: float, progress: Progress) -> Tensor:
    """Images whose contrast grows from `start` to full over the first 80% of the training.

    On faint images a perturbation soon forms large shapes; on full ones it settles on a texture.
    """
    if start == 1:
        return images
    contrast = start + (1 - start) * progress / 0.8
    if isinstance(contrast, Tensor):
        return torch.where(contrast >= 1, images, 0.5 + contrast * (images - 0.5))
    return images if contrast >= 1 else 0.5 + contrast * (images - 0.5)


def step(
    method: Method, batch: Any, progress: Progress = 1.0, shares: Sequence[float] = (1,)
) -> dict[str, Tensor]:
    """Make the method's updates for one batch, and return this rank's share of its losses.

    The batch is cut into a piece for each of `shares`, the pieces' weights in the whole batch of
    all ranks. The pieces advance side by side, so each loss sees the updates before it.
    """
    pieces = [batch] if len(shares) == 1 else _cut(batch, len(shares))
    first, *others = (method.losses(piece, progress) for piece in pieces)
    losses, scaler = {}, method.scaler
    for name, loss, optimizer in first:
        parameters = parameters_of(optimizer)
        optimizer.zero_grad()
        total = _backward(loss, shares[0], parameters, scaler)
        for other, share in zip(others, shares[1:], strict=True):
            total = total + _backward(next(other)[1], share, parameters, scaler)
        ranks.all_reduce([parameter.grad for parameter in parameters if parameter.grad is not None])
        if scaler:
            scaler.step(optimizer)  # a fused optimiser skips an overflow without asking the host
            scaler.update()
        else:
            optimizer.step()
        losses[name] = total
    for other in others:
        next(other, None)  # whatever follows the last loss
    return losses


def updater(method: Method, shares: Sequence[float] = (1,)) -> Update:
    return lambda batch, progress: step(method, batch, progress, shares)


def _step_mode() -> str:
    mode = os.environ.get("ADVFAST_STEP") or "auto"
    if mode not in _STEP_MODES:
        raise InputError(f"ADVFAST_STEP must be one of {', '.join(_STEP_MODES)}, not {mode!r}")
    return mode


def graphs_for(device: torch.device) -> Graphs | None:
    """What replays steps on this device, if anything does and `ADVFAST_STEP` allows it."""
    replays = _step_mode() not in ("plain", "compile") and device.type == "cuda"
    return CudaGraphs(device) if replays else None


def stepper(method: Method, shares: Sequence[float] = (1,), *, long: bool = True) -> Stepper:
    """The fastest way to make the method's steps, unless `ADVFAST_STEP` names another."""
    mode = _step_mode()
    device, update = parameters_of(method.optimizers[0])[0].device, updater(method, shares)
    # Joining the ranks' samples, and recomputing a piece with its draws, both need the host.
    split = isinstance(method, WholeBatch) and method.pieces * ranks.count() > 1
    if device.type != "cuda" or mode == "plain" or split:
        return Stepper(method, update)
    graphs = graphs_for(device) if ranks.count() == 1 else None
    compiles = mode in ("compile", "both") or (mode == "auto" and long)
    return GpuStepper(method, update, graphs, "inductor" if compiles else None)


def _backward(
    loss: Tensor, share: float, parameters: list[Tensor], scaler: GradScaler | None
) -> Tensor:
    weighed = loss if share == 1 else share * loss
    (scaler.scale(weighed) if scaler else weighed).backward(inputs=parameters)
    return weighed.detach()


def _cut(batch: Any, count: int) -> Sequence[Any]:
    """Tensors are cut along their first axis, also within containers. The rest is repeated."""
    if isinstance(batch, Tensor):
        return batch.tensor_split(count)
    if isinstance(batch, dict):
        return [dict(zip(batch, part, strict=True)) for part in _cut([*batch.values()], count)]
    if isinstance(batch, tuple | list):
        return list(zip(*(_cut(item, count) for item in batch), strict=True))
    return [batch] * count


def piece_shares(batch_size: int, accumulate: int) -> list[float]:
    """The weight in a whole batch of each of this rank's `accumulate` pieces."""
    if accumulate < 1:
        raise InputError(f"accumulate must be at least 1, not {accumulate}")
    if batch_size < ranks.count() * accumulate:
        raise InputError(
            f"a batch of {batch_size} is too small for {ranks.count()} rank(s) × {accumulate}"
            " piece(s): the batch size counts the samples of all ranks and pieces"
        )
    own = torch.empty(batch_size, device="meta")[ranks.part(batch_size)]
    return [len(piece) / batch_size for piece in _cut(own, accumulate)]


@dataclass(frozen=True)
class Position:
    """How far a training has come. Every rank has the same."""

    steps: int = 0
    seconds: float = 0.0
    peak_bytes: int = 0


class Keeper:
    """Saves a training between its steps. This one saves nothing."""

    start = Position()

    def signal(self) -> int:
        """The signal that asks this rank to stop, or 0."""
        return 0

    def due(self, position: Position) -> bool:
        return False

    def keep(self, position: Position, signal: int) -> None:
        """Called when due, or when any rank has a signal. Its time is not training time."""


@torch.enable_grad()
def fit(
    method: Method,
    batches: Iterable[Any],
    length: Length,
    *,
    batch_size: int,
    samples: int,
    log: Callable[[dict[str, float]], None],
    show_progress: bool = True,
    accumulate: int = 1,
    keeper: Keeper | None = None,
) -> None:
    """Train on `batches`, this rank's parts of `batch_size` of the `samples`; log mean losses."""
    keeper, shares = keeper or Keeper(), piece_shares(batch_size, accumulate)
    if isinstance(method, WholeBatch):
        method.pieces, shares = accumulate, piece_shares(batch_size, 1)
    planned = length.steps or (length.epochs or 0) * samples / batch_size
    long = planned >= _LONG_STEPS or (length.minutes or 0) >= _LONG_MINUTES
    advance = stepper(method, shares, long=long)
    recent: dict[str, list[Tensor]] = defaultdict(list)
    steps, reported, peak = astuple(keeper.start)
    progress = length.share(steps, steps * batch_size / samples, reported)
    remaining, origin = iter(batches), time.monotonic() - reported
    reset_peak_memory(advance.device)
    with progress_bar("training", show_progress, progress) as update:
        while progress < 1:
            for name, loss in advance(next(remaining), progress).items():
                recent[name].append(loss)
            # With one clock and one signal, the ranks decide everything below alike.
            clock = time.monotonic() - origin - advance.setup_seconds
            seconds, signal = ranks.largest(clock, keeper.signal())
            steps += 1
            progress = length.share(steps, steps * batch_size / samples, seconds)
            saving = signal or keeper.due(Position(steps, seconds))
            if saving or progress == 1 or seconds - reported >= _REPORT_SECONDS:
                means = _means(recent, steps)
                if method.scaler and method.scaler.get_scale() < _LEAST_SCALE:  # all is skipped
                    raise FloatingPointError("the gradients overflow fp16: use --precision fp32")
                _check_gradients(method, steps)
                peak = max(peak, int(ranks.largest(peak_memory(advance.device))[0]))
                counts = {"step": steps, "samples": steps * batch_size, "seconds": seconds}
                log(counts | {"peak_bytes": peak} | means)
                losses = "  ".join(f"{name} {mean:.3f}" for name, mean in means.items())
                update(progress, f"step {steps}  {losses}  {steps * batch_size / seconds:.1f}/s")
                recent.clear()
                reported = seconds
            if saving:
                paused = time.monotonic()
                keeper.keep(Position(steps, seconds, peak), int(signal))
                origin += time.monotonic() - paused


def _check_gradients(method: Method, steps: int) -> None:
    """Stop if every gradient so far was zero, which Adam's second moments show."""
    states = [state for state in method.optimizers[0].state.values() if "exp_avg_sq" in state]
    made = states and states[0]["step"] > 0  # fp16 skips its first steps
    if made and not any(state["exp_avg_sq"].any() for state in states):
        raise InputError(
            f"every gradient up to step {steps} is zero, so nothing is learned: the model that is"
            " attacked may round its input, or saturate"
        )


def _means(recent: dict[str, list[Tensor]], steps: int) -> dict[str, float]:
    shares = {name: torch.stack(losses).float().mean() for name, losses in recent.items()}
    ranks.all_reduce(list(shares.values()))
    means = {name: mean.item() for name, mean in shares.items()}
    for name, mean in means.items():
        if not math.isfinite(mean):
            raise FloatingPointError(f"the {name} is {mean} by step {steps}: try a lower rate")
    return means
