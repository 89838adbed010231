"""Images to batches: decoded as a device decodes them, then augmented a batch at a time."""

import copy
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray
from PIL.Image import Image
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, Dataset, DistributedSampler

from slimcast_client.vision import preprocess
from slimcast_codec.packages.description import Preprocessing
from slimcast_server.progress import Progress, silent
from slimcast_server.samples import ImageReader, SampleFiles, read_sample
from slimcast_server.training.errors import DataError
from slimcast_server.training.hardware import World

log = logging.getLogger(__name__)

B = TypeVar("B")
Batch = tuple[Tensor, Tensor]  # images (batch, channels, height, width), labels (batch,)

NO_LABEL = -1
# Per set and process: 1.4 million images of 32x32, or 28,000 of 224x224.
MOST_CACHED_BYTES = 4 << 30


class Batched(Dataset[B], ABC):
    """A set that is indexed by a list of positions, and gives a whole batch."""

    @abstractmethod
    def __len__(self) -> int: ...

    def in_order(self, batch_size: int) -> DataLoader[B]:
        return self._loader(BatchSampler(range(len(self)), batch_size, drop_last=False))

    def shuffled(self, batch_size: int, seed: int, world: World) -> DataLoader[B]:
        """This process's share of batches of at most `batch_size` over all processes.

        All batches are of one size, since a last one of a few images would upset batch norm.
        """
        share = len(self) // world.size
        size = share // math.ceil(len(self) / batch_size)
        if size < 2:
            raise DataError(
                "Each process needs at least two images a step; "
                "use a larger batch size, more images or fewer processes."
            )
        order: DistributedSampler[int] = DistributedSampler(
            self, world.size, world.rank, seed=seed, drop_last=True
        )
        return self._loader(BatchSampler(order, size, drop_last=True))

    def _loader(self, batches: BatchSampler) -> DataLoader[B]:
        return DataLoader(self, None, sampler=batches, pin_memory=torch.cuda.is_available())


class Images(Batched[Batch]):
    """A set of images, with their classes. One that fits in memory is decoded once.

    Given any `labels`, it leaves out the images that have none. With no `shift` or `flip`, the
    values are exactly those that a device feeds. `shift` is the furthest that an image moves at
    random, as a share of its side.
    """

    def __init__(
        self,
        files: SampleFiles,
        how: Preprocessing,
        labels: Mapping[str, int] | None = None,
        shift: float = 0.0,
        flip: bool = False,
        progress: Progress = silent,
    ) -> None:
        self.how, self.shift, self.flip, self._root = how, shift, flip, files.root
        names = [name for name in files.names if not labels or name in labels]
        if len(names) < len(files.names):
            log.warning("Skipping %d images that have no label.", len(files.names) - len(names))
        shape = len(names), how.height, how.width, 1 if how.channels == "grey" else 3
        cache = np.empty(shape, np.uint8) if math.prod(shape) <= MOST_CACHED_BYTES else None
        self.names, reader = list[str](), ImageReader(files.root, len(names))
        decoded = progress(self._decode(names, reader.read), "Reading samples")
        for name, pixels in zip(names, decoded, strict=True):
            if pixels is not None:
                if cache is not None:
                    cache[len(self.names)] = pixels
                self.names.append(name)
        reader.report()
        self._cache = None if cache is None else torch.from_numpy(cache)
        self.labels = torch.tensor([labels[name] if labels else NO_LABEL for name in self.names])

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, positions: Sequence[int]) -> Batch:
        positions = list(positions)
        if self._cache is None:
            names = [self.names[position] for position in positions]
            decoded = self._decode(names, lambda name: read_sample(self._root, name))
            pixels = torch.from_numpy(np.array(list(decoded)))
        else:
            pixels = self._cache[positions]
        if self.shift or self.flip:
            pixels = _augment(pixels, self.shift, self.flip)
        return as_input(pixels.float(), self.how).contiguous(), self.labels[positions]

    def spread(self, most: int) -> "Images":
        """Up to `most` of the images, from all over the set, and not augmented."""
        count = min(most, len(self))
        positions = [i * len(self) // count for i in range(count)]
        some = copy.copy(self)
        some.names, some.labels = [self.names[each] for each in positions], self.labels[positions]
        some._cache = None if self._cache is None else self._cache[positions]
        some.shift, some.flip = 0.0, False
        return some

    def whole(self) -> Tensor:
        return self[range(len(self))][0]

    def _decode(
        self, names: Sequence[str], read: Callable[[str], Image | None]
    ) -> Iterator[NDArray[Any] | None]:
        """Yield bytes of shape (height, width, channels). Pillow works outside the GIL."""
        how, threads = as_pixels(self.how, "u1"), ThreadPoolExecutor(torch.get_num_threads())
        try:
            yield from threads.map(
                lambda name: preprocess(image, how) if (image := read(name)) else None, names
            )
        finally:
            threads.shutdown(cancel_futures=True)


def as_pixels(how: Preprocessing, dtype: str) -> Preprocessing:
    """Return the part of a preprocessing that comes before augmenting: up to pixels of 0 to 255."""
    return replace(how, scale=1.0, mean=(0.0,), std=(1.0,), layout="nhwc", dtype=dtype)


def as_input(pixels: Tensor, how: Preprocessing) -> Tensor:
    """Do the rest, in place, to floats of shape (batch, height, width, channels)."""
    values = pixels.mul_(how.scale).sub_(torch.tensor(how.mean)).div_(torch.tensor(how.std))
    return values.permute(0, 3, 1, 2) if how.layout == "nchw" else values


def _augment(pixels: Tensor, shift: float, flip: bool) -> Tensor:
    """Shift and mirror each image at random, in one gather. Edges are reflected."""
    count, height, width, _ = pixels.shape
    rows, columns = (_shifted(count, side, round(side * shift)) for side in (height, width))
    if flip:
        columns = torch.where(torch.rand(count, 1) < 0.5, columns.flip(1), columns)
    return pixels[torch.arange(count)[:, None, None], rows[:, :, None], columns[:, None, :]]


def _shifted(count: int, side: int, reach: int) -> Tensor:
    """Source positions along one axis, of shape (count, side)."""
    positions = torch.arange(side) + torch.randint(-reach, reach + 1, (count, 1))
    return side - 1 - (side - 1 - positions.abs()).abs()
