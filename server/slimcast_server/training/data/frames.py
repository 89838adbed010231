"""Unlabelled frames, streamed from disk as batches of altered views."""

import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain, count, islice
from random import Random
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from slimcast_client.vision import preprocess
from slimcast_codec.packages.description import Preprocessing
from slimcast_server.samples import SampleFiles, Views
from slimcast_server.training.data.batches import as_input, as_pixels


class Frames:
    """Gives `Views` of frames as the model's input."""

    def __init__(
        self,
        files: SampleFiles,
        how: Preprocessing,
        flip: bool,
        objects: Mapping[str, int] | None = None,
    ) -> None:
        self._views, self._how = Views(files, how, flip, objects), how
        self._as_bytes = as_pixels(how, "float32")

    def loader(self, steps: int, batch_size: int) -> DataLoader[Tensor]:
        return DataLoader(
            _Stream(self, steps, batch_size), None, pin_memory=torch.cuda.is_available()
        )

    def batch(self, size: int, seed: int) -> Tensor:
        return next(self.batches(size, seed))

    def batches(self, size: int, seed: int) -> Iterator[Tensor]:
        """Yield batches without end. Each pass has every frame, with others in its mosaics."""
        rng, pool = Random(seed), self._views.pool
        order = chain.from_iterable(rng.sample(pool, len(pool)) for _ in count())
        workers = os.cpu_count() if torch.cuda.is_available() else torch.get_num_threads()
        with ThreadPoolExecutor(workers) as threads:
            each = threads.map if workers != 1 else map
            while True:
                seeds = [rng.getrandbits(64) for _ in range(size)]
                pixels = np.stack(list(each(self._pixels, islice(order, size), seeds)))
                yield as_input(self._relit(torch.from_numpy(pixels), rng), self._how)

    def report(self) -> None:
        self._views.report()

    def _pixels(self, name: str, seed: int) -> NDArray[Any]:
        return preprocess(self._views.view(name, seed, relit=False), self._as_bytes)

    def _relit(self, pixels: Tensor, rng: Random) -> Tensor:
        """Change a whole batch's light.

        A run that resumes fits its cuts again on these very pixels, so what a seed gives is fixed.
        """
        noise = torch.Generator().manual_seed(rng.getrandbits(63))
        light, colour = (
            2 * torch.rand(len(pixels), 1, 1, n, generator=noise) - 1 for n in (1, pixels.shape[3])
        )
        return pixels.mul_(1 + self._views.tint * (light + colour / 3)).clamp_(0, 255)


@dataclass
class _Stream(IterableDataset[Tensor]):
    """An epoch of batches. The loop seeds torch for each epoch and process, so they all differ."""

    frames: Frames
    steps: int
    batch_size: int

    def __len__(self) -> int:
        return self.steps

    def __iter__(self) -> Iterator[Tensor]:
        return islice(
            self.frames.batches(self.batch_size, int(torch.randint(1 << 62, ()))), self.steps
        )
