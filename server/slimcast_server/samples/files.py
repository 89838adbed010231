"""Finding the samples in a file or a folder."""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from slimcast_client import images
from slimcast_client.tensor_files import TENSOR_SUFFIXES
from slimcast_codec.description import Port, Preprocessing
from slimcast_server.errors import SamplesError
from slimcast_server.graphs import Tensors
from slimcast_server.samples.folders import list_files
from slimcast_server.samples.labels import read_labels
from slimcast_server.samples.tensor_files import TensorFile


@dataclass(frozen=True)
class Sample:
    name: str
    feed: Tensors
    label: str | None = None


@dataclass(frozen=True)
class SampleFiles:
    root: Path
    names: tuple[str, ...]  # relative to the root
    are_images: bool
    labels: Path | None = None

    def paths(self) -> Iterator[Path]:
        yield from (self.root / name for name in self.names)
        yield from [self.labels] if self.labels else []

    def shuffled(
        self, ports: Sequence[Port], how: Preprocessing | None, most: int
    ) -> Iterator[Sample]:
        """Yield the samples in a repeatable random order, so the first `most` stand for all."""
        if unfed := [port.name for port in ports if port.dtype == "other"]:
            raise SamplesError(f"Input {unfed[0]!r} is not a tensor of numbers; use --lossless.")
        if not self.are_images:
            return self._tensors(ports, most)
        assert how is not None
        return self._images(ports[0].name, how)

    def _images(self, port: str, how: Preprocessing) -> Iterator[Sample]:
        if self.labels:
            labels = read_labels(self.labels, self.names)
        else:
            labels = {name: name.split("/")[-2] for name in self.names if "/" in name}
        for name in random.Random(0).sample(self.names, len(self.names)):
            pixels = images.preprocess(images.read_image(self.root / name), how)
            yield Sample(name, {port: pixels[None]}, labels.get(name))

    def _tensors(self, ports: Sequence[Port], most: int) -> Iterator[Sample]:
        rng, names = random.Random(0), self.names
        share = -(-most // len(names))
        for name in rng.sample(names, len(names)):
            file = TensorFile(self.root / name, ports)
            for row in rng.sample(range(len(file)), min(len(file), share)):
                yield Sample(f"{name}[{row}]", file[row])


def find_samples(path: Path) -> SampleFiles:
    if not path.is_dir():
        path.stat()
        if path.suffix.lower() not in TENSOR_SUFFIXES:
            raise SamplesError(f"{path} is not samples; give a folder of images, a .npy or a .npz.")
        return SampleFiles(path.parent, (path.name,), are_images=False)
    names = sorted(list_files(path), key=lambda name: (name.casefold(), name))
    pictures, tensors = (
        tuple(name for name in names if Path(name).suffix.lower() in suffixes)
        for suffixes in (images.SUFFIXES, TENSOR_SUFFIXES)
    )
    if not pictures and not tensors:
        raise SamplesError(f"{path} holds no images and no .npy or .npz files; add samples.")
    if len(tensors) > len(pictures):
        return SampleFiles(path, tensors, are_images=False)
    labels = next((path / name for name in names if name.casefold() == "labels.csv"), None)
    return SampleFiles(path, pictures, True, labels)
