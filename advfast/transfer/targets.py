"""The classes that an attack aims at, from what users call them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from advfast.data.classes import class_index, class_name
from advfast.errors import InputError
from advfast.models.classifier import WITH_BACKGROUND
from advfast.settings.base import as_python
from advfast.storage import digest

MAX_TARGETS = 1000

TargetLike = int | str | None
TargetsLike = TargetLike | Iterable[int | str]


@dataclass(frozen=True)
class ImageTargets:
    """A target for each image in use, and the column that they came from."""

    classes: list[int]
    column: str | None = None

    @property
    def key(self) -> str:
        """What a result stores as its target: equal where results can be paired."""
        return f"each:{digest(self.classes)}"

    def __str__(self) -> str:
        return f"each image's {self.column or 'own'}"


def target_index(target: TargetLike, classes: int) -> int | None:
    """The class index of a number, wnid or name. None or "none" is untargeted."""
    text = str(as_python(target)).strip()
    if text.lower() == "none":
        return None
    if classes == WITH_BACKGROUND and text[:1].isalpha():
        return class_index(text, classes - 1) + 1
    return class_index(text, classes)


def target_name(index: int | ImageTargets | None, classes: int) -> str:
    if isinstance(index, ImageTargets):
        return str(index)
    if index and classes == WITH_BACKGROUND:
        return class_name(index - 1, classes - 1)
    return "untargeted" if index is None else class_name(index, classes)


def target_indices(targets: TargetsLike, classes: int) -> list[int | None]:
    """One target, a list of them, or several in one text with commas."""
    if isinstance(targets, str):
        # A class's full description has commas of its own. "24,0" is two classes, not a decimal.
        if any(map(str.isalpha, targets)):
            with suppress(InputError):
                return [target_index(targets, classes)]
        given: list[TargetLike] = [part for part in targets.split(",") if part.strip()]
    else:
        plain = as_python(targets)
        given = list(plain) if isinstance(plain, Iterable) else [plain]
    if not 1 <= len(given) <= MAX_TARGETS:
        raise InputError(f"give 1 to {MAX_TARGETS:,} targets, not {len(given):,}")
    indices = [target_index(target, classes) for target in given]
    if len(indices) > 1 and None in indices:
        raise InputError("an untargeted attack cannot share a generator with targeted ones")
    ((commonest, count),) = Counter(indices).most_common(1)
    if count > 1:
        raise InputError(f"class {commonest} is among the targets more than once")
    return indices


def listing(targets: Iterable[int | None]) -> str:
    names = [str(target).lower() for target in targets]
    return ",".join(names if len(names) <= 12 else [*names[:11], f"… ({len(names)} in all)"])


def only_target(name: str, targets: Sequence[int | None]) -> int | None:
    """Return the only target; raise if the run has several."""
    if len(targets) > 1:
        raise InputError(f"{name} has several targets here: choose one of {listing(targets)}")
    return targets[0]
