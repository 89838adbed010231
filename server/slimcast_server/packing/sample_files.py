"""Finding the samples in a file or a folder."""

from __future__ import annotations

import os
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from slimcast_client import images
from slimcast_codec.description import Port, Preprocessing
from slimcast_server.packing import tensor_files
from slimcast_server.packing.errors import SamplesError
from slimcast_server.packing.labels import read_labels
from slimcast_server.packing.runner import Tensors
from slimcast_server.packing.tensor_files import TensorFile

MAX_FILES = 5_000_000  # four times ImageNet
_NOT_SAMPLES = (".", "__MACOSX", "@eaDir")  # hidden files, and the folders of archivers and NASes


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
        """In a random but repeatable order, so that the first `most` stand for all."""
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
        if path.suffix.lower() not in tensor_files.SUFFIXES:
            raise SamplesError(f"{path} is not samples; give a folder of images, a .npy or a .npz.")
        return SampleFiles(path.parent, (path.name,), are_images=False)
    names = sorted(_walk(path), key=lambda name: (name.casefold(), name))
    pictures, tensors = (
        tuple(name for name in names if Path(name).suffix.lower() in suffixes)
        for suffixes in (images.SUFFIXES, tensor_files.SUFFIXES)
    )
    if not pictures and not tensors:
        raise SamplesError(f"{path} holds no images and no .npy or .npz files; add samples.")
    if len(tensors) > len(pictures):
        return SampleFiles(path, tensors, are_images=False)
    labels = next((path / name for name in names if name.casefold() == "labels.csv"), None)
    return SampleFiles(path, pictures, True, labels)


def _walk(root: Path) -> Iterator[str]:
    seen, count = {root.resolve()}, 0
    for folder, folders, files in os.walk(root, followlinks=True):
        here = Path(folder)
        targets = {(here / name).resolve(): name for name in sorted(folders, reverse=True)}
        folders[:] = [n for t, n in targets.items() if t not in seen and _is_wanted(n)]
        seen.update(targets)
        if (count := count + len(files)) > MAX_FILES:
            raise SamplesError(f"{root} holds over {MAX_FILES} files; give a smaller folder.")
        yield from ((here / n).relative_to(root).as_posix() for n in files if _is_wanted(n))


def _is_wanted(name: str) -> bool:
    return not name.startswith(_NOT_SAMPLES)
