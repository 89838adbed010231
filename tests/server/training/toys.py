"""Small models, and images whose class is their colour, that train in a second."""

import itertools
import os
import signal
from pathlib import Path

import numpy as np
from PIL import Image
from torch import nn

COLOURS = {"blue": (40, 40, 200), "green": (40, 200, 40), "red": (200, 40, 40)}
SIDE = 8
CLASSIFIER = f"{__name__}:classifier"
FATAL_STEP = "SLIMCAST_TEST_FATAL_STEP"


def classifier(width: int = 8) -> nn.Module:
    """Its process dies in the middle of the training step that `FATAL_STEP` names, if set."""
    model = nn.Sequential(
        nn.Conv2d(3, width, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(width, width, 3, padding=1, bias=False),
        nn.BatchNorm2d(width),
        nn.ReLU(),
        nn.Conv2d(width, width, 3, stride=2),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Dropout(0.1),
        nn.Linear(width, len(COLOURS)),
    )
    model.register_forward_pre_hook(fatal_hook())
    return model


def fatal_hook():
    steps = itertools.count(1)

    def die(module: nn.Module, _: object) -> None:
        if module.training and str(next(steps)) == os.environ.get(FATAL_STEP):
            os.kill(os.getpid(), signal.SIGKILL)

    return die


def wide_classifier() -> nn.Module:
    """With enough kernels a layer for `pack` to find bases worth storing."""
    return classifier(24)


def write_images(folder: Path, colour: tuple, count: int, size: tuple = (SIDE, SIDE)) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    first = len(list(folder.iterdir()))
    noise = np.random.default_rng([*colour, count]).normal(0, 25, (count, size[1], size[0], 3))
    for number, pixels in enumerate((noise + colour).clip(0, 255).astype(np.uint8), first):
        Image.fromarray(pixels).save(folder / f"{number}.png")


def write_classes(folder: Path, count: int, colours: dict = COLOURS) -> Path:
    for name, colour in colours.items():
        write_images(folder / name, colour, count)
    return folder


def write_splits(root: Path, count: int) -> Path:
    """`count` images of each class to train on, and 10 to test on."""
    write_classes(root / "train", count)
    write_classes(root / "test", 10)
    return root
