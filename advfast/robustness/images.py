"""The adversarial images, in one .npy file, so that memory does not grow with their number."""

import io
import math
import os
import shutil
import tempfile
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor

from advfast.errors import InputError
from advfast.storage import writing

ADVERSARIAL = "adversarial.npy"


class ImageFile:
    """(N, C, H, W) fp32 values in `folder`, or else in a temporary file with no name."""

    def __init__(self, folder: Path | None, shape: tuple[int, ...]) -> None:
        self.shape, self.folder = shape, folder
        self.path = Path(folder or tempfile.gettempdir()) / ADVERSARIAL
        description = {"descr": "<f4", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(header := io.BytesIO(), description)
        self._header, self._row = header.getvalue(), 4 * math.prod(shape[1:])
        self._size = len(self._header) + shape[0] * self._row
        self.exists = bool(folder) and self.path.exists() and self.path.stat().st_size == self._size
        if not self.exists and self._size > shutil.disk_usage(self.path.parent).free:
            raise InputError(
                f"the adversarial images need {self._size / 1e9:,.1f} GB, which {self.path.parent}"
                " lacks: choose another out, or give keep_images=False or --no-keep-images"
            )

    def open(self) -> IO[bytes]:
        with writing(self.path):
            mode = "r+b" if self.exists else "w+b"
            self._file = self.path.open(mode) if self.folder else tempfile.TemporaryFile()  # noqa: SIM115
            self._file.write(self._header)
            self._file.truncate(self._size)
        return self._file

    def write(self, rows: list[int], images: Tensor) -> None:
        with writing(self.path):
            for row, image in zip(rows, images.cpu().contiguous().numpy(), strict=True):
                self._file.seek(len(self._header) + row * self._row)
                self._file.write(image.data)

    def sync(self) -> None:
        with writing(self.path):
            self._file.flush()
            if self.folder:
                os.fsync(self._file.fileno())

    def tensor(self) -> Tensor:
        """It is read as it is used, and outlives the file. Changes to it do not reach the file."""
        self.sync()
        return torch.from_numpy(np.memmap(self._file, "<f4", "c", len(self._header), self.shape))


def mapped(path: Path) -> Tensor:
    try:
        return torch.from_numpy(np.load(path, mmap_mode="c"))
    except (ValueError, EOFError) as error:
        raise InputError(f"{path} is damaged: {error}") from None
