"""The whole way through, on a pretrained ResNet-18, with no account and no data set."""

from __future__ import annotations

import logging
import random
import time
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import timm
import torch
from PIL import Image
from timm.data.imagenet_info import ImageNetInfo

from slimcast_client import Device
from slimcast_client.answers import Prediction
from slimcast_client.images import read_image
from slimcast_client.paths import local_path
from slimcast_codec.errors import SlimcastError
from slimcast_server.packing import Packed, pack
from slimcast_server.progress import Progress, silent
from slimcast_server.publishing import keygen, publish
from slimcast_server.training import export_onnx

log = logging.getLogger(__name__)

MODEL, NAME = "resnet18.a1_in1k", "resnet18"
# Photos in scikit-image's wheel, all CC0 or in the public domain. The cat is never a sample.
CAT = "chelsea.png"
PHOTOS = ("astronaut.png", "camera.png", "coffee.png", "coins.png", "rocket.jpg", "brick.png")
CROPS_PER_PHOTO = 32


@dataclass(frozen=True)
class Demonstration:
    packed: Packed
    own_data: bool
    store: Path
    device: Path
    update_seconds: float  # to verify, rebuild and self-test
    photo: Path
    predictions: list[Prediction]


def demo(
    folder: str | Path, data: str | Path | None = None, progress: Progress = silent
) -> Demonstration:
    """Everything is left in `folder`, to try the commands on."""
    folder = local_path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    model, package = folder / f"{NAME}.onnx", folder / f"{NAME}.slim"
    store, device, key = folder / "store", folder / "device", folder / "demo.key"
    if not key.exists():
        if any(folder.iterdir()):
            raise SlimcastError(f"{folder} holds other files; give the demo a new --dir.")
        keygen(key.with_suffix(""))

    log.info("Fetching timm's %s and exporting it to %s.", MODEL, model)
    export_pretrained(MODEL, model)
    packed = pack(
        model,
        package,
        data=data or photo_crops(folder / "samples"),
        preprocess="imagenet",
        progress=progress,
    )

    log.info("Signing it, publishing it to %s, and updating %s.", store, device)
    publish(package, store, NAME, key=key)
    started = time.perf_counter()
    Device(device).update(store, NAME, trust=key.with_suffix(".pub"))
    seconds = time.perf_counter() - started

    photo = folder / "cat.png"
    _photo(CAT).save(photo)
    with Device(device).load(NAME) as loaded:
        predictions = loaded.classify(photo, top=3)
    return Demonstration(packed, data is not None, store, device, seconds, photo, predictions)


def export_pretrained(name: str, path: Path) -> None:
    """One of timm's ImageNet classifiers, with its class names."""
    try:
        network = timm.create_model(name, pretrained=True)
    except OSError as error:
        raise SlimcastError(
            f"timm cannot fetch {name} from huggingface.co; check the connection."
        ) from error
    info = ImageNetInfo()
    names = [info.index_to_description(index).partition(",")[0] for index in range(1000)]
    samples = torch.randn(2, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    export_onnx(network, samples, path, class_names=names, task="classifier", force=True)


def photo_crops(folder: Path) -> Path:
    folder.mkdir(exist_ok=True)
    rng = random.Random(0)
    for name in PHOTOS:
        photo = _photo(name)
        for index in range(CROPS_PER_PHOTO):
            side = round(min(photo.size) * rng.uniform(0.5, 1))
            left, top = (rng.randint(0, length - side) for length in photo.size)
            crop = photo.crop((left, top, left + side, top + side))
            crop.save(folder / f"{Path(name).stem}-{index:02}.jpg", quality=90)
    return folder


def _photo(name: str) -> Image.Image:
    return read_image(Path(str(files("skimage") / "data" / name)))
