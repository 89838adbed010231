"""Finding the samples in a file or a folder, and reading them as a model's inputs."""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import numpy as np

from slimcast_client.runtimes import InputError
from slimcast_client.serving import TENSOR_SUFFIXES, Inference, convert, read_arrays, samples_in
from slimcast_client.system import local_path
from slimcast_client.vision import SUFFIXES, VIDEO_SUFFIXES, feed_of, is_video
from slimcast_codec.packages.description import Port, Preprocessing
from slimcast_server.errors import SamplesError
from slimcast_server.graphs import Tensors
from slimcast_server.samples.folders import list_files, plain
from slimcast_server.samples.label_places import TEXT_SUFFIXES, possible_labels, without_masks
from slimcast_server.samples.unreadable import ImageReader


@dataclass(frozen=True)
class Origin:
    """Where a sample came from."""

    name: str
    size: tuple[int, int] | None = None  # an image's own width and height
    scene: int | None = None  # equal for samples of one view; every spooled sample has one


@dataclass(frozen=True)
class Sample:
    origin: Origin
    feed: Tensors


@dataclass(frozen=True)
class SampleFiles:
    root: Path
    names: tuple[str, ...]  # relative to the root
    are_images: bool
    others: tuple[str, ...] = ()  # the folder's other files, among which labels may be
    labels: Path | None = None  # where the user says that they are
    videos: tuple[str, ...] = ()  # until `choose_samples` puts frames of them among the names
    scenes: Mapping[str, int] = field(default_factory=dict, compare=False)  # which it also finds

    def paths(self) -> Iterator[Path]:
        """Yield every file that may be read, as a sample or for its labels."""
        labels = (name for name in self.others if name.lower().endswith((*TEXT_SUFFIXES, ".png")))
        yield from (self.root / name for name in (*self.names, *self.videos, *labels))
        if self.labels:
            yield self.labels
        if self.are_images:
            yield from possible_labels(self.root, self.names, self.labels)

    def images(self, ports: Sequence[Port], how: Preprocessing, most: int) -> Iterator[Sample]:
        """Yield `most` of the images, drawn repeatably at random so that they stand for all."""
        reader = ImageReader(self.root, min(len(self.names), most))
        drawn = shuffled(self.names)
        in_order = filter(set(drawn[:most]).__contains__, self.names)  # as videos read quickest
        read = ((name, reader.read(name)) for name in (*in_order, *drawn[most:]))
        for name, image in islice(((name, image) for name, image in read if image), most):
            yield Sample(
                Origin(name, image.size, self.scenes.get(name)), feed_of(image, how, ports)
            )
        reader.report()

    def tensors(self, ports: Sequence[Port], run: Inference, most: int) -> Iterator[Sample]:
        """Yield an even share of `most` samples from each file. `run` runs the model."""
        if unfed := [port.name for port in ports if port.dtype == "other"]:
            raise SamplesError(f"Input {unfed[0]!r} is not a tensor of numbers; use --lossless.")
        rng, share = random.Random(0), -(-most // len(self.names))
        for name in shuffled(self.names, rng):
            try:
                samples = samples_in(read_arrays(self.root / name, ports), ports, run)
                count = len(samples[ports[0].name])
                for row in rng.sample(range(count), min(count, share)):
                    feed = {port.name: _checked(port, samples[port.name][row]) for port in ports}
                    yield Sample(Origin(f"{name}[{row}]"), feed)
            except InputError as error:
                raise SamplesError(f"{self.root / name}: {error}") from error


def find_samples(given: str | Path | SampleFiles, labels: str | Path | None = None) -> SampleFiles:
    """List a file's or a folder's samples. Those that are listed already stay as they are."""
    if isinstance(given, SampleFiles):
        return given
    path, labels = local_path(given), local_path(labels) if labels else None
    if labels:
        labels.stat()
    if not path.is_dir():
        path.stat()
        if is_video(path):
            return SampleFiles(path.parent, (), True, labels=labels, videos=(path.name,))
        if path.suffix.lower() not in TENSOR_SUFFIXES:
            raise SamplesError(
                f"{path} is not samples; give a folder of images, a video, a .npy or a .npz."
            )
        return SampleFiles(path.parent, (path.name,), False, labels=labels)
    names = sorted(list_files(path), key=lambda name: (plain(name), name))
    pictures, videos, tensors = (
        [name for name in names if Path(name).suffix.lower() in suffixes]
        for suffixes in (SUFFIXES, VIDEO_SUFFIXES, TENSOR_SUFFIXES)
    )
    if not (pictures or videos or tensors):
        raise SamplesError(f"{path} holds no images, videos, .npy or .npz files; add samples.")
    if len(tensors) > len(pictures) and len(tensors) >= len(videos):
        return SampleFiles(path, tuple(tensors), False, labels=labels)
    images = dict.fromkeys(without_masks(path, pictures, labels))
    if not images and not videos:
        raise SamplesError(f"{path} holds only masks; give the folder of the images.")
    others = tuple(name for name in names if name not in images)
    return SampleFiles(path, tuple(images), True, others, labels, tuple(videos))


def shuffled(names: Sequence[str], rng: random.Random | None = None) -> list[str]:
    return (rng or random.Random(0)).sample(names, len(names))


def _checked(port: Port, array: np.ndarray) -> np.ndarray:
    """Return one sample in the port's type. It may be a row of the batch that the port takes."""
    array = convert(port.name, np.array(array, order="C"), np.dtype(port.dtype))
    if not port.fits(array.shape) and not port.fits((port.fixed_batch or 1, *array.shape[1:])):
        raise InputError(
            f"A sample has the shape {array.shape}, and input {port.name!r} {port.shape}; stack "
            "the samples along the first axis."
        )
    if not np.isfinite(array).all():
        raise InputError("A sample contains NaN or infinity; remove it.")
    return array
