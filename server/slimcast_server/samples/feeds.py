"""The samples that a command works with: read once, and kept on disk."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice
from typing import IO, overload

import numpy as np
import onnx

from slimcast_codec.packages.description import Port, Preprocessing
from slimcast_server.errors import SamplesError
from slimcast_server.graphs import Runner, Tensors, input_ports, observed_tensors
from slimcast_server.progress import Progress
from slimcast_server.samples.files import Origin, Sample, SampleFiles
from slimcast_server.samples.spool import Spool

MAX_SAMPLES = 1024  # more cost time and change the package very little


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
        samples = files.images(ports, how, most)
    else:
        runner = cache(lambda: Runner(model, observed_tensors(model)))  # most files need no run
        samples = islice(files.tensors(ports, lambda feed: runner()(feed), most), most)
    return spool_samples(progress(samples, "Reading samples"), ports, file)


def spool_samples(samples: Iterable[Sample], ports: Sequence[Port], file: IO[bytes]) -> Feeds:
    """Keep the samples in `file`, in batches of the size that the model takes.

    Copies count once, since a copy on both sides of a split would flatter the drift.
    The order follows the contents, so that renaming the files changes nothing.
    """
    spool, origins, entries, sizes = Spool(file), [], {}, set()
    for sample in samples:
        digest = hashlib.sha256()
        for array in sample.feed.values():
            digest.update(array.tobytes())
        if digest.digest() not in entries:
            entries[digest.digest()] = len(spool)
            spool.append(sample.feed)
            origins.append(sample.origin)
            sizes.add(_batch_size(ports, sample.feed))
    if len(sizes) != 1:
        raise SamplesError("The samples are not all rows or all whole batches; save them alike.")
    (size,) = sizes
    order = [entries[key] for key in sorted(entries)]
    batches = (
        tuple(order[start : start + size]) for start in range(0, len(order) - size + 1, size)
    )
    if len(order) < size:
        raise SamplesError(f"The model takes batches of {size} samples; give at least that many.")
    return Feeds(spool, tuple(origins), tuple(batches))


def _batch_size(ports: Sequence[Port], feed: Tensors) -> int:
    """How many such samples make a feed."""
    sizes = {port.fixed_batch // len(feed[port.name]) for port in ports if port.fixed_batch}
    if len(sizes) > 1:
        raise SamplesError(
            "The model's inputs share no batch size; give arrays that stack whole inputs along a "
            "new first axis."
        )
    return sizes.pop() if sizes else 1
