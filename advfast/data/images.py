"""Reading and writing single images as (H, W, 3) bytes."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from advfast.errors import InputError

SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm"})
MAX_PIXELS = 80_000_000
_CROP_SHARE = 224 / 256


def read_image(path: Path, size: int) -> np.ndarray:
    """The picture that a person sees, through `resize_and_crop`."""
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"it has more than {MAX_PIXELS:,} pixels")
            return resize_and_crop(_as_rgb(ImageOps.exif_transpose(image)), size)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {path}: {error}") from None


def resize_and_crop(image: Image.Image, size: int) -> np.ndarray:
    """Resize(256) and CenterCrop(224), scaled to `size`. An image of that size is left alone."""
    if image.size != (size, size):
        short = int(size / _CROP_SHARE)
        width, height = (short * side // min(image.size) for side in image.size)
        if width * height > MAX_PIXELS:
            raise InputError(f"{image.width}×{image.height} is too thin to resize")
        left, top = round((width - size) / 2), round((height - size) / 2)
        image = image.resize((width, height), Image.Resampling.BILINEAR)
        image = image.crop((left, top, left + size, top + size))
    return np.asarray(image)


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey at 255
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        page = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(page, image.convert("RGBA"))
    return image.convert("RGB")


def write_png(path: Path, pixels: np.ndarray) -> None:
    """Never replaces a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        # Perturbed photos hardly compress, so a higher level only costs time.
        Image.fromarray(pixels).save(file, "PNG", compress_level=1)
