"""The codecs that take an ONNX file. Each yields an entry for each of its settings."""

import io
import os
import tempfile
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnx
import torch
import zstandard
from onnxruntime import quantization

from benchmarks.pretrained import Validation, images, rebuilt, tensor
from slimcast_codec.packages.package import Package
from slimcast_codec.packages.rebuild import pieces, rebuild
from slimcast_server.packing import pack

RATIOS = {"resnet18": (22, 30), "resnet50": (16, 20), "mobilenetv2": (11, 13)}
ZSTD_LEVEL = 19


@dataclass(frozen=True)
class Subject:
    name: str
    model: Path
    calibration: Path
    validation: Validation

    def samples(self):
        return np.stack([tensor(path) for path in images(self.calibration)])


@dataclass(frozen=True)
class Entry:
    """Each function takes the path of the encoded file."""

    codec: str
    settings: str
    encode: Callable[[Path], object]
    decode: Callable[[Path], object]
    answers: Callable[[Path], np.ndarray] | None = None  # on the validation images, unless lossless


def rebuild_with_hash(path):
    with Package(path) as package, Path(os.devnull).open("wb") as nowhere:
        rebuild(package, nowhere)


def rebuild_without_hash(path):
    with Package(path) as package:
        deque(pieces(package), 0)


def slimcast(subject):
    def answers(path):
        return subject.validation.log_probabilities(rebuilt(path))

    packing = partial(pack, subject.model, preprocess="imagenet")
    for ratio in (None, *RATIOS[subject.name]):
        encode = partial(packing, data=subject.calibration, ratio=ratio)
        settings = f"--ratio {ratio}" if ratio else "default"
        yield Entry("Slimcast", settings, encode, rebuild_with_hash, answers)
    yield Entry("Slimcast", "--lossless", partial(packing, lossless=True), rebuild_with_hash)


def lossless(subject):
    def by_zstd(path):
        path.write_bytes(zstandard.compress(subject.model.read_bytes(), ZSTD_LEVEL))

    def by_zipnn(path):
        """ZipNN needs its floats aligned, so it gets the weights alone, and zstd the rest."""
        model, weights = onnx.load(subject.model), b""
        for each in model.graph.initializer:
            weights += each.raw_data
            each.ClearField("raw_data")
        data = bytes(zipnn.compress(bytearray(weights)))
        assert zipnn.decompress(data) == weights
        rest = zstandard.compress(model.SerializeToString(), ZSTD_LEVEL)
        path.write_bytes(len(rest).to_bytes(4, "little") + rest + data)

    def from_zipnn(path):
        with path.open("rb") as file:
            file.seek(int.from_bytes(file.read(4), "little"), io.SEEK_CUR)
            return zipnn.decompress(file.read())

    # ZipNN compiles helpers for tensors, which are not used here, with a call that torch dropped.
    with patch.object(torch.jit, "script", lambda function: function, create=True):
        from zipnn import ZipNN
    zipnn = ZipNN(bytearray_dtype="float32", threads=1)
    yield Entry("zstd", f"level {ZSTD_LEVEL}", by_zstd, _from_zstd)
    yield Entry("ZipNN", "float32", by_zipnn, from_zipnn)


def int8(subject):
    """ONNX Runtime's static quantiser, with a scale for each channel, and then zstd.

    16-bit activations give the same size as 8-bit ones, and less drift.
    """

    def encode(path):
        model = onnx.version_converter.convert_version(onnx.load(subject.model), 21)
        model.ir_version = 10
        feeds = _Feeds(model.graph.input[0].name, subject.samples())
        options = {"per_channel": True, "activation_type": quantization.QuantType.QUInt16}
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(model, source := Path(folder, "floats.onnx"))
            quantization.quantize_static(source, path, feeds, **options)
        path.write_bytes(zstandard.compress(path.read_bytes(), ZSTD_LEVEL))

    def answers(path):
        return subject.validation.log_probabilities(_from_zstd(path))

    yield Entry("int8", "ONNX Runtime", encode, _from_zstd, answers)


class _Feeds(quantization.CalibrationDataReader):
    def __init__(self, name, samples):
        self._feeds = ({name: sample[None]} for sample in samples)

    def get_next(self):
        return next(self._feeds, None)


def _from_zstd(path):
    return zstandard.decompress(path.read_bytes())
