"""The masks that people labelled: PNG files whose values are class numbers."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from slimcast_server.errors import SamplesError

IGNORED = 255  # by custom, for borders and what nobody labelled


def read_mask(path: Path, size: tuple[int, int], classes: int) -> NDArray[np.int32]:
    """Return each pixel's class, or -1 where it is ignored. With two classes, white is class 1."""
    try:
        with Image.open(path, formats=["PNG"]) as image:
            values = np.array(image, np.int32)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise SamplesError(f"{path} cannot be read as a PNG mask; replace it.") from error
    if values.ndim == 3 and (values[..., :3] == values[..., :1]).all():
        values = values[..., 0]
    if values.shape != size[::-1]:
        raise SamplesError(f"{path} is not class numbers of its image's size; export it so.")
    if classes <= IGNORED:
        values[values == IGNORED] = 1 if classes == 2 and not (values == 1).any() else -1
    if values.max() >= classes:
        raise SamplesError(f"{path} has class {values.max()}, and the model has {classes}.")
    return values
