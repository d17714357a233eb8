"""A reader that decodes each image once, for several passes in order."""

import threading

import numpy as np
import torch

from advfast.data.cache import ImageCache
from advfast.data.loader import Read
from advfast.shapes import Shape, Size


class CachedRead:
    """Later passes see the pixels of the first, whatever happens to the files."""

    def __init__(self, read: Read, count: int) -> None:
        self._read, self._count, self._lock = read, count, threading.Lock()
        self._caches: dict[Size | Shape, ImageCache] = {}

    def __call__(self, index: int, size: Size | Shape) -> np.ndarray:
        with self._lock:
            if size not in self._caches:
                self._caches[size] = ImageCache(self._count, size, torch.device("cpu"))
            cache = self._caches[size]
            if (kept := cache.get(index, 0)) is not None:
                cache.trim()
                return np.asarray(kept)
        image = self._read(index, size)
        with self._lock:
            cache.put(index, 0, image)
        return image
