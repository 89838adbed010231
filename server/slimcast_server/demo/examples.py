"""The models and photos that the demo and the tutorial work on."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from slimcast_client.system import local_path
from slimcast_codec.errors import SlimcastError
from slimcast_server.demo.photos import CAT, UNSEEN_PHOTOS, photo, photo_crops
from slimcast_server.demo.resnet import MODEL, pretrained, resnet
from slimcast_server.graphs import Floats

log = logging.getLogger(__name__)

NAME = "resnet18"
NUDGE = 0.01  # of each weight, at random: it stands in for a light fine-tune
CROPS_PER_PHOTO, CROPS_PER_UNSEEN_PHOTO = 12, 4
TUTORIAL_SIDE = 128  # a third of the usual work, so that no step of the tutorial takes long


@dataclass(frozen=True)
class Examples:
    model: Path
    nudged: Path  # the same model, as if after a light fine-tune
    samples: Path
    unseen: Path  # crops of other photos than the samples'
    photo: Path


def tutorial_files(folder: str | Path) -> Examples:
    """Write what the tutorial needs into `folder`, which must be new or empty."""
    folder = local_path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    refuse_unless_empty(folder)
    return write_examples(folder, TUTORIAL_SIDE)


def refuse_unless_empty(folder: Path) -> None:
    if any(folder.iterdir()):
        raise SlimcastError(f"{folder} holds other files; give the demo a new --dir.")


def write_examples(folder: Path, side: int) -> Examples:
    """The models take images of `side` by `side` pixels."""
    log.info("Fetching %s.", MODEL)
    weights, class_names = pretrained()
    model, nudged = folder / f"{NAME}.onnx", folder / f"{NAME}-nudged.onnx"
    onnx.save(resnet(weights, class_names, side), model)
    onnx.save(resnet(_nudged(weights), class_names, side), nudged)
    photo(CAT).save(cat := folder / "cat.png")
    return Examples(
        model=model,
        nudged=nudged,
        samples=photo_crops(folder / "samples", CROPS_PER_PHOTO),
        unseen=photo_crops(folder / "unseen", CROPS_PER_UNSEEN_PHOTO, UNSEEN_PHOTOS),
        photo=cat,
    )


def _nudged(weights: Mapping[str, Floats]) -> dict[str, Floats]:
    rng = np.random.default_rng(0)
    return {
        name: array * (1 + NUDGE * rng.standard_normal(array.shape, np.float32))
        if array.ndim > 1
        else array
        for name, array in weights.items()
    }
