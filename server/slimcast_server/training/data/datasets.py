"""What `--data` names: a folder, or one of the papers' data sets, which torchvision downloads."""

import sys
from contextlib import redirect_stdout
from pathlib import Path

import torch

from slimcast_client.paths import local_path
from slimcast_server.errors import gist
from slimcast_server.training.data.folders import read_folder
from slimcast_server.training.data.splits import Sample, Splits, complete
from slimcast_server.training.errors import DataError

DOWNLOADS = ("cifar10", "cifar100", "svhn")


def load_splits(data: Path | str) -> Splits:
    """A folder wins over a data set of the same name."""
    if local_path(data).is_dir():
        return read_folder(local_path(data))
    name = str(data).lower().replace("-", "")
    if name not in DOWNLOADS:
        raise DataError(f"{data} is not a folder; give one, or one of {', '.join(DOWNLOADS)}.")
    cache = Path(torch.hub.get_dir()) / "datasets"
    try:
        classes, train = _download(name, cache, "train")
        _, test = _download(name, cache, "test")
    except (OSError, RuntimeError) as error:
        raise DataError(
            f"{name} could not be fetched into {cache} ({gist(error)}); "
            "check the network, or give a folder of images."
        ) from error
    return complete(classes, train, test=test, flip=name != "svhn")


def _download(name: str, cache: Path, split: str) -> tuple[list[str], list[Sample]]:
    """CIFAR's files are pickles. torchvision opens each only if it has the published checksum."""
    import torchvision  # seconds that a folder need not wait for

    with redirect_stdout(sys.stderr):  # some versions print their progress
        if name == "svhn":
            svhn = torchvision.datasets.SVHN(cache, split, download=True)
            classes, labels = [str(digit) for digit in range(10)], svhn.labels
            images = svhn.data.transpose(0, 2, 3, 1)
        else:
            cifar = getattr(torchvision.datasets, name.upper())
            cifar = cifar(cache, train=split == "train", download=True)
            classes, labels, images = cifar.classes, cifar.targets, cifar.data
    return classes, [Sample(str(i), images[i], int(label)) for i, label in enumerate(labels)]
