"""A folder of images, with labels from class folders or a label file."""

import copy
import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from advfast.data.classes import IMAGENET_CLASSES, class_index
from advfast.data.images import SUFFIXES, ImageFiles
from advfast.data.labels import labels_from_file, same_name
from advfast.data.variables import VALIDATION
from advfast.errors import InputError

# Such as train, Test, val2017, seg_train or training_set.
_SPLIT = re.compile(
    rf"(?i)(?:.*[\W_])?(train|test|eval|{'|'.join(VALIDATION)})(?:ing)?"
    r"[\W_]?(?:set|data|images|\d+)?"
)


class ImageFolder:
    """Every image below `root`, in sorted order. Hidden files and folders are left out.

    `max_images` keeps a random subset. For one `seed`, a larger subset holds every smaller one.
    """

    def __init__(self, root: str | Path, *, max_images: int | None = None, seed: int = 0) -> None:
        self.root = Path(root)
        if not self.root.is_dir():
            raise InputError(f"there is no folder {root}")
        # An image's label and PNG name follow from the whole folder, whatever part is in use.
        self.names = self._whole = sorted(_walk(str(root), "", (self.root.resolve(),)))
        if not self.names:
            raise InputError(f"{root} holds no images ({', '.join(sorted(SUFFIXES))})")
        self.names = self.sample(max_images, seed).names

    def __len__(self) -> int:
        return len(self.names)

    def select(self, indices: Iterable[int]) -> Self:
        """The part of the folder with these images, in this order."""
        part = copy.copy(self)
        part.names = [self.names[index] for index in indices]
        if not part.names:
            raise InputError(f"none of the images in {self.root} is selected")
        return part

    def sample(self, max_images: int | None, seed: int = 0) -> Self:
        """The part with at most `max_images` images, chosen by a hash of seed and name."""
        if max_images is None or max_images >= len(self):
            return self
        if max_images < 1:
            raise InputError(f"max_images must be at least 1, not {max_images}")
        draws = [hashlib.sha256(os.fsencode(f"{seed}/{name}")).digest() for name in self.names]
        return self.select(sorted(sorted(range(len(self)), key=draws.__getitem__)[:max_images]))

    @property
    def read(self) -> ImageFiles:
        """read(index, size) gives a (size, size, 3) uint8 array."""
        return ImageFiles(self.root, self.names)

    def png_names(self) -> list[str]:
        """A distinct PNG name per image. Its suffix is replaced, unless that would clash."""
        stems = {name: os.path.splitext(name)[0] for name in self._whole}
        uses = Counter(map(same_name, [*stems.values(), *stems]))
        pngs = {
            name: f"{stem if uses[same_name(stem)] == 1 else name}.png"
            for name, stem in stems.items()
        }
        parents = {Path(parent) for parent in set(map(os.path.dirname, self._whole))}
        folders = {same_name(f.as_posix()) for path in parents for f in (path, *path.parents)}
        taken = folders | set(map(same_name, pngs.values()))
        for name, png in pngs.items():
            if same_name(png) in folders:  # a.jpg beside a folder named a.png
                while same_name(pngs[name]) in taken:
                    pngs[name] += ".png"
                taken.add(same_name(pngs[name]))
        return [pngs[name] for name in self.names]

    def labels(self, classes: int, table: str | Path | None = None) -> list[int] | None:
        """Each image's class for a model with `classes` outputs, or None for a flat folder."""
        tables = [Path(table)] if table else sorted(self.root.glob("[!.]*.[cC][sS][vV]"))
        if len(tables) > 1:
            raise InputError(f"{self.root} holds several CSV files: choose one with --labels")
        labels = (
            labels_from_file(tables[0], self.root, self._whole, classes)
            if tables
            else self._from_folders(classes)
        )
        if labels is None:
            return None
        by_name = dict(zip(self._whole, labels, strict=True))
        return [by_name[name] for name in self.names]

    def _from_folders(self, classes: int) -> list[int] | None:
        parents = [name.partition("/")[0] if "/" in name else "" for name in self._whole]
        folders = sorted(set(parents))
        splits = {m[1].lower(): m[0] for m in map(_SPLIT.fullmatch, folders) if m}
        if len(splits) > 1:  # `train` alone is a class of CIFAR-100 and VOC
            raise InputError(
                f"{' and '.join(splits.values())} in {self.root} are parts of a data set, not"
                f" classes: give one of them, such as {self.root / max(splits.values())}"
            )
        if "" in folders and len(folders) > 1:
            raise InputError(f"{self.root} holds both class folders and images outside them")
        in_order = {folder: index for index, folder in enumerate(folders)}
        try:
            index = {folder: class_index(folder, classes) for folder in folders}
        except InputError as error:
            if len(folders) == 1:
                return None
            if len(folders) != classes or classes == IMAGENET_CLASSES:
                raise InputError(
                    f"cannot match the {len(folders)} folders in {self.root} to the model's"
                    f" {classes} classes ({error}); give a label CSV"
                ) from None
            index = in_order  # as torchvision's ImageFolder numbers them
        if len(folders) == classes != IMAGENET_CLASSES and index != in_order:
            raise InputError(
                f"the folders in {self.root} are numbers that sort in another order as text, so"
                " their classes are ambiguous; give a label CSV"
            )
        return [index[parent] for parent in parents]


def _walk(folder: str, prefix: str, above: tuple[Path, ...]) -> list[str]:
    names = []
    for entry in os.scandir(folder):
        if entry.name.startswith("."):
            continue
        if entry.is_dir():
            real = Path(entry.path).resolve()
            if real not in above:  # a link may point back up
                names += _walk(entry.path, f"{prefix}{entry.name}/", (*above, real))
        elif os.path.splitext(entry.name)[1].lower() in SUFFIXES:
            names.append(prefix + entry.name)
    return names
