"""Inputs in `.npy` and `.npz` files. The server reads its samples with this code too."""

from __future__ import annotations

import shutil
import tempfile
import zipfile
import zlib
from pathlib import Path
from typing import Any, Callable, Dict, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from slimcast_client.runtimes.errors import InputError
from slimcast_client.runtimes.feeds import conform
from slimcast_codec.errors import SlimcastError
from slimcast_codec.packages.description import Port

TENSOR_SUFFIXES = frozenset({".npy", ".npz"})
ROWS_TRIED = 8  # to see whether they depend on each other; TensorRT's engines take this many
ROUNDING = 1e-4  # of an output's largest value

Arrays = Dict[str, NDArray[Any]]
Inference = Callable[[Arrays], Mapping[str, Any]]


def read_arrays(path: Path, ports: Sequence[Port]) -> Arrays:
    """Map an array for each input into memory, without reading it. No pickle is ever loaded."""
    names = [port.name for port in ports]
    try:
        if path.suffix.lower() == ".npy":
            if len(names) > 1:
                raise InputError(f"The model has several inputs; give a .npz with {names}.")
            return {names[0]: np.lib.format.open_memmap(path, mode="r")}
        with zipfile.ZipFile(path) as archive:
            members = {member.rpartition(".npy")[0]: member for member in archive.namelist()}
            if len(members) == len(names) == 1:
                members = dict(zip(names, members.values()))
            if missing := [name for name in names if name not in members]:
                raise InputError(
                    f"There is no array {missing[0]!r}, and the model's inputs are {names}; "
                    "use those names."
                )
            return {name: _map_member(archive, members[name]) for name in names}
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            "The file cannot be read as tensors, as it is cut short, pickled or of another kind; "
            "save plain arrays with numpy."
        ) from error


def samples_in(arrays: Arrays, ports: Sequence[Port], run: Inference) -> Arrays:
    """Arrange a file's arrays so that their first axis counts the samples.

    A sample is a whole input, or one row of a batch. A first axis may be time, and a cut would
    then change the answer. So rows are samples only where `run` shows them to be independent.
    """
    arrays = {port.name: _with_batch_axis(arrays[port.name], port) for port in ports}
    if any(array.shape[:1] == (0,) for array in arrays.values()):
        raise InputError("The file has no samples; save at least one.")
    stacked = {
        port.name
        for port in ports
        if port.shape is not None and arrays[port.name].ndim == len(port.shape) + 1
    }
    rows = {n: a if n in stacked else np.atleast_1d(a)[:, None] for n, a in arrays.items()}
    counts, sizes = {len(array) for array in rows.values()}, {port.fixed_batch for port in ports}
    whole = {name: array[None] for name, array in arrays.items()}
    if all(port.fits(arrays[port.name].shape) for port in ports):
        even = len(counts) == len(sizes) == 1 and counts != {1}
        return rows if even and _independent(arrays, ports, run) else whole
    if len(counts) > 1:
        raise InputError("The arrays differ in their number of samples; give each the same number.")
    if not stacked and sizes - {None, 1} and not _independent(arrays, ports, run):
        conform(ports, arrays)  # which says what does not fit
    return rows


def _with_batch_axis(array: NDArray[Any], port: Port) -> NDArray[Any]:
    lacks_it = port.shape is not None and array.ndim == len(port.shape) - 1
    return array[None] if lacks_it else array


def _independent(arrays: Arrays, ports: Sequence[Port], run: Inference) -> bool:
    """Say whether the first and the last of some rows answer the same whatever the others are."""
    total = len(next(iter(arrays.values())))
    count = max(port.fixed_batch or 0 for port in ports) or min(total, ROWS_TRIED)

    def answers(rows: Sequence[int]) -> list[NDArray[Any]]:
        outputs = run(conform(ports, {name: array[list(rows)] for name, array in arrays.items()}))
        return [np.asarray(output) for output in outputs.values()]

    rows = np.linspace(0, total - 1, count).round().astype(int).tolist()
    try:
        mixed, first, last = answers(rows), answers([0] * count), answers([total - 1] * count)
    except InputError:
        raise
    except SlimcastError:
        return False  # the model needs more rows at once, as a convolution over time does
    by_row = [
        runs for runs in zip(mixed, first, last) if all(each.shape[:1] == (count,) for each in runs)
    ]
    # Only a model of images may pool its rows, as it does with boxes or with attention's heads.
    if len(by_row) < len(mixed) and not any(array.ndim > 3 for array in arrays.values()):
        return False
    return all(
        _same(output[0], start[0]) and _same(output[-1], end[-1]) for output, start, end in by_row
    )


def _same(first: NDArray[Any], second: NDArray[Any]) -> bool:
    if np.asarray(first).dtype.kind != "f" or first.shape != second.shape:
        return np.array_equal(first, second)
    largest = np.abs(first[np.isfinite(first)]).max(initial=0)
    return np.allclose(first, second, 0, ROUNDING * largest, equal_nan=True)


def _map_member(archive: zipfile.ZipFile, member: str) -> NDArray[Any]:
    """An archive cannot be mapped, so the member is copied out. The map outlives the name."""
    with tempfile.NamedTemporaryFile() as copy, archive.open(member) as source:
        if archive.getinfo(member).file_size > shutil.disk_usage(copy.name).free:
            raise InputError("The arrays do not fit in the temporary folder; save them as .npy.")
        shutil.copyfileobj(source, copy)
        copy.flush()
        return np.lib.format.open_memmap(copy.name, mode="r")
