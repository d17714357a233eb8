"""What the generative methods share: a generator, its optimiser and its schedule."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim import AdamW, Optimizer

from advfast.models.ensemble import Surrogate
from advfast.models.windows import on_windows, takes_windows
from advfast.ops import sample_views, sic_views
from advfast.ops.precision import autocast
from advfast.settings.transfer import Recipe
from advfast.training.hardware import loss_scaler
from advfast.training.loop import cosine_decay, faded
from advfast.training.method import Method, Progress
from advfast.transfer.generator.model import Generator
from advfast.transfer.generator.tiles import random_windows

# Without weight decay, tanh saturates early and the pattern stays the first texture that it found.
_PATTERN: dict[str, Any] = {"lr": 0.25, "betas": (0.0, 0.99), "weight_decay": 0.15, "eps": 1e-12}
_TILE = _PATTERN | {"weight_decay": 0.3}
_ERASER: dict[str, Any] = {"lr": 0.02, "betas": (0.9, 0.999)}
# A network that joins a tile from the start also keeps it on its first texture.
_TILE_ALONE = 0.3

Loss = Callable[[Tensor, int | Tensor], Tensor]


def per_row(logits: Tensor, classes: int | Tensor) -> Tensor:
    if isinstance(classes, Tensor):
        return classes
    return torch.full((len(logits),), classes, device=logits.device)


def cross_entropy(logits: Tensor, classes: int | Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), per_row(logits, classes))


def log_odds_against(logits: Tensor, classes: int | Tensor) -> Tensor:
    """log((1 - p) / p) for each row's class.

    Its gradient is the cross-entropy's over 1 - p: the same direction, but it cannot saturate.
    """
    logits, own = logits.float(), per_row(logits, classes)[:, None]
    return logits.scatter(1, own, -torch.inf).logsumexp(1) - logits.gather(1, own)[:, 0]


class GeneratorMethod(Method):
    """A `target` of None is untargeted: away from what the surrogate calls the clean image.

    Several targets take turns within each batch.
    """

    needs_examples = False  # photos of the target class
    needs_labels = False
    conditional = False  # whether it takes several targets
    own_loss: Callable[[Tensor, Tensor], Tensor] | None = None  # a user's `loss`

    def __init__(
        self,
        generator: Generator,
        surrogate: Surrogate,
        target: int | list[int] | None,
        recipe: Recipe,
    ) -> None:
        self.generator, self.recipe, self.corrected = generator.train(), recipe, True
        device, several = next(generator.parameters()).device, isinstance(target, list)
        self.surrogate = self.whole = surrogate
        if recipe.window and takes_windows(surrogate, recipe.window, device):
            self.surrogate = on_windows(surrogate, recipe.window)
        self.target = target[0] if isinstance(target, list) else target
        self.targets = torch.tensor(target, device=device) if several else None
        pattern = _TILE | {"lr": recipe.tile_lr} if recipe.predicts == "tile" else dict(_PATTERN)
        if self.targets is not None:
            # Adam moves a pattern that few batches hold by the root of their share.
            pattern["weight_decay"] *= min(recipe.batch_size / len(self.targets), 1) ** 0.5
        groups: list[dict[str, Any]] = [
            {"params": generator.network.parameters() if generator.network else []},
            {"params": generator.patterns.parameters(), **pattern},
        ]
        if generator.eraser:
            groups.append({"params": generator.eraser.parameters(), **_ERASER})
        self.optimizers: Sequence[Optimizer] = [
            AdamW(groups, recipe.lr, recipe.betas, weight_decay=0, fused=True)
        ]
        self.scaler = loss_scaler(device, surrogate.dtype)
        self.trained = torch.nn.ModuleDict({"generator": generator})

    def rate(self, progress: float) -> float:
        return cosine_decay(progress) if self.recipe.decay else 1.0

    def phase(self, progress: float) -> bool:
        waits = self.recipe.predicts == "tile" and self.generator.network is not None
        self.corrected = not waits or progress >= _TILE_ALONE
        return self.corrected

    def shown(self, clean: Tensor, progress: Progress) -> Tensor:
        """What the generator is trained on: the recipe's windows, at its contrast."""
        if self.surrogate is not self.whole:
            clean = random_windows(clean, self.surrogate.shape.height)
        return faded(clean, self.recipe.fade, progress)

    def slots(self, clean: Tensor) -> int | Tensor:
        """Each image's place in the list of targets. A random first one keeps all shares equal."""
        if self.targets is None:
            return 0
        first = torch.randint(len(self.targets), (), device=clean.device)
        return (first + torch.arange(len(clean), device=clean.device)) % len(self.targets)

    def generated(self, clean: Tensor, slots: int | Tensor = 0) -> Tensor:
        with autocast(clean.device, self.surrogate.dtype):
            return self.generator(clean, self.recipe.eps, slots=slots, corrected=self.corrected)

    def view_params(self, images: Tensor) -> Tensor:
        count, _, height, width = images.shape
        strength, crop, square = self.recipe.strength, self.recipe.crop, height == width
        return sample_views(
            count, square=square, strength=strength, crop=crop, device=images.device
        )

    def views(self, images: Tensor) -> Tensor:
        """Plain, augmented and rotated, one after the other."""
        return sic_views(images, self.view_params(images))

    def aimed(self, loss: Loss, logits: Tensor, clean: Tensor, slots: int | Tensor) -> Tensor:
        """`loss` on the target, or its negative on the clean prediction for each view."""
        views = len(logits) // len(clean)
        if self.targets is not None:
            return loss(logits, self.targets[slots].repeat(views))
        if self.target is not None:
            return loss(logits, self.target)
        with torch.no_grad():
            predicted = self.surrogate(clean).argmax(1)
        return -loss(logits, predicted.repeat(views))
