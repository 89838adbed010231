"""The demo's photos. They come in scikit-image's wheel, and are CC0 or in the public domain."""

from __future__ import annotations

import random
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

from PIL import Image

from slimcast_client.vision import read_image

CAT = "chelsea.png"  # which is never a sample
PHOTOS = ("astronaut.png", "camera.png", "coffee.png", "coins.png", "rocket.jpg", "brick.png")
UNSEEN_PHOTOS = (CAT, "clock_motion.png", "grass.png", "hubble_deep_field.jpg")


def photo(name: str) -> Image.Image:
    return read_image(Path(str(files("skimage") / "data" / name)))


def photo_crops(folder: Path, each: int = 32, names: Sequence[str] = PHOTOS) -> Path:
    folder.mkdir(exist_ok=True)
    rng = random.Random(0)
    for name in names:
        whole = photo(name)
        for index in range(each):
            side = round(min(whole.size) * rng.uniform(0.5, 1))
            left, top = (rng.randint(0, length - side) for length in whole.size)
            crop = whole.crop((left, top, left + side, top + side))
            crop.save(folder / f"{Path(name).stem}-{index:02}.jpg", quality=90)
    return folder
