"""Reading and writing single images as (H, W, C) bytes, and fitting them to a shape."""

import errno
import io
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image
from PIL.PngImagePlugin import PngImageFile, PngInfo

from advfast.errors import InputError
from advfast.shapes import Shape, Size, size_text
from advfast.storage import write_whole

SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm"})
FITS = ("crop", "resize", "none")
MAX_PIXELS = 80_000_000
_ORIGIN = "advfast"  # the keyword of a PNG text chunk
_CROP_SHARE = 224 / 256
_LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)  # as Pillow's
_BANDS = {"LA": 2, "RGBA": 4}
_MOST_BANDS = 4  # of a PNG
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

    def __init__(self, root: Path, names: Sequence[str], fit: str = "crop") -> None:
        self.root, self.names, self.fit = root, names, fit

    def __len__(self) -> int:
        return len(self.names)

    def path(self, index: int) -> str:
        return os.path.join(self.root, self.names[index])

    def __call__(self, index: int, size: Size | Shape) -> np.ndarray:
        return read_image(self.path(index), size, self.fit)


def read_image(path: str | Path, size: Size | Shape, fit: str = "crop") -> np.ndarray:
    """The image upright, and fitted to a shape or to an RGB square of this side."""
    shape = Shape.of(size)
    with upright(path) as image:
        if shape.channels in (1, 3):
            rgb = _as_rgb(image)
            picture = rgb.convert("L") if shape.channels == 1 else rgb
            whole = np.asarray(picture) if fit == "none" else _resized(picture, shape, fit)
            pixels = np.atleast_3d(whole)
        elif shape.channels > _MOST_BANDS and image.mode == "L":
            pixels = _unstacked(np.asarray(image), shape.channels)
        else:
            pixels = np.asarray(image) if image.mode in _BANDS else own_pixels(image)
    return fitted(pixels, shape, fit, str(path))


@contextmanager
def upright(path: str | os.PathLike[str]) -> Iterator[Image.Image]:
    """The decoded image. Whatever fails in the block makes it an `UnreadableImage`."""
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"it has more than {MAX_PIXELS:,} pixels")
            image.load()  # which turns a TIFF by itself
            method = turn(image)
            yield image if method is None else image.transpose(method)
    except MemoryError:
        raise
    except Exception as error:  # Pillow's parsers raise many kinds on damaged files
        if isinstance(error, OSError) and error.errno in _TRANSIENT:
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise UnreadableImage(f"cannot read the image {path}: {error}") from None


def turn(image: Image.Image) -> Image.Transpose | None:
    """The transposition that EXIF asks for. `exif_transpose` also rewrites tags, which can fail."""
    return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))


def geometry(width: int, height: int, size: Size | Shape) -> tuple[int, int, int, int]:
    """The width and height to resize to, and the left and top of the crop."""
    _, rows, columns = Shape.of(size)
    if (height, width) == (rows, columns):
        return width, height, 0, 0
    down, across = int(rows / _CROP_SHARE), int(columns / _CROP_SHARE)
    if across * height >= down * width:
        down = across * height // width
    else:
        across = down * width // height
    if across * down > MAX_PIXELS:
        raise InputError(f"{width}×{height} is too thin to resize")
    return across, down, round((across - columns) / 2), round((down - rows) / 2)


def resize_and_crop(image: Image.Image, size: Size | Shape) -> np.ndarray:
    """Resize(256) and CenterCrop(224), scaled to `size`. An image of that size is left alone."""
    _, rows, columns = Shape.of(size)
    width, height, left, top = geometry(*image.size, size)
    image = image.resize((width, height), Image.Resampling.BILINEAR)
    return np.asarray(image.crop((left, top, left + columns, top + rows)))


def _resized(image: Image.Image, shape: Shape, fit: str) -> np.ndarray:
    if fit == "crop":
        return resize_and_crop(image, shape)
    return np.asarray(image.resize((shape.width, shape.height), Image.Resampling.BILINEAR))


def fitted(pixels: np.ndarray, shape: Shape, fit: str, name: str) -> np.ndarray:
    """(H, W, C) uint8 or fp32 pixels at `shape`: the same array, if it has that shape.

    Grey and RGB stand for each other.
    """
    height, width, channels = pixels.shape
    if channels != shape.channels and {channels, shape.channels} != {1, 3}:
        raise InputError(f"{name} has {channels} channels, but the model takes {shape.channels}")
    if (height, width) != shape[1:]:
        if fit == "none":
            raise InputError(
                f"{name} is {height}x{width} px, not {size_text(shape.size)}: fit by resize or crop"
            )
        planes = map(Image.fromarray, pixels.transpose(2, 0, 1))
        pixels = np.stack([_resized(plane, shape, fit) for plane in planes], axis=2)
        pixels = pixels if pixels.dtype == np.uint8 else pixels.clip(0, 1)
    if channels < shape.channels:
        return pixels.repeat(3, axis=2)
    if channels > shape.channels:
        grey = pixels @ _LUMA
        return grey.round().astype(np.uint8) if pixels.dtype == np.uint8 else grey.clip(0, 1)
    return pixels


def own_pixels(image: Image.Image) -> np.ndarray:
    """(H, W, 1) for a grey image, and else (H, W, 3)."""
    rgb = image if image.mode == "L" else _as_rgb(image)
    return np.atleast_3d(np.asarray(rgb.convert("L") if image.mode[0] in "1LIF" else rgb))


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode[0] in "IF":  # Pillow would clip 16-bit grey at 255, and show 0 to 1 as black
        values = np.asarray(image)
        step = 257 if image.mode != "F" else 1 if values.max() >= 2 else 1 / 255
        image = Image.fromarray((values / step).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        page = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(page, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def as_picture(pixels: np.ndarray) -> Image.Image:
    """(H, W, C) bytes. Above four channels, it is a grey picture of one below another."""
    if pixels.ndim == 3 and not 1 < pixels.shape[2] <= _MOST_BANDS:
        pixels = pixels.transpose(2, 0, 1).reshape(-1, pixels.shape[1])
    return Image.fromarray(pixels)


def _unstacked(picture: np.ndarray, channels: int) -> np.ndarray:
    if len(picture) % channels:
        raise ValueError(f"its height does not divide into {channels} channels")
    return picture.reshape(channels, -1, picture.shape[1]).transpose(1, 2, 0)


def write_png(path: Path, pixels: np.ndarray, origin: str | None = None) -> None:
    """Write a new file, whole. `origin` is stored in it for `png_origin`."""
    content, notes = io.BytesIO(), PngInfo()
    if origin:
        notes.add_text(_ORIGIN, origin)
    # Perturbed photos hardly compress, so a higher level only costs time.
    as_picture(pixels).save(content, "PNG", compress_level=1, pnginfo=notes)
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
