"""Running a model on files: images, .npy and .npz in, and one .npz out."""

from __future__ import annotations

import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from slimcast_client.feeds import fixed_batch, image_feeds
from slimcast_client.model import Model
from slimcast_client.runtimes.errors import InputError
from slimcast_client.runtimes.interface import Tensors
from slimcast_client.tensor_files import TENSOR_SUFFIXES, read_arrays
from slimcast_codec.description import Description, Port
from slimcast_codec.files import atomic_write


@dataclass(frozen=True)
class Answer:
    """The outputs of one call of the model."""

    path: Path
    samples: int  # the length of the inputs' first axis
    outputs: Tensors


def run_files(model: Model, paths: Iterable[Path]) -> Iterator[Answer]:
    """Feed each file as it is, or a batch at a time if its samples are known to be independent."""
    description = model.description
    for path in paths:
        try:
            if path.suffix.lower() in TENSOR_SUFFIXES:
                batches = _batches(_read_tensors(path, description.inputs), description)
            else:
                batches = iter([(1, image_feeds(description, path))])
            for samples, feeds in batches:
                outputs = model.run(feeds)
                yield Answer(path, samples, _without_padding(outputs, samples, _samples(feeds)))
        except InputError as error:
            raise InputError(f"{path}: {error}") from error


def save_answers(answers: Sequence[Answer], path: Path) -> None:
    """Write each output under its name, joined along the batch axis.

    An output that cannot be joined is written for each call, as NAME/0, NAME/1 and so on.
    """
    # Not `np.savez`, which takes names as keywords and so cannot write an output called "file".
    with atomic_write(path) as out, zipfile.ZipFile(out, "w") as archive:
        for name in answers[0].outputs:
            for key, array in _joined(name, answers).items():
                with archive.open(f"{key}.npy", "w", force_zip64=True) as entry:
                    np.save(entry, array, allow_pickle=False)


def _read_tensors(path: Path, ports: Sequence[Port]) -> Tensors:
    arrays = read_arrays(path, ports)
    return {port.name: _with_batch_axis(arrays[port.name], port) for port in ports}


def _with_batch_axis(array: NDArray[Any], port: Port) -> NDArray[Any]:
    lacks_it = port.shape is not None and array.ndim == len(port.shape) - 1
    return array[np.newaxis] if lacks_it else array


def _samples(feeds: Tensors) -> int | None:
    lengths = {len(array) if array.ndim else None for array in feeds.values()}
    return lengths.pop() if len(lengths) == 1 else None


def _batches(feeds: Tensors, description: Description) -> Iterator[tuple[int, Tensors]]:
    """Yield each batch's count of real samples, and the batch, filled up with the last sample."""
    sizes = {fixed_batch(port) for port in description.inputs}
    total, size = _samples(feeds), next(iter(sizes), None) or 1
    if total == 0:
        raise InputError("The file has no samples; save at least one.")
    if total and len(sizes) == 1 and (sizes == {1} or description.task == "classifier"):
        for start in range(0, total, size):
            rows = np.arange(start, start + size).clip(max=total - 1)
            yield min(size, total - start), {name: array[rows] for name, array in feeds.items()}
    else:
        yield total or 1, feeds  # the first axis may be time, and a cut would change the answer


def _without_padding(outputs: Tensors, samples: int, fed: int | None) -> Tensors:
    if fed in (samples, None):
        return outputs
    return {
        name: output[:samples] if np.shape(output)[:1] == (fed,) else output
        for name, output in outputs.items()
    }


def _joined(name: str, answers: Sequence[Answer]) -> Tensors:
    arrays = [_plain(name, answer.outputs[name]) for answer in answers]
    if len(arrays) == 1:
        return {name: arrays[0]}
    if all(
        array.shape == (answer.samples, *arrays[0].shape[1:])
        for array, answer in zip(arrays, answers)
    ):
        return {name: np.concatenate(arrays)}
    return {f"{name}/{index}": array for index, array in enumerate(arrays)}


def _plain(name: str, output: object) -> NDArray[Any]:
    if not isinstance(output, np.ndarray):
        raise InputError(f"Output {name!r} is no tensor, so .npz cannot hold it; use Python.")
    return output.astype(str) if output.dtype == object else output
