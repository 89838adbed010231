"""All of a model's inputs for an image: its pixels, and any second inputs that describe it."""

from __future__ import annotations

from typing import Any, Callable, Dict, Optional, Sequence

import numpy as np
from numpy.typing import NDArray

from slimcast_client.vision.images import Picture
from slimcast_client.vision.preprocessing import Placement, preprocess
from slimcast_codec.packages.description import Port, Preprocessing

Array = NDArray[Any]


def _pixel_mask(port: Port, how: Preprocessing, place: Placement) -> Array:
    """Mark the pixels that are not padding. Some exports take the mask at a size of their own."""
    declared = (None, None, *(port.shape or ()))[-2:]
    spans = (how.height, place.top, place.height), (how.width, place.left, place.width)
    inside = []
    for side, (pixels, start, length) in zip(declared, spans):
        count = side if isinstance(side, int) else pixels
        centres = (np.arange(count) + 0.5) * (pixels / count)
        inside.append((centres > start) & (centres < start + length))
    return np.outer(*inside)


# A model is told that the image has the input's own size. Its boxes then come in the input's
# pixels, as every other model's do, and one `Placement` undoes any resizing and padding.
SECOND_INPUTS: Dict[str, Callable[[Port, Preprocessing, Placement], Any]] = {
    "orig_target_sizes": lambda _, how, __: (how.width, how.height),
    "im_shape": lambda _, how, __: (how.height, how.width),
    "image_shape": lambda _, how, __: (how.height, how.width),
    "scale_factor": lambda *_: (1, 1),
    "pixel_mask": _pixel_mask,
}


def image_port(ports: Sequence[Port]) -> Optional[Port]:
    """Return the input that takes a batch of images, if every other one can be filled in."""
    others = [port for port in ports if port.name not in SECOND_INPUTS or len(ports) == 1]
    if len(others) != 1 or any(port.dtype == "other" for port in ports):
        return None
    return others[0] if len(others[0].shape or ()) == 4 else None


def second_inputs(
    ports: Sequence[Port], how: Preprocessing, image: tuple[int, int]
) -> dict[str, Array]:
    """Return the inputs that describe an image of this width and height, as batches of one."""
    place, pixels, filled = Placement.of(image, how), image_port(ports), {}
    for port in ports:
        if port is not pixels:
            value = np.asarray(SECOND_INPUTS[port.name](port, how, place), port.dtype)
            rank = value.ndim + 1 if port.shape is None else len(port.shape)
            filled[port.name] = np.array(value, ndmin=rank)
    return filled


def feed_of(picture: Picture, how: Preprocessing, ports: Sequence[Port]) -> dict[str, Array]:
    """Return every input for one image, as batches of one. `ports` must have an `image_port`."""
    pixels = image_port(ports)
    assert pixels is not None
    return {pixels.name: preprocess(picture, how)[None], **second_inputs(ports, how, picture.size)}
