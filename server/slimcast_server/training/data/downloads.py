"""The papers' data sets, which torchvision downloads, as folders of images like any other."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from PIL import Image

from slimcast_server.errors import gist
from slimcast_server.training.errors import DataError

MIRRORED = {"cifar10": True, "cifar100": True, "svhn": False}  # whether a mirror keeps the class


def cache_folder() -> Path:
    return Path(torch.hub.get_dir(), "datasets")


def downloaded(data: Path | str) -> tuple[Path, bool]:
    """Return the data set's folder in torch's cache, and whether its images may be mirrored."""
    name, cache = str(data).lower().replace("-", ""), cache_folder()
    if name not in MIRRORED:
        raise DataError(f"{data} is not a folder; give one, or one of {', '.join(MIRRORED)}.")
    if not (folder := cache / f"{name}-images").exists():
        cache.mkdir(parents=True, exist_ok=True)
        try:
            with TemporaryDirectory(dir=cache) as scratch:
                for split in ("train", "test"):
                    _save(name, cache, Path(scratch, name, split))
                Path(scratch, name).rename(folder)
        except (OSError, RuntimeError) as error:
            raise DataError(
                f"{name} could not be fetched into {cache} ({gist(error)}); "
                "check the network, or give a folder of images."
            ) from error
    return folder, MIRRORED[name]


def _save(name: str, cache: Path, split: Path) -> None:
    """CIFAR's files are pickles. torchvision opens each only if it has the published checksum."""
    from torchvision import datasets  # seconds that a folder need not wait for

    with redirect_stdout(sys.stderr):  # some versions print their progress
        if name == "svhn":
            svhn = datasets.SVHN(cache, split.name, download=True)
            labels, images = list(map(str, svhn.labels)), svhn.data.transpose(0, 2, 3, 1)
        else:
            cifar = getattr(datasets, name.upper())(cache, split.name == "train", download=True)
            labels, images = [cifar.classes[label] for label in cifar.targets], cifar.data
    for number, (label, pixels) in enumerate(zip(labels, images, strict=True)):
        (split / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(split / label / f"{number}.png")
