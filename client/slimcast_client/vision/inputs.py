"""All of a model's inputs for an image: its pixels, and any second inputs that describe it."""

from __future__ import annotations

from typing import Any, Callable, Dict, Optional, Sequence

import numpy as np
from numpy.typing import NDArray

from slimcast_client.vision.images import Picture
from slimcast_client.vision.preprocessing import preprocess
from slimcast_codec.packages.description import Port, Preprocessing

Array = NDArray[Any]


def _pixel_mask(port: Port, how: Preprocessing) -> Array:
    """Some exports take the mask at a fixed size of their own."""
    declared = zip((None, None, *(port.shape or ()))[-2:], (how.height, how.width))
    return np.ones([side if isinstance(side, int) else own for side, own in declared])


# A model is told that the image is the whole input, with any padding. Its boxes then come in the
# input's pixels, as every other model's do, and one `Placement` undoes the resizing and padding.
SECOND_INPUTS: Dict[str, Callable[[Port, Preprocessing], Any]] = {
    "orig_target_sizes": lambda _, how: (how.width, how.height),
    "im_shape": lambda _, how: (how.height, how.width),
    "image_shape": lambda _, how: (how.height, how.width),
    "scale_factor": lambda *_: (1, 1),
    "pixel_mask": _pixel_mask,
}


def image_port(ports: Sequence[Port]) -> Optional[Port]:
    """Return the input that takes a batch of images, if every other one can be filled in."""
    others = [port for port in ports if port.name not in SECOND_INPUTS or len(ports) == 1]
    if len(others) != 1 or any(port.dtype == "other" for port in ports):
        return None
    return others[0] if len(others[0].shape or ()) == 4 else None


def second_inputs(ports: Sequence[Port], how: Preprocessing) -> dict[str, Array]:
    """Return the inputs that describe an image, as batches of one. They never change."""
    pixels, filled = image_port(ports), {}
    for port in ports:
        if port is not pixels:
            value = np.asarray(SECOND_INPUTS[port.name](port, how), port.dtype)
            rank = value.ndim + 1 if port.shape is None else len(port.shape)
            filled[port.name] = np.array(value, ndmin=rank)
    return filled


def feed_of(picture: Picture, how: Preprocessing, ports: Sequence[Port]) -> dict[str, Array]:
    """Return every input for one image, as batches of one. `ports` must have an `image_port`."""
    pixels = image_port(ports)
    assert pixels is not None
    return {pixels.name: preprocess(picture, how)[None], **second_inputs(ports, how)}
