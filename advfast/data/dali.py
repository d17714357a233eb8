"""JPEG decoding, resizing and cropping by NVIDIA DALI, on a GPU or on the CPU.

DALI forgives damage that Pillow refuses, and treats CMYK, transparency, 16 bits and orientation in
its own ways. So it gets only whole, upright, baseline JPEGs, and Pillow gets the rest.
"""

import re
from collections.abc import Collection
from concurrent.futures import Executor
from io import BytesIO
from typing import Any, NamedTuple

import numpy as np
import torch
from nvidia.dali import fn, pipeline_def, types
from nvidia.dali.plugin.pytorch import feed_ndarray
from PIL import Image

from advfast.data.images import ImageFiles, geometry, turn
from advfast.data.loader import Picture, decoding_threads, in_order

_BATCH = 32
_MAX_PIXELS = 16_000_000  # a batch is held at full size, on the GPU
_MAX_BYTES = 2 * _MAX_PIXELS
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7]")  # within a scan, other than a restart
_END = b"\xff\xd9"


class Jpeg(NamedTuple):
    content: np.ndarray
    resized: np.ndarray  # height and width
    corner: np.ndarray  # top and left of the crop


def plain_jpeg(path: str, size: int) -> Jpeg | None:
    """The file as the pipeline takes it, or None if it is for Pillow to read or refuse."""
    try:
        with open(path, "rb") as file:
            content = file.read(_MAX_BYTES)
        stream = BytesIO(content)
        image = Image.open(stream, formats=["JPEG"])
        after_scan = _MARKER.search(content, stream.tell())  # Pillow stops where the scan starts
        width, height, left, top = geometry(*image.size, size)
        plain = (
            image.mode in ("RGB", "L")
            and image.info.get("adobe_transform") != 0  # RGB where YCbCr is usual
            and max(image.width * image.height, width * height) <= _MAX_PIXELS
            and turn(image) is None
        )
    except Exception:
        return None
    if not (plain and after_scan and after_scan[0] == _END):
        return None
    return _jpeg(content, width, height, left, top)


def _jpeg(content: bytes, width: int, height: int, left: int, top: int) -> Jpeg:
    resized, corner = np.array([height, width], np.float32), np.array([top, left], np.int32)
    return Jpeg(np.frombuffer(content, np.uint8), resized, corner)


@pipeline_def(batch_size=_BATCH, prefetch_queue_depth=1)
def _pipeline(size: int, on_gpu: bool) -> Any:
    content, resized, corner = (fn.external_source(name=name) for name in Jpeg._fields)
    images: Any = fn.decoders.image(
        content,
        device="mixed" if on_gpu else "cpu",
        output_type=types.DALIImageType.RGB,
        adjust_orientation=False,
        jpeg_fancy_upsampling=True,  # as Pillow's libjpeg does
        hw_decoder_load=0,  # or a share of each batch goes to a decoder that gives other pixels
    )
    images = fn.resize(
        images,
        size=resized,
        interp_type=types.DALIInterpType.INTERP_LINEAR,
        antialias=True,
        subpixel_scale=False,
    )
    return fn.slice(images, start=corner, shape=[size, size], axes=[0, 1])


def _run(pipeline: Any, jpegs: Collection[Jpeg]) -> Any:
    inputs = {name: [getattr(jpeg, name) for jpeg in jpegs] for name in Jpeg._fields}
    return pipeline.run(**inputs)[0].as_tensor()


class DaliDecoder:
    def __init__(self, files: ImageFiles, size: int, device: torch.device) -> None:
        self._files, self._size, self._device = files, size, device
        self._pipeline = self._built()

    def __call__(self, rows: list[int], pool: Executor) -> dict[int, Picture]:
        """The pictures of those rows that DALI takes."""
        found: dict[int, Picture] = {}
        for part in in_order(len(rows), _BATCH):
            some = rows[part.start : part.stop]
            jpegs = pool.map(lambda row: plain_jpeg(self._files.path(row), self._size), some)
            found |= self._decoded({r: jpeg for r, jpeg in zip(some, jpegs, strict=True) if jpeg})
        return found

    def _built(self) -> Any:
        on_gpu = self._device.type == "cuda"
        gpu = self._device.index if on_gpu else None
        pipeline = _pipeline(self._size, on_gpu, num_threads=decoding_threads(), device_id=gpu)
        # A faulty installation or GPU must raise here, and not pass for a folder of bad files.
        blank = BytesIO()
        Image.new("RGB", (self._size, self._size)).save(blank, "JPEG")
        _run(pipeline, [_jpeg(blank.getvalue(), self._size, self._size, 0, 0)])
        return pipeline

    def _decoded(self, jpegs: dict[int, Jpeg]) -> dict[int, Picture]:
        if not jpegs:
            return {}
        try:
            output = _run(self._pipeline, jpegs.values())
        except RuntimeError:
            # One bad file ends a pipeline. The others are tried again alone, so that an image's
            # pixels never depend on its neighbours.
            self._pipeline = self._built()
            alone = [self._decoded({row: jpeg}) for row, jpeg in jpegs.items() if len(jpegs) > 1]
            return {row: image for found in alone for row, image in found.items()}
        shape = (len(jpegs), self._size, self._size, 3)
        images = torch.empty(shape, dtype=torch.uint8, device=self._device)
        stream = torch.cuda.current_stream(self._device) if images.is_cuda else None
        feed_ndarray(output, images, stream)
        if stream is not None:
            stream.synchronize()  # before DALI takes its buffer back
        return dict(zip(jpegs, images if images.is_cuda else images.numpy(), strict=True))
