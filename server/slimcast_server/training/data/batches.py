"""Samples to batches: decoded as a device decodes them, then augmented a batch at a time."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import torch
from msgspec.structs import replace
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, Dataset, DistributedSampler
from tqdm import tqdm

from slimcast_client.images import read_image
from slimcast_client.preprocessing import preprocess
from slimcast_codec.description import Preprocessing
from slimcast_server.training.data.splits import Sample
from slimcast_server.training.errors import DataError
from slimcast_server.training.hardware import World

B = TypeVar("B")
Batch = tuple[Tensor, Tensor]  # images (batch, channels, height, width), labels (batch,)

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
    """A set of images. One that fits in memory is decoded once.

    With no `shift` or `flip`, the values are exactly those of `slimcast_client.images.preprocess`.
    `shift` is the furthest that an image moves at random, as a share of its side.
    """

    def __init__(
        self, samples: Sequence[Sample], how: Preprocessing, shift: float = 0.0, flip: bool = False
    ) -> None:
        self.samples, self.how, self.shift, self.flip = samples, how, shift, flip
        self.labels = torch.tensor([sample.label for sample in samples])
        self._as_bytes = replace(how, scale=1.0, mean=(0.0,), std=(1.0,), layout="nhwc", dtype="u1")
        self._shape = (how.height, how.width, 1 if how.channels == "grey" else 3)
        self.cache: Tensor | None = None
        if len(samples) * math.prod(self._shape) <= MOST_CACHED_BYTES:
            self.cache = self._decode(samples, show_progress=True)

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, positions: Sequence[int]) -> Batch:
        positions = list(positions)
        if self.cache is None:
            pixels = self._decode([self.samples[position] for position in positions])
        else:
            pixels = self.cache[positions]
        if self.shift or self.flip:
            pixels = _augment(pixels, self.shift, self.flip)
        mean, std = torch.tensor(self.how.mean), torch.tensor(self.how.std)
        values = (pixels.float() * self.how.scale - mean) / std
        return values.permute(0, 3, 1, 2).contiguous(), self.labels[positions]

    def spread(self, most: int) -> "Images":
        """Up to `most` of the images, from all over the set, and not augmented."""
        count = min(most, len(self))
        return Images([self.samples[i * len(self) // count] for i in range(count)], self.how)

    def whole(self) -> Tensor:
        return self[range(len(self))][0]

    def _decode(self, samples: Sequence[Sample], show_progress: bool = False) -> Tensor:
        """Bytes of shape (images, height, width, channels). Pillow works outside the GIL."""
        pixels = torch.empty(len(samples), *self._shape, dtype=torch.uint8)
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            decoded = threads.map(self._decode_one, samples)
            hidden = None if show_progress else True  # None shows it on a terminal alone
            progress = tqdm(decoded, "Decoding", len(samples), leave=False, disable=hidden)
            for row, image in zip(pixels.numpy(), progress, strict=True):
                row[:] = image
        return pixels

    def _decode_one(self, sample: Sample) -> NDArray[Any]:
        source = sample.image
        image = read_image(source) if isinstance(source, Path) else Image.fromarray(source)
        return preprocess(image, self._as_bytes)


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
