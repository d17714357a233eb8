"""An output folder with a PNG for each image of a source, which can be resumed."""

import os
from collections.abc import Callable, Collection, Sequence
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

import numpy as np

from advfast.data.image_source import ImageSource
from advfast.data.images import png_origin, write_png
from advfast.errors import InputError
from advfast.storage import SCRATCH, digest


class PngFolder:
    """Each PNG stores a hash of `settings`, of its source image and of its label.

    So a later call can tell its own files from those of other settings or data, and from the
    user's. With `settings` of None, no file is ever recognised.
    """

    def __init__(
        self, root: Path, source: ImageSource, settings: object, labels: Sequence[int] | None = None
    ) -> None:
        self.root, self._source, self._labels = root, source, labels
        self._settings = None if settings is None else digest(settings)
        self.paths = [root / name for name in source.png_names()]
        self.missing: set[int] = set()

    def scan(self, ignored: Collection[Path]) -> None:
        """Set `missing`. Refuse a file that is in the way, and advfast's images of other origin.

        `ignored` are folders that may lie within this one.
        """
        for index, path in enumerate(self.paths):
            if not os.path.lexists(path):
                self.missing.add(index)
            elif not (origin := png_origin(path)):
                raise InputError(f"{path} exists already: choose another folder")
            elif origin != self._origin(index):
                raise InputError(
                    f"{path} exists already, from another attack, budget, image or label:"
                    " choose another folder"
                )
        own, skipped = set(self.paths), {path.resolve() for path in ignored}
        for folder, below, names in os.walk(self.root):
            below[:] = [
                n for n in below if n[0] != "." and Path(folder, n).resolve() not in skipped
            ]
            for name in names:
                path = Path(folder, name)
                if fnmatch(name, SCRATCH.format("*")):
                    path.unlink(missing_ok=True)
                elif name.endswith(".png") and path not in own and png_origin(path):
                    raise InputError(f"{path} was generated from other data: choose another folder")

    def writer(self, index: int, pixels: np.ndarray) -> Callable[[], None]:
        """The writing of a missing image, for any thread to do."""
        return partial(write_png, self.paths[index], pixels, self._origin(index))

    def _origin(self, index: int) -> str | None:
        if self._settings is None:
            return None
        label = self._labels[index] if self._labels else None
        return digest([self._settings, self._source.image_digest(index), label])
