"""The samples that a command works with: read once, and kept on disk."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, islice
from typing import IO, overload

import numpy as np
import onnx

from slimcast_codec.packages.description import Port, Preprocessing
from slimcast_server.errors import SamplesError
from slimcast_server.graphs import Runner, Tensors, input_ports, observed_tensors
from slimcast_server.progress import Progress
from slimcast_server.samples.choosing import choose_samples
from slimcast_server.samples.files import Origin, Sample, SampleFiles
from slimcast_server.samples.looks import Look
from slimcast_server.samples.scenes import SceneFinder
from slimcast_server.samples.spool import Spool

MAX_SAMPLES = 1024  # more cost time and change the package very little
OBJECTS_TO_EMPTY = 3  # frames with objects for each without, which shows what is falsely found


@dataclass(frozen=True)
class Feeds(Sequence[Tensors]):
    """Some of the spooled samples, in batches of the size that the model takes."""

    spool: Spool
    origins: tuple[Origin, ...]  # of everything in the spool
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

    @property
    def scenes(self) -> int:
        return len(self.scene_sizes)

    @property
    def scene_sizes(self) -> list[int]:
        """The number of samples of each scene."""
        return [*Counter(self.origins[entry].scene for entry in chain(*self.batches)).values()]

    def origins_of(self, batch: int) -> list[Origin]:
        return [self.origins[entry] for entry in self.batches[batch]]


def load_samples(
    files: SampleFiles,
    model: onnx.ModelProto,
    how: Preprocessing | None,
    file: IO[bytes],
    progress: Progress,
    most: int = MAX_SAMPLES,
) -> Feeds:
    """Read up to `most` samples as the model's inputs. Images need to be told `how`."""
    ports = input_ports(model)
    if files.are_images:
        assert how is not None
        samples = choose_samples(files, most, progress).images(ports, how, most)
    else:
        runner = cache(lambda: Runner(model, observed_tensors(model)))  # most files need no run
        samples = islice(files.tensors(ports, lambda feed: runner()(feed), most), most)
    return spool_samples(progress(samples, "Reading samples"), ports, file)


def spool_samples(samples: Iterable[Sample], ports: Sequence[Port], file: IO[bytes]) -> Feeds:
    """Keep the samples in `file`, in batches of the size that the model takes.

    Copies count once, since a copy on both sides of a split would flatter the drift.
    The order follows the contents, so that renaming the files changes nothing.
    Samples that do not say their scene are given one.
    """
    spool, origins, entries, sizes = Spool(file), [], {}, set()
    finder = SceneFinder()
    for sample in samples:
        digest = hashlib.sha256()
        for array in sample.feed.values():
            digest.update(array.tobytes())
        if digest.digest() not in entries:
            entries[digest.digest()] = len(spool)
            spool.append(sample.feed)
            if (scene := sample.origin.scene) is None:
                scene = finder.add(Look.of_tensors(sample.feed))
            origins.append(replace(sample.origin, scene=scene))
            sizes.add(_batch_size(ports, sample.feed))
    if len(sizes) != 1:
        raise SamplesError(
            "Some samples are single inputs and others are whole batches; save them all the same "
            "way."
        )
    (size,) = sizes
    order = [entries[key] for key in sorted(entries)]
    if len(order) < size:
        raise SamplesError(f"The model takes batches of {size} samples; give at least that many.")
    return Feeds(spool, tuple(origins), _batched(order, size))


def preferring_objects(
    feeds: Feeds, count: Callable[[Tensors], Sequence[int]], fewest: int
) -> Feeds:
    """Leave out most of a camera's empty frames, but keep every scene and `fewest` samples.

    `count` gives the number of objects that a detector finds in each row of a batch.
    """
    if feeds.scenes == feeds.samples or feeds.samples <= fewest:
        return feeds
    entries, size = [entry for batch in feeds.batches for entry in batch], len(feeds.batches[0])
    counts = (each for feed in feeds for each in (count(feed) if size > 1 else [sum(count(feed))]))
    kept = {entry for entry, objects in zip(entries, counts, strict=True) if objects}
    wanted = max(fewest, len(kept) + len(kept) // OBJECTS_TO_EMPTY)
    one_of_each = {feeds.origins[entry].scene: entry for entry in (*entries, *sorted(kept))}
    kept.update(one_of_each.values())
    wanted = -(-max(wanted, len(kept)) // size) * size
    kept.update([entry for entry in entries if entry not in kept][: wanted - len(kept)])
    return replace(feeds, batches=_batched([entry for entry in entries if entry in kept], size))


def _batched(entries: Sequence[int], size: int) -> tuple[tuple[int, ...], ...]:
    starts = range(0, len(entries) - size + 1, size)
    return tuple(tuple(entries[start : start + size]) for start in starts)


def _batch_size(ports: Sequence[Port], feed: Tensors) -> int:
    """How many such samples make a feed."""
    sizes = {port.fixed_batch // len(feed[port.name]) for port in ports if port.fixed_batch}
    if len(sizes) > 1:
        raise SamplesError(
            "The model's inputs share no batch size; give arrays that stack whole inputs along a "
            "new first axis."
        )
    return sizes.pop() if sizes else 1
