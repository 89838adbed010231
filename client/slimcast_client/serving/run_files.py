"""Running a model on files: images, .npy and .npz in, and one .npz out."""

from __future__ import annotations

import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterator, Optional, Sequence

import numpy as np
from PIL.Image import Image

from slimcast_client.runtimes.errors import InputError
from slimcast_client.runtimes.interface import Tensors
from slimcast_client.serving.answers import batch_of
from slimcast_client.serving.model import Model
from slimcast_client.serving.tensor_files import (
    ROWS_TRIED,
    TENSOR_SUFFIXES,
    read_arrays,
    samples_in,
)
from slimcast_client.vision.images import ImageError, read_image
from slimcast_codec.files import atomic_write
from slimcast_codec.packages.description import Description

MARK = b"Answers from Slimcast"


@dataclass(frozen=True)
class Answer:
    """The outputs of one call of the model."""

    path: Path
    samples: int  # the length of the inputs' first axis, without what only filled the batch
    outputs: Tensors


def run_file(model: Model, path: Path) -> Iterator[tuple[Answer, Optional[Image], Tensors]]:
    """Yield each call's answer, with the image that it is for and the whole batch's outputs."""
    image, described = None, model.description
    try:
        if path.suffix.lower() in TENSOR_SUFFIXES:
            batches = _batches(model, read_arrays(path, described.inputs))
        else:
            image = read_image(path)
            batches = iter([(1, batch_of(described, image))])
        for samples, feeds in batches:
            outputs = model.run(feeds, to_decode=image is not None)
            yield Answer(path, samples, _without_padding(outputs, samples, feeds)), image, outputs
    except ImageError:
        raise
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def listed(described: Description, outputs: Tensors) -> dict[str, list[dict[str, Any]]]:
    """Return the outputs' names, types and shapes, for a model whose answers mean nothing here."""
    return {
        "outputs": [
            {"name": port.name, "dtype": port.dtype, "shape": _shape(outputs[port.name])}
            for port in described.outputs
        ]
    }


def save_answers(answers: Sequence[Answer], path: Path) -> None:
    """Write each output under its name, joined along the batch axis.

    An output that cannot be joined is written for each call, as NAME/0, NAME/1 and so on.
    """
    # Not `np.savez`, which takes names as keywords and so cannot write an output called "file".
    with atomic_write(path) as out, zipfile.ZipFile(out, "w") as archive:
        archive.comment = MARK
        for name in answers[0].outputs:
            for key, array in _joined(name, answers).items():
                with archive.open(f"{key}.npy", "w", force_zip64=True) as entry:
                    np.save(entry, array, allow_pickle=False)


def are_answers(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - len(MARK)))
        return file.read() == MARK


def _batches(model: Model, arrays: Tensors) -> Iterator[tuple[int, Tensors]]:
    """Yield each batch's count of real samples, and the batch, filled up with the last sample."""
    described, first = model.description, model.description.inputs[0]
    if all(port.fits(arrays[port.name].shape) for port in described.inputs):
        total = _rows(arrays)
        # A long batch is cut only to spare memory, and only for a model that is known to take one.
        if total and (total <= ROWS_TRIED or not (described.preprocessing or described.scores)):
            yield total, arrays
            return
    samples = samples_in(arrays, described.inputs, model.run)
    total, each = len(samples[first.name]), _rows({first.name: samples[first.name][0]})
    size = first.fixed_batch or 1
    if each != 1 or size == 1:
        for index in range(total):
            yield each, {name: array[index] for name, array in samples.items()}
        return
    for start in range(0, total, size):
        rows = np.arange(start, start + size).clip(max=total - 1)
        yield min(size, total - start), {name: array[rows, 0] for name, array in samples.items()}


def _shape(output: Any) -> tuple[int, ...]:
    return (len(output),) if isinstance(output, (list, dict)) else tuple(output.shape)


def _rows(feeds: Tensors) -> int:
    return len(np.atleast_1d(next(iter(feeds.values()))))


def _without_padding(outputs: Tensors, samples: int, feeds: Tensors) -> Tensors:
    if (fed := _rows(feeds)) == samples:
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


def _plain(name: str, output: object) -> np.ndarray[Any, Any]:
    if not isinstance(output, np.ndarray):
        raise InputError(
            f"Output {name!r} is not a tensor, so .npz cannot hold it; call the model from Python "
            "instead."
        )
    return output.astype(str) if output.dtype == object else output
