"""A data set's samples, as users write them: an image, a tuple or a dict."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from advfast.data.image_source import plain_label
from advfast.data.images import own_pixels, upright
from advfast.data.table import plain_name
from advfast.errors import InputError
from advfast.native import extension

IMAGE_KEYS = ("image", "images", "img", "imgs", "pixelvalues", "x", "input", "inputs", "data")
LABEL_KEYS = ("label", "labels", "y", "class", "cls", "finelabel", "target", "targets", "1")
_ROUND_OFF = 1e-5


class Sample(NamedTuple):
    pixels: np.ndarray  # (H, W, C)
    fields: dict[str, Any]  # the other entries, by their key or their place


def first_of(keys: Iterable[str], wanted: Iterable[str]) -> str | None:
    present = {plain_name(key): key for key in keys}
    return next((present[name] for name in wanted if name in present), None)


def parse(sample: Any, where: str) -> Sample:
    image, fields = _split(sample, where)
    if isinstance(image, str | os.PathLike):
        with upright(image) as opened:
            pixels = own_pixels(opened)
    elif isinstance(image, Image.Image):
        pixels = own_pixels(image)
    else:
        pixels = as_array(image)
        if pixels.ndim not in (2, 3) or not pixels.size:
            raise InputError(f"{where} must be (C, H, W), (H, W, C) or (H, W), not {pixels.shape}")
        pixels = checked(channels_last(pixels[None]), where)[0]
    return Sample(pixels, {key: plain_label(value) for key, value in fields.items()})


def unbatched(item: Any, where: str, batched: bool) -> Iterator[Sample]:
    """The samples in an item of a stream. One of four dimensions is `batched` anyway."""
    images, fields = _split(item, where)
    if not batched and getattr(images, "ndim", 0) != 4:
        yield parse(item, where)
        return
    columns = {k: v for k, v in fields.items() if hasattr(v, "__len__") and len(v) == len(images)}
    for place, image in enumerate(images):
        own = {key: plain_label(column[place]) for key, column in columns.items()}
        yield Sample(parse(image, where).pixels, own)


def _split(sample: Any, where: str) -> tuple[Any, dict[str, Any]]:
    if hasattr(sample, "_asdict"):
        sample = dict(zip(map(str, range(len(sample))), sample, strict=True)) | sample._asdict()
        return sample.pop("0"), sample
    if isinstance(sample, tuple | list) and sample:
        return sample[0], {str(place): value for place, value in enumerate(sample[1:], 1)}
    if not isinstance(sample, Mapping):
        return sample, {}
    fields = {str(key): value for key, value in sample.items()}
    pictures = [
        key
        for key, value in fields.items()
        if isinstance(value, Image.Image) or getattr(value, "ndim", 0) >= 2
    ]
    key = pictures[0] if len(pictures) == 1 else first_of(fields, IMAGE_KEYS)
    if key is None:
        raise InputError(f"cannot tell the image among the keys of {where}: name it `image`")
    return fields.pop(key), fields


def as_array(values: Any) -> np.ndarray:
    if not isinstance(values, Tensor):
        return np.asarray(values)
    return (values.float() if values.dtype is torch.bfloat16 else values).numpy(force=True)


def channels_last(images: np.ndarray) -> np.ndarray:
    """A view of (N, C, H, W), (N, H, W, C) or (N, H, W) images as (N, H, W, C)."""
    if images.ndim == 3:
        return images[..., None]
    first, second, last = images.shape[1:]
    is_last = first not in (1, 3) and last < min(first, second)
    return images if is_last else images.transpose(0, 2, 3, 1)


def packed(images: Sequence[np.ndarray]) -> np.ndarray:
    """Stack (H, W, C) views as one dense (N, H, W, C) array."""
    shape, dtype = images[0].shape, images[0].dtype
    height, width, channels = shape
    batch = np.empty((len(images), *shape), dtype)
    planar = (width * dtype.itemsize, dtype.itemsize, height * width * dtype.itemsize)
    if (
        channels == 3
        and dtype in (np.uint8, np.float32)
        and all((x.shape, x.strides, x.dtype) == (shape, planar, dtype) for x in images)
    ):  # torch's layout, which NumPy reorders slowly
        addresses, threads = [image.ctypes.data for image in images], torch.get_num_threads()
        extension.interleave(
            addresses, height * width, dtype.kind == "f", batch.ctypes.data, threads
        )
        return batch
    return np.stack(images, out=batch)


def checked(pixels: np.ndarray, where: str) -> np.ndarray:
    """As uint8, or as fp32 in [0, 1]."""
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype.kind not in "biuf":
        raise InputError(f"{where} must hold uint8 or floats in [0, 1], not {pixels.dtype}")
    low, high = pixels.min(), pixels.max()
    span = f"the values of {where} run from {float(low):.3g} to {float(high):.3g}"
    if pixels.dtype.kind in "iu":
        if low < 0 or high > 255:
            raise InputError(f"{span}: give uint8, or floats in [0, 1]")
        return pixels.astype(np.uint8)
    if not (np.isfinite(low) and np.isfinite(high)):
        raise InputError(f"there are NaN or infinite values in {where}")
    if low >= 0 and 16 < high <= 255:
        raise InputError(f"{span}, not within [0, 1]: divide them by 255")
    if low < -_ROUND_OFF or high > 1 + _ROUND_OFF:
        raise InputError(
            f"{span}, not within [0, 1], so they look normalised already. Take Normalize out of"
            " the transform, and give its values to the model: Classifier(module, mean=, std=)"
        )
    pixels = pixels.astype(np.float32, copy=False)
    return pixels.clip(0, 1) if low < 0 or high > 1 else pixels
