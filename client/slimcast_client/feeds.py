"""What a caller passes, turned into exactly what the model takes, or refused."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from slimcast_client.runtimes.errors import InputError
from slimcast_client.runtimes.interface import Tensors
from slimcast_codec.description import Description, Port

if TYPE_CHECKING:
    from PIL.Image import Image


def conform(ports: Sequence[Port], inputs: ArrayLike | Mapping[str, ArrayLike]) -> Tensors:
    """Check names, shapes and types. Floats may change width, and so may integers that fit."""
    named = by_name(ports, inputs)
    return {port.name: _conform(port, named[port.name]) for port in ports}


def by_name(ports: Sequence[Port], inputs: Any) -> Mapping[str, Any]:
    names = [port.name for port in ports]
    if not isinstance(inputs, Mapping):
        if len(names) != 1:
            raise InputError(f"The model's inputs are {names}; pass an array for each, by name.")
        return {names[0]: inputs}
    if set(inputs) != set(names):
        raise InputError(f"The model's inputs are {names}, not {list(inputs)}; use those names.")
    return inputs


def image_feeds(description: Description, image: Image | str | os.PathLike[str]) -> Tensors:
    """A batch of the image. A model with a fixed batch of more than one gets copies of it."""
    from PIL.Image import Image

    from slimcast_client.images import preprocess, read_image

    if description.preprocessing is None or len(description.inputs) != 1:
        raise InputError(
            "The package does not say how an image becomes the model's input; "
            "pass tensors, or pack it again with --preprocess."
        )
    if isinstance(image, (str, os.PathLike)):
        image = read_image(Path(image))
    if not isinstance(image, Image):
        raise InputError(f"A {type(image).__name__} is not an image; pass a path or a PIL image.")
    (port,) = description.inputs
    sample = preprocess(image, description.preprocessing)
    return {port.name: np.repeat(sample[np.newaxis], fixed_batch(port) or 1, axis=0)}


def fixed_batch(port: Port) -> int | None:
    first = port.shape[0] if port.shape else None
    return first if isinstance(first, int) else None


def _conform(port: Port, value: ArrayLike) -> Any:
    if port.dtype == "other":
        return value
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise InputError(f"Input {port.name!r} is not rectangular; pass an array.") from error
    if port.shape is not None and not fits(array.shape, port.shape):
        wanted = ", ".join("any" if size is None else str(size) for size in port.shape)
        raise InputError(
            f"Input {port.name!r} has the shape {array.shape}; pass one of the shape ({wanted})."
        )
    return array if array.dtype == port.dtype else convert(port.name, array, np.dtype(port.dtype))


def fits(shape: Sequence[int], declared: Sequence[object]) -> bool:
    return len(shape) == len(declared) and all(
        size == wanted for size, wanted in zip(shape, declared) if isinstance(wanted, int)
    )


def convert(name: str, array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Integers never become floats: raw pixels would give a wrong answer and no sign of it."""
    kinds = {array.dtype.kind, dtype.kind}
    if not (kinds == {"f"} or kinds <= {"i", "u"} or kinds <= {"U", "O"}):
        raise InputError(
            f"Input {name!r} is {array.dtype}, and the model takes {dtype}; "
            "scale and convert it as the model expects."
        )
    with np.errstate(over="ignore"):
        converted = array.astype(dtype)
    if dtype.kind == "f":
        intact = np.array_equal(np.isinf(converted), np.isinf(array))
    else:
        intact = np.array_equal(converted, array)
    if not intact:
        raise InputError(f"Input {name!r} has values that {dtype} cannot hold; check their range.")
    return converted
