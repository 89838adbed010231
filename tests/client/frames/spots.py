"""A tiny detector of coloured squares, and frames that show them."""

import numpy as np
from msgspec.structs import replace
from PIL import Image

from slimcast_codec.packages.description import Columns, Head, Preprocessing
from slimcast_codec.packages.package import Package
from slimcast_codec.releases.records import Blob, Release
from tests.support.graphs import Builder
from tests.support.packages import package_of

SIDE, GRID = 64, 4
NAMES = ("red", "green", "blue")


def detector(path, colours=(0, 1, 2), blind=(), side=SIDE, lax=False, **described):
    """Class n is `colours[n]`, unless it is `blind` to that. A `lax` self-test passes anything."""
    b, cell, count = Builder(), side // GRID, len(colours)
    pooled = b.AveragePool("x", kernel_shape=[cell, cell], strides=[cell, cell])
    weights = b.constant(14 * np.eye(3)[list(colours), :, None, None])
    scores = b.Sigmoid(
        b.Conv(pooled, weights, b.constant([-11 - 9 * (c in blind) for c in colours]))
    )
    centres = (np.mgrid[:GRID, :GRID][::-1].reshape(1, 2, -1) + 0.5) * cell
    boxes = b.constant(np.concatenate([centres, np.full_like(centres, cell)], 1))
    b.Concat(boxes, b.Reshape(scores, b.constant([1, count, -1], "int64")), axis=1, out="y")
    model = b.model({"x": [1, 3, side, side]}, {"y": [1, 4 + count, GRID**2]})
    parts = {
        "boxes": Columns("y", 4 + count, 0, 4),
        "scores": Columns("y", 4 + count, 4, 4 + count),
    }
    described = {
        "task": "detector",
        "head": Head(kind="yolov8", columns_first=True, overlap=0.7, **parts),
        "preprocessing": Preprocessing(side, side, "stretch"),
        "class_names": tuple(NAMES[colour] for colour in colours),
        **described,
    }
    package_of(model, path, **described)
    if lax:
        with Package(path) as package:
            test = package.description.self_test
        sketches = tuple(replace(sketch, tolerance=1e9) for sketch in test.sketches)
        package_of(model, path, self_test=replace(test, sketches=sketches), **described)
    return path


def stored(repo, **options):
    """Put a detector in the store, without offering it."""
    with Package(path := detector(repo.folder / "draft.slim", **options)) as package:
        model = Blob(package.model_sha256, package.model_bytes)
    return Release(repo.add_blob(path.read_bytes()), package.version, model)


def frame(index, place=None):
    """A square of colour `index % 3`, in a cell of its own, on a background of its own."""
    coarse = np.random.default_rng(index).integers(0, 90, (8, 8, 3), np.uint8)
    pixels, cell = coarse.repeat(8, 0).repeat(8, 1), SIDE // GRID
    y, x = divmod(index % GRID**2 if place is None else place, GRID)
    pixels[y * cell : (y + 1) * cell, x * cell : (x + 1) * cell, index % 3] = 255
    return pixels


def write_frames(folder, frames=None):
    folder.mkdir(exist_ok=True)
    for index, pixels in enumerate(map(frame, range(24)) if frames is None else frames):
        Image.fromarray(pixels).save(folder / f"{index}.png")
    return folder
