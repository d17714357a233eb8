"""A folder of images, with labels from class folders or a label file."""

import copy
import os
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Self

import torch

from advfast.data.cached_read import CachedRead
from advfast.data.classes import IMAGENET_CLASSES, class_index
from advfast.data.image_source import Batches, ImageSource, Order
from advfast.data.images import SUFFIXES, ImageFiles, UnreadableImage, upright
from advfast.data.labels import labels_from_file, same_name
from advfast.data.loader import indexed_batches
from advfast.data.training import TrainingImages
from advfast.data.variables import VALIDATION
from advfast.errors import InputError
from advfast.shapes import Shape
from advfast.storage import digest, files_fingerprint

# Such as train, Test, val2017, seg_train or training_set.
_SPLIT = re.compile(
    rf"(?i)(?:.*[\W_])?(train|test|eval|{'|'.join(VALIDATION)})(?:ing)?"
    r"[\W_]?(?:set|data|images|\d+)?"
)


class ImageFolder(ImageSource):
    """Every image below `root`, in sorted order. Hidden files and folders are left out.

    `max_images` keeps a random subset. For one `seed`, a larger subset holds every smaller one.
    """

    fit, suggests_shape = "crop", False
    _cache: tuple[object, str, CachedRead] | None = None  # with the rows and fit that it is for

    def __init__(self, root: str | Path, *, max_images: int | None = None, seed: int = 0) -> None:
        self.root = Path(root)
        if not self.root.is_dir():
            raise InputError(f"there is no folder {root}")
        # An image's label and PNG name follow from the whole folder, whatever part is in use.
        self._whole = sorted(_walk(str(root), "", (self.root.resolve(),)))
        if not self._whole:
            raise InputError(f"{root} holds no images ({', '.join(sorted(SUFFIXES))})")
        self.name, self.total = str(self.root), len(self._whole)
        self.rows = range(self.total)
        self.rows = self.sample(max_images, seed).rows

    @property
    def names(self) -> list[str]:
        return [self._whole[row] for row in self.rows]

    @property
    def read(self) -> ImageFiles:
        """read(index, size) gives an (H, W, C) uint8 array."""
        return ImageFiles(self.root, self.names, self.fit)

    def batches(self, order: Order, shape: Shape, *, skip: bool = False) -> Batches:
        if self._cache and self._cache[0] is self.rows and self._cache[1] == self.fit:
            return indexed_batches(self._cache[2], order, shape, skip=skip)
        return indexed_batches(self.read, order, shape, skip=skip)

    def cached(self) -> Self:
        twin = copy.copy(self)
        twin._cache = self.rows, self.fit, CachedRead(self.read, len(self))
        return twin

    def for_training(self, shape: Shape, device: torch.device, decoder: str) -> TrainingImages:
        return TrainingImages(self.read, len(self), shape, device, decoder=decoder)

    def fingerprint(self) -> str:
        return files_fingerprint(list(map(self._path, self.rows)))

    def image_digest(self, index: int) -> str:
        return digest(Path(self._path(self.rows[index])))

    def _path(self, row: int) -> str:
        return os.path.join(self.root, self._whole[row])

    def _shape(self, row: int) -> Shape | None:
        with suppress(UnreadableImage), upright(self._path(row)) as image:
            return Shape(3, image.height, image.width)
        return None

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

    def _column(
        self, classes: int, table: str | Path | None, column: str | None
    ) -> list[int] | None:
        tables = [Path(table)] if table else self._tables()
        if len(tables) > 1:
            raise InputError(f"{self.root} holds several CSV files: choose one with --labels")
        if tables:
            labels: list[int] | None
            labels = labels_from_file(tables[0], self.root, self._whole, classes, column)
        else:
            labels = None if column else self._from_folders(classes)
        return labels and [labels[row] for row in self.rows]

    def _tables(self) -> list[Path]:
        return sorted(self.root.glob("[!.]*.[cC][sS][vV]"))

    def check_one_split(self) -> None:
        """Refuse a folder that holds `train` beside `val`, or the like, and no label file."""
        folders = sorted({name.partition("/")[0] for name in self._whole if "/" in name})
        splits = {m[1].lower(): m[0] for m in map(_SPLIT.fullmatch, folders) if m}
        if len(splits) > 1 and not self._tables():  # `train` alone is a class of CIFAR-100 and VOC
            raise InputError(
                f"{' and '.join(splits.values())} in {self.root} are parts of a data set, not"
                f" classes: give one of them, such as {self.root / max(splits.values())}"
            )

    def _from_folders(self, classes: int) -> list[int] | None:
        self.check_one_split()
        parents = [name.partition("/")[0] if "/" in name else "" for name in self._whole]
        folders = sorted(set(parents))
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
