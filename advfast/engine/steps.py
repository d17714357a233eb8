"""A region's layers in order, and the merging of neighbours."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from advfast.engine.convolution import Convolution
from advfast.engine.layers import Affine, Layer, Pair
from advfast.engine.plan import RELU, Activation


@dataclass(eq=False)
class Step:
    """The map activation(layer(*sources) + add), or an input of the region if it has no layer."""

    layer: Layer | None
    sources: Sequence["Step"]
    size: Pair
    channels: int
    add: "Step | None" = None
    activation: Activation | None = None

    @property
    def reads(self) -> list["Step"]:
        return [*self.sources, self.add] if self.add else [*self.sources]

    @property
    def numel(self) -> int:
        return math.prod(self.size) * self.channels


def needed(steps: Sequence[Step], outputs: Sequence[Step]) -> list[Step]:
    wanted = set(outputs)
    for step in reversed(steps):
        if step in wanted:
            wanted.update(step.reads)
    return [step for step in steps if step in wanted]


def fuse(steps: Sequence[Step], outputs: Sequence[Step], training: bool) -> list[Step]:
    """In place: a scaling, a sum or an activation takes over the layer that only it reads."""
    uses = Counter([*outputs, *(source for step in steps for source in step.reads)])
    taken = set()

    def is_open(step: Step) -> bool:
        return (
            bool(step.layer and step.layer.has_ending)
            and uses[step] == 1
            and step.activation is None
        )

    for step in steps:
        if not isinstance(affine := step.layer, Affine):
            continue
        (source,), add = step.sources, step.add
        if add and not (is_open(source) and source.add is None):
            source, add = add, source
        layer = source.layer
        if layer is None or not is_open(source):
            continue
        if affine.scale is not None or affine.shift is not None:
            if training or source.add or not isinstance(layer, Convolution):
                continue
            layer = layer.followed_by(affine.scale, affine.shift)
        takes = step.activation in (None, RELU) or layer.takes_any_activation
        if takes and not (add and source.add):
            step.layer, step.sources, step.add = layer, source.sources, add or source.add
            taken.add(source)
    return [step for step in steps if step not in taken]
