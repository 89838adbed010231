"""What a caller passes, turned into exactly what the model takes, or refused."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from slimcast_client.runtimes.errors import InputError
from slimcast_client.runtimes.interface import Tensors
from slimcast_codec.packages.description import Port


def conform(ports: Sequence[Port], inputs: ArrayLike | Mapping[str, ArrayLike]) -> Tensors:
    """Check names, shapes and types. Floats may change width, and so may integers that fit."""
    named = _by_name(ports, inputs)
    return {port.name: _conform(port, named[port.name]) for port in ports}


def _by_name(ports: Sequence[Port], inputs: Any) -> Mapping[str, Any]:
    names = [port.name for port in ports]
    if not isinstance(inputs, Mapping):
        if len(names) != 1:
            raise InputError(f"The model's inputs are {names}; pass an array for each, by name.")
        return {names[0]: inputs}
    if set(inputs) != set(names):
        raise InputError(f"The model's inputs are {names}, not {list(inputs)}; use those names.")
    return inputs


def _conform(port: Port, value: ArrayLike) -> Any:
    if port.dtype == "other":
        return value
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise InputError(f"Input {port.name!r} is not rectangular; pass an array.") from error
    if not port.fits(array.shape):
        wanted = ", ".join("any" if size is None else str(size) for size in port.shape or ())
        raise InputError(
            f"Input {port.name!r} has the shape {array.shape}; pass one of the shape ({wanted})."
        )
    return array if array.dtype == port.dtype else convert(port.name, array, np.dtype(port.dtype))


def convert(name: str, array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Change an array's type. Integers never become floats: raw pixels would go unnoticed."""
    kinds = {array.dtype.kind, dtype.kind}
    if not (kinds == {"f"} or kinds <= {"b", "i", "u"} or kinds <= {"U", "O"}):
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
