"""Unlabelled frames, streamed from disk as crops, flips and mosaics."""

import math
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, count, islice
from random import Random
from statistics import mean
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from slimcast_client.vision import Placement, preprocess
from slimcast_codec.packages.description import Preprocessing
from slimcast_server.samples import ImageReader, SampleFiles
from slimcast_server.training.data.batches import as_input, as_pixels

CACHED_BYTES = 1 << 30
DETAIL = 1.5  # frames are kept at up to this many times the size at which the model sees them
# With this few frames or fewer they are altered most, and with this many or more, least.
FEW, MANY = 2000, 50_000
LEAST_BOLDNESS = 0.15
MOST_TURNS = 11  # in a pass: a frame has one, and two more for each object
# At their boldest: the share of mosaics, the greatest zoom, and the greatest change of colour.
MOSAICS, ZOOM, TINT = 0.6, 1.8, 0.3


class Frames:
    """Draws altered views of frames, as the model's input. Only a bounded cache is in memory."""

    def __init__(
        self,
        files: SampleFiles,
        how: Preprocessing,
        flip: bool,
        objects: Mapping[str, int] | None = None,
    ) -> None:
        """A frame with more `objects` is drawn more often. One not listed counts as a usual one."""
        turns = {name: min(1 + 2 * n, MOST_TURNS) for name, n in (objects or {}).items()}
        usual = round(mean(turns.values())) if turns else 1
        self._pool = [name for name in files.names for _ in range(turns.get(name, usual))]
        self.names, self._how, self._flip = files.names, how, flip
        self._reader = ImageReader(files.root, len(files.names))
        usual_bytes = 4 * DETAIL**2 * how.height * how.width
        self._frame = lru_cache(int(CACHED_BYTES / usual_bytes) + 1)(self._read)
        self._boldness = float(
            np.interp(math.log(len(self.names)), np.log([FEW, MANY]), [1, LEAST_BOLDNESS])
        )
        self._as_bytes = as_pixels(how, "float32")

    def loader(self, steps: int, batch_size: int) -> DataLoader[Tensor]:
        return DataLoader(
            _Stream(self, steps, batch_size), None, pin_memory=torch.cuda.is_available()
        )

    def batch(self, size: int, seed: int) -> Tensor:
        return next(self.batches(size, seed))

    def batches(self, size: int, seed: int) -> Iterator[Tensor]:
        """Yield batches without end. Each pass has every frame, with others in its mosaics."""
        rng = Random(seed)
        order = chain.from_iterable(rng.sample(self._pool, len(self._pool)) for _ in count())
        workers = os.cpu_count() if torch.cuda.is_available() else torch.get_num_threads()
        with ThreadPoolExecutor(workers) as threads:
            each = threads.map if workers != 1 else map
            while True:
                seeds = [rng.getrandbits(64) for _ in range(size)]
                pixels = np.stack(list(each(self._view, islice(order, size), seeds)))
                yield self._as_input(torch.from_numpy(pixels), rng)

    def report(self) -> None:
        self._reader.report()

    def _view(self, name: str, seed: int) -> NDArray[Any]:
        rng, how = Random(seed), self._how
        if rng.random() < MOSAICS * self._boldness**2:
            view = Image.new("RGB", (how.width, how.height))
            x, y = (round(side * rng.uniform(0.25, 0.75)) for side in view.size)
            names = [name, *rng.choices(self._pool, k=3)]
            for left, right in ((0, x), (x, how.width)):
                for top, bottom in ((0, y), (y, how.height)):
                    tile = self._crop(names.pop(), (right - left, bottom - top), rng, 1 / ZOOM)
                    view.paste(tile, (left, top))
        elif rng.random() < self._boldness / 2:
            view = self._crop(name, (how.width, how.height), rng, 1.0)
        else:
            view = self._nearly_whole(name, rng)
        return preprocess(view, self._as_bytes)

    def _nearly_whole(self, name: str, rng: Random) -> Image.Image:
        """The frame less a margin, which the model's own preprocessing then pads or crops."""
        frame, margin = self._some_frame(name, rng), 0.1
        width, height = frame.size
        left, top, right, bottom = (round(s * margin * rng.random() ** 2) for s in 2 * frame.size)
        return self._flipped(frame.crop((left, top, width - right, height - bottom)), rng)

    def _crop(
        self, name: str, size: tuple[int, int], rng: Random, least_zoom: float
    ) -> Image.Image:
        """A part of the frame that fills `size`, at about the scale at which the model sees it."""
        frame = self._some_frame(name, rng)
        place = Placement.of(frame.size, self._how)
        zoom = math.exp(self._boldness * rng.uniform(math.log(least_zoom), math.log(ZOOM)))
        zoom = max(zoom, size[0] / place.width, size[1] / place.height)
        shares = size[0] / (zoom * place.width), size[1] / (zoom * place.height)
        width, height = (
            min(share, 1) * side for share, side in zip(shares, frame.size, strict=True)
        )
        left, top = rng.random() * (frame.width - width), rng.random() * (frame.height - height)
        box = left, top, left + width, top + height
        return self._flipped(frame.resize(size, Image.Resampling.BILINEAR, box), rng)

    def _flipped(self, image: Image.Image, rng: Random) -> Image.Image:
        flips = self._flip and rng.random() < 0.5
        return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if flips else image

    def _some_frame(self, name: str, rng: Random) -> Image.Image:
        while (frame := self._frame(name)) is None:
            name = rng.choice(self.names)
        return frame

    def _read(self, name: str) -> Image.Image | None:
        if (frame := self._reader.read(name)) is None:
            return None
        place = Placement.of(frame.size, self._how)
        share = DETAIL * max(place.width / frame.width, place.height / frame.height)
        size = max(round(frame.width * share), 1), max(round(frame.height * share), 1)
        return frame.resize(size, Image.Resampling.BILINEAR, reducing_gap=2) if share < 1 else frame

    def _as_input(self, pixels: Tensor, rng: Random) -> Tensor:
        """Change the brightness and the colours of pixels, (batch, height, width, channels)."""
        noise = torch.Generator().manual_seed(rng.getrandbits(63))
        light, colour = (
            2 * torch.rand(len(pixels), 1, 1, n, generator=noise) - 1 for n in (1, pixels.shape[3])
        )
        pixels.mul_(1 + TINT * self._boldness * (light + colour / 3)).clamp_(0, 255)
        return as_input(pixels, self._how)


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
