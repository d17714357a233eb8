"""Reading and writing single images as (H, W, 3) bytes."""

import errno
import io
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image
from PIL.PngImagePlugin import PngImageFile, PngInfo

from advfast.errors import InputError
from advfast.storage import write_whole

SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm"})
MAX_PIXELS = 80_000_000
_ORIGIN = "advfast"  # the keyword of a PNG text chunk
_CROP_SHARE = 224 / 256
# Faults of the machine, not of the file. Skipping an image for one would make a run unrepeatable.
_TRANSIENT = {errno.EIO, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ESTALE, errno.ETIMEDOUT}
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class UnreadableImage(InputError):
    """One image is missing, damaged or too large. A loader may go on without it."""


class ImageFiles:
    """read(index, size) for the files with these names below `root`."""

    def __init__(self, root: Path, names: Sequence[str]) -> None:
        self.root, self.names = root, names

    def __len__(self) -> int:
        return len(self.names)

    def path(self, index: int) -> str:
        return os.path.join(self.root, self.names[index])

    def __call__(self, index: int, size: int) -> np.ndarray:
        return read_image(self.path(index), size)


def read_image(path: str | Path, size: int) -> np.ndarray:
    """The image upright and in RGB, through `resize_and_crop`."""
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"it has more than {MAX_PIXELS:,} pixels")
            image.load()  # which turns a TIFF by itself
            method = turn(image)
            upright = image if method is None else image.transpose(method)
            return resize_and_crop(_as_rgb(upright), size)
    except MemoryError:
        raise
    except Exception as error:  # Pillow's parsers raise many kinds on damaged files
        if isinstance(error, OSError) and error.errno in _TRANSIENT:
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise UnreadableImage(f"cannot read the image {path}: {error}") from None


def turn(image: Image.Image) -> Image.Transpose | None:
    """The transposition that EXIF asks for. `exif_transpose` also rewrites tags, which can fail."""
    return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))


def geometry(width: int, height: int, size: int) -> tuple[int, int, int, int]:
    """The width and height to resize to, and the left and top of the crop."""
    if width == height == size:
        return size, size, 0, 0
    short = int(size / _CROP_SHARE)
    across, down = (short * side // min(width, height) for side in (width, height))
    if across * down > MAX_PIXELS:
        raise InputError(f"{width}×{height} is too thin to resize")
    return across, down, round((across - size) / 2), round((down - size) / 2)


def resize_and_crop(image: Image.Image, size: int) -> np.ndarray:
    """Resize(256) and CenterCrop(224), scaled to `size`. An image of that size is left alone."""
    width, height, left, top = geometry(*image.size, size)
    image = image.resize((width, height), Image.Resampling.BILINEAR)
    return np.asarray(image.crop((left, top, left + size, top + size)))


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode[0] in "IF":  # Pillow would clip 16-bit grey at 255, and show 0 to 1 as black
        values = np.asarray(image)
        step = 257 if image.mode != "F" else 1 if values.max() >= 2 else 1 / 255
        image = Image.fromarray((values / step).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        page = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(page, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def write_png(path: Path, pixels: np.ndarray, origin: str | None = None) -> None:
    """Write a new file, whole. `origin` is stored in it for `png_origin`."""
    content, notes = io.BytesIO(), PngInfo()
    if origin:
        notes.add_text(_ORIGIN, origin)
    # Perturbed photos hardly compress, so a higher level only costs time.
    Image.fromarray(pixels).save(content, "PNG", compress_level=1, pnginfo=notes)
    write_whole(path, content.getvalue(), replace=False, durable=False)


def png_origin(path: Path) -> str | None:
    """The `origin` that `write_png` stored, or None for any other file and for a damaged one."""
    try:
        with PngImageFile(path) as image:
            if origin := image.info.get(_ORIGIN):
                image.verify()
            return origin
    except (OSError, SyntaxError, ValueError):
        return None
