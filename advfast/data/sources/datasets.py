"""Images from a user's code: a Dataset that can be indexed, or a stream that cannot."""

import tempfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice, tee
from typing import Any

import numpy as np
import torch
from torch.utils import data as torch_data
from torch.utils.data import DataLoader

from advfast.data.sources.decoded import Decoded, pieces
from advfast.data.sources.samples import Sample, parse, unbatched
from advfast.data.sources.spool import Spool
from advfast.errors import InputError
from advfast.ops.seeds import seed_all, seeded
from advfast.storage import SAMPLED_FILES

MAX_STREAMED = 10_000_000
_CPU = torch.device("cpu")


def visits_each_once(loader: DataLoader[Any]) -> bool:
    """Whether the loader gives its data set's samples as they are, in whatever order."""
    sampler, dataset = loader.sampler, loader.dataset
    if type(sampler) is torch_data.RandomSampler:
        whole = not sampler.replacement and len(sampler) == len(dataset)  # type: ignore[arg-type]
    elif type(sampler) is torch_data.SequentialSampler:
        whole = not loader.drop_last
    else:
        whole = type(sampler) is torch_data.DistributedSampler
    plain = type(loader).__iter__ is DataLoader.__iter__ and loader.batch_size is not None
    return whole and plain and loader.collate_fn is torch_data.default_collate


class _Reader(torch_data.Dataset[list[Sample] | InputError]):
    """Reads batches of rows. Each row seeds any random transform, so it always gives one image."""

    def __init__(self, name: str, dataset: Any) -> None:
        self.name, self.dataset = name, dataset

    def __getitem__(self, rows: Sequence[int]) -> list[Sample] | InputError:
        """It returns its error, which a worker process would bury in a traceback."""
        try:
            with seeded(0, _CPU):
                return list(map(self._sample, rows))
        except InputError as error:
            return error

    def _sample(self, row: int) -> Sample:
        seed_all(zlib.crc32(str(row).encode()), _CPU)
        where = f"image {row} of {self.name}"
        try:
            sample = self.dataset[row]
        except Exception as error:  # the data set's own code may raise anything
            raise InputError(f"cannot read {where}: {error!r}") from error
        pixels, fields = parse(sample, where)
        return Sample(pixels.copy("K"), fields)  # it may fill one buffer again and again


def _as_it_is(samples: Any) -> Any:
    return samples


class Indexed(Decoded):
    """The pass that finds the labels also keeps the images, so that each is decoded once."""

    most_hashed = SAMPLED_FILES

    def __init__(self, name: str, dataset: Any, workers: int = 0) -> None:
        self._reader, self._workers, self._spool = _Reader(name, dataset), workers, Spool()
        self._fields: dict[str, dict[int, Any]] = defaultdict(lambda: defaultdict(lambda: None))
        self._seen = np.zeros(len(dataset), bool)
        super().__init__(name, len(dataset))

    def _read(self, order: Iterable[Sequence[int]], workers: int) -> Iterator[list[Sample]]:
        # Its own generator keeps the loader from drawing on the caller's.
        loader = DataLoader(
            self._reader, batch_size=None, sampler=order, num_workers=workers,
            collate_fn=_as_it_is, generator=torch.Generator(),
        )  # fmt: skip
        for samples in loader if workers else (self._reader[r] if r else [] for r in order):
            if isinstance(samples, InputError):
                raise samples
            yield samples

    def _load(self, order: Iterable[Sequence[int]]) -> Iterator[Sequence[np.ndarray]]:
        plans, ahead = tee((rows, [r for r in rows if r not in self._spool]) for rows in order)
        read = self._read((missing for _, missing in ahead), self._workers)
        for (rows, missing), samples in zip(plans, read, strict=True):
            new = dict(zip(missing, samples, strict=True))
            yield [new[row].pixels if row in new else self._spool[row] for row in rows]

    def _image(self, row: int) -> np.ndarray:
        return self._spool[row] if row in self._spool else next(self._read([[row]], 0))[0].pixels

    def _holds(self, row: int) -> bool:
        return row in self._spool

    def _columns(self) -> Mapping[str, Any]:
        order = list(pieces([row for row in self.rows if not self._seen[row]]))
        read = self._read(order, self._workers if order else 0)
        for rows, samples in zip(order, read, strict=True):
            for row, (pixels, fields) in zip(rows, samples, strict=True):
                self._spool.put(row, pixels)
                for key, value in fields.items():
                    self._fields[key][row] = value
                self._seen[row] = True
        return self._fields


class Stream(Decoded):
    """It is read once, into a temporary file: a second pass might give other images, or none."""

    def __init__(self, name: str, items: Iterable[Any], max_images: int | None) -> None:
        self._spool, count = Spool(), 0
        self._fields: dict[str, dict[int, Any]] = defaultdict(lambda: defaultdict(lambda: None))
        batched = isinstance(items, DataLoader) and items.batch_sampler is not None
        with seeded(0, _CPU):
            samples = (sample for item in items for sample in unbatched(item, name, batched))
            for pixels, fields in islice(samples, max_images and max(max_images, 1)):
                if count == MAX_STREAMED or not self._spool.put(count, pixels, limited=False):
                    raise InputError(
                        f"{name} cannot be indexed, so it is copied to {tempfile.gettempdir()},"
                        f" which stopped at {count:,} images: give max_images, or a Dataset"
                        " with __getitem__ and __len__"
                    )
                for key, value in fields.items():
                    self._fields[key][count] = value
                count += 1
        super().__init__(name, count)

    def _load(self, order: Iterable[Sequence[int]]) -> Iterator[Sequence[np.ndarray]]:
        return ([self._spool[row] for row in rows] for rows in order)

    def _image(self, row: int) -> np.ndarray:
        return self._spool[row]

    def _columns(self) -> Mapping[str, Any]:
        return self._fields
