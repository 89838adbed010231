"""The codecs that take an ONNX file. Each yields an entry for each of its settings."""

import os
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import zstandard
from onnxruntime import quantization
from zipnn import ZipNN

from benchmarks.pretrained import Validation, images, rebuilt, tensor
from slimcast_codec.packages.package import Package
from slimcast_codec.packages.rebuild import pieces, rebuild

# No option is the default goal.
GOALS = {
    "resnet18": ("", "--ratio 22", "--ratio 30", "--lossless"),
    "resnet50": ("", "--ratio 16", "--ratio 20", "--lossless"),
    "mobilenetv2": ("", "--ratio 11", "--ratio 13", "--lossless"),
}
ZSTD_LEVEL = 19


@dataclass(frozen=True)
class Subject:
    name: str
    model: Path
    calibration: Path
    validation: Validation
    work: Path

    def samples(self):
        return np.stack([tensor(path) for path in images(self.calibration)])


@dataclass(frozen=True)
class Entry:
    codec: str
    settings: str
    bytes: int
    seconds: float  # to encode
    decode: Callable[[], object]
    answers: Callable[[], np.ndarray] | None = None  # on the validation images; None if lossless


def slimcast(subject):
    """Its decoding alone includes a hash of the model."""

    def decode(path):
        with Package(path) as package, Path(os.devnull).open("wb") as nowhere:
            rebuild(package, nowhere)

    def answers(path):
        return subject.validation.log_probabilities(rebuilt(path))

    for goal in GOALS[subject.name]:
        path = subject.work / f"{subject.name}{goal[1:].replace(' ', '-')}.slim"
        command = [Path(sys.executable).with_name("slimcast"), "pack", subject.model, "-o", path]
        samples = [] if goal == "--lossless" else ["--data", subject.calibration]
        options = [*samples, "--preprocess", "imagenet", *goal.split()]
        started = time.perf_counter()
        subprocess.run([*command, *options], stdout=subprocess.DEVNULL, check=True)
        seconds, size = time.perf_counter() - started, path.stat().st_size
        readers = partial(decode, path), partial(answers, path)
        yield Entry("Slimcast", goal or "default", size, seconds, *readers)
    lossless = Package(path)  # opened ahead, as that takes a hash too
    yield Entry("Slimcast", f"{goal}, no hash", size, seconds, lambda: deque(pieces(lossless), 0))


def lossless(subject):
    yield _zstd("zstd", f"level {ZSTD_LEVEL}", subject.model.read_bytes(), time.perf_counter())

    # ZipNN needs its floats aligned, so it gets the weights alone, and zstd the rest.
    started, model, weights = time.perf_counter(), onnx.load(subject.model), b""
    for each in model.graph.initializer:
        weights += each.raw_data
        each.ClearField("raw_data")
    codec = ZipNN(bytearray_dtype="float32", threads=1)
    data = bytes(codec.compress(bytearray(weights)))
    size = len(data) + len(zstandard.compress(model.SerializeToString(), ZSTD_LEVEL))
    seconds = time.perf_counter() - started
    assert codec.decompress(data) == weights
    yield Entry("ZipNN", "float32", size, seconds, partial(codec.decompress, data))


def int8(subject):
    """ONNX Runtime's static quantiser, with a scale for each channel, and then zstd."""
    model = onnx.version_converter.convert_version(onnx.load(subject.model), 21)
    model.ir_version = 10
    source, path = (subject.work / f"{subject.name}-{end}.onnx" for end in ("opset21", "int8"))
    onnx.save(model, source)
    samples = subject.samples()
    for bits, activations in (
        (8, quantization.QuantType.QUInt8),
        (16, quantization.QuantType.QUInt16),
    ):
        started, feeds = time.perf_counter(), _Feeds(model.graph.input[0].name, samples)
        quantization.quantize_static(
            source, path, feeds, per_channel=True, activation_type=activations
        )
        data = path.read_bytes()
        answers = partial(subject.validation.log_probabilities, data)
        yield _zstd("ONNX Runtime int8", f"{bits}-bit activations", data, started, answers)


class _Feeds(quantization.CalibrationDataReader):
    def __init__(self, name, samples):
        self._feeds = ({name: sample[None]} for sample in samples)

    def get_next(self):
        return next(self._feeds, None)


def _zstd(codec, settings, model, started, answers=None):
    data = zstandard.compress(model, ZSTD_LEVEL)
    seconds = time.perf_counter() - started
    return Entry(codec, settings, len(data), seconds, partial(zstandard.decompress, data), answers)
