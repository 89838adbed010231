"""Inputs in `.npy` and `.npz` files. The server reads its samples with this code too."""

from __future__ import annotations

import shutil
import tempfile
import zipfile
import zlib
from pathlib import Path
from typing import Any, Sequence

import numpy as np
from numpy.typing import NDArray

from slimcast_client.runtimes.errors import InputError
from slimcast_codec.description import Port

TENSOR_SUFFIXES = frozenset({".npy", ".npz"})


def read_arrays(path: Path, ports: Sequence[Port]) -> dict[str, NDArray[Any]]:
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


def _map_member(archive: zipfile.ZipFile, member: str) -> NDArray[Any]:
    """An archive cannot be mapped, so the member is copied out. The map outlives the name."""
    with tempfile.NamedTemporaryFile() as copy, archive.open(member) as source:
        shutil.copyfileobj(source, copy)
        copy.flush()
        return np.lib.format.open_memmap(copy.name, mode="r")
