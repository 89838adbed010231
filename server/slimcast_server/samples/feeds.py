"""The samples that a command works with: read once, kept on disk, and split three ways."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import IO, overload

import numpy as np
from numpy.typing import NDArray

from slimcast_codec.description import Port
from slimcast_server.errors import SamplesError
from slimcast_server.graphs import Tensors
from slimcast_server.samples.files import Sample
from slimcast_server.samples.labels import class_indices
from slimcast_server.samples.spool import Spool

MIN_SAMPLES = 64  # 16 to search on and 16 to check on: fewer say little about a mean
MIN_BATCHES = 8  # the same, for a model with a large fixed batch
MAX_SAMPLES = 1024  # more cost time and change the package very little
WEIGHING_SAMPLES = 32  # an error of a third in a layer's sensitivity costs only 0.005 bit a weight


@dataclass(frozen=True)
class Feeds(Sequence[Tensors]):
    """Some of the spooled samples, in batches of the size that the model takes."""

    spool: Spool
    names: tuple[str, ...]  # of everything in the spool, as are the labels
    labels: tuple[str | None, ...]
    batches: tuple[tuple[int, ...], ...]

    def __len__(self) -> int:
        return len(self.batches)

    @overload
    def __getitem__(self, index: int) -> Tensors: ...
    @overload
    def __getitem__(self, index: slice) -> Feeds: ...
    def __getitem__(self, index: int | slice) -> Tensors | Feeds:
        if isinstance(index, slice):
            return replace(self, batches=self.batches[index])
        first, *rest = (self.spool[entry] for entry in self.batches[index])
        if not rest:
            return first
        if any(r[name].shape != first[name].shape for r in rest for name in first):
            raise SamplesError("The model has a fixed batch, so give samples of one shape.")
        return {name: np.concatenate([first[name], *(r[name] for r in rest)]) for name in first}

    @property
    def samples(self) -> int:
        return sum(map(len, self.batches))

    def truth(self, class_names: Sequence[str], classes: int) -> NDArray[np.intp]:
        """Each sample's class, in the order of the batches, or -1 where that is not known."""
        labels = [self.labels[entry] for batch in self.batches for entry in batch]
        meaning = class_indices(set(filter(None, labels)), class_names, classes)
        return np.array([meaning.get(label or "", -1) for label in labels])


@dataclass(frozen=True)
class Splits:
    calibration: Feeds  # fits the grids
    # These weigh the layers. On its own calibration samples, a layer's rounding looks too good.
    weighing: Feeds
    search: Feeds  # chooses the step; it begins with those that weigh
    check: Feeds  # gives the drift that is reported


def spool_samples(samples: Iterable[Sample], ports: Sequence[Port], file: IO[bytes]) -> Feeds:
    """Keep the samples in `file`, in batches of the size that the model takes.

    Copies count once, since a copy on both sides of a split would flatter the drift.
    The order follows the contents, so that renaming the files changes nothing.
    """
    spool, names, labels, entries, size = Spool(file), [], [], {}, 1
    for sample in islice(samples, MAX_SAMPLES):
        digest = hashlib.sha256()
        for array in sample.feed.values():
            digest.update(array.tobytes())
        if digest.digest() not in entries:
            entries[digest.digest()] = len(spool)
            spool.append(sample.feed)
            names.append(sample.name)
            labels.append(sample.label)
            size = _batch_size(ports, sample.feed)
    order = [entries[key] for key in sorted(entries)]
    batches = (
        tuple(order[start : start + size]) for start in range(0, len(order) - size + 1, size)
    )
    if len(order) < size:
        raise SamplesError(f"The model takes batches of {size} samples; give at least that many.")
    return Feeds(spool, tuple(names), tuple(labels), tuple(batches))


def split(feeds: Feeds, searching: bool) -> Splits:
    """Divide the samples by their use. Unless `searching` for a drift, more of them calibrate."""
    needed = max(MIN_SAMPLES, MIN_BATCHES * len(feeds.batches[0]))
    if feeds.samples < needed:
        raise SamplesError(
            f"There are {feeds.samples} different samples, too few to measure the loss; "
            f"give at least {needed}, or use --lossless."
        )
    quarter = len(feeds) // 4
    search = feeds[quarter : 2 * quarter]
    weighing = search[: -(-WEIGHING_SAMPLES // len(feeds.batches[0]))]
    calibration = feeds[quarter + len(search if searching else weighing) :]
    return Splits(calibration, weighing, search, feeds[:quarter])


def _batch_size(ports: Sequence[Port], feed: Tensors) -> int:
    """How many such samples make a feed."""
    sizes = {
        port.shape[0] // len(feed[port.name])
        for port in ports
        if port.shape and isinstance(port.shape[0], int)
    }
    if len(sizes) > 1:
        raise SamplesError(
            "The model's inputs share no batch size; give arrays that stack whole inputs along a "
            "new first axis."
        )
    return sizes.pop() if sizes else 1
