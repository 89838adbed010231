"""Statistics of each layer's input, which say how much each weight's error matters."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import onnx

from slimcast_server.fidelity import Measure
from slimcast_server.graphs import Floats, Layer, Tensors
from slimcast_server.packing.calibration.observation import observe
from slimcast_server.progress import Progress

# A layer gets so many windows for each of its inputs over all the samples, within these bounds.
WINDOWS_PER_INPUT, WINDOWS = 32, (2048, 32768)
SPAN = 2048  # wider layers are taken in spans, which keeps time and memory linear in the width
TAP_SAMPLES, TAP_WINDOWS = 8, 1024  # a taps x taps matrix needs little data
# An error that is the same all over an image survives pooling and later kernels, where one that
# varies averages out. So each sample's mean input counts this many times over.
COHERENCE = 2.5
BATCH_WINDOWS = 512  # a matrix product of this many rows runs at full speed


@dataclass(frozen=True)
class Moments:
    """Statistics of a layer's input as each basis sees it, centred if the layer has a bias."""

    covariances: tuple[Floats, ...]  # per span, (groups, bases or 1, inputs, inputs)
    mean: Floats  # (groups, inputs, taps)
    windows: int
    importances: Floats | None = None  # of each output channel, where gradients reach it


def _spans(inputs: int) -> list[slice]:
    count = -(-inputs // SPAN)
    return [slice(inputs * i // count, inputs * (i + 1) // count) for i in range(count)]


def tap_covariances(
    model: onnx.ModelProto, layers: Sequence[Layer], feeds: Sequence[Tensors]
) -> dict[str, Floats]:
    """Measure how each convolution's input varies across a kernel's positions, (taps, taps)."""
    spatial = [layer for layer in layers if layer.role.kind == "conv" and layer.taps > 1]
    sums = {layer.name: np.zeros((layer.taps,) * 2, np.float32) for layer in spatial}
    some = feeds[:TAP_SAMPLES]
    batches = observe(model, dict.fromkeys(spatial, -(-TAP_WINDOWS // len(some))), some)
    for seen in chain.from_iterable(batches):
        layer, windows = seen.layer, seen.windows
        centred = windows - windows.mean((0, 1)) if layer.bias is not None else windows
        # Each channel counts alike, since its own step will make up for its scale.
        spread = np.sqrt(np.square(centred).mean((0, 1)))
        flat = (centred / (spread + 0.1 * spread.mean() + 1e-30)).reshape(len(windows), -1)
        sums[layer.name] += flat @ flat.T
    return sums


def input_moments(
    model: onnx.ModelProto,
    wanted: Sequence[tuple[Layer, Floats]],
    feeds: Sequence[Tensors],
    measure: Measure | None,
    progress: Progress,
) -> Iterator[Moments | None]:
    """Yield the moments for each layer and set of bases, all from one pass over the samples.

    A layer that the samples never reach, or overflow in, has None.
    """
    sums: defaultdict[Layer, list[_Sums]] = defaultdict(list)
    for layer, bases in wanted:
        if layer.has_input:
            sums[layer].append(_Sums(layer, bases))
    totals = {
        layer: np.clip(WINDOWS_PER_INPUT * layer.weights.shape[2], *WINDOWS) for layer in sums
    }
    counts = {layer: -(-int(total) // len(feeds)) for layer, total in totals.items()}
    batches = observe(model, counts, feeds, measure)
    for seen in chain.from_iterable(progress(batches, "Calibrating", len(feeds))):
        for each in sums[seen.layer]:
            each.add(seen.windows, seen.importances)
    for layer, _ in wanted:
        yield sums[layer].pop(0).moments() if layer in sums else _uniform(layer)


def _uniform(layer: Layer) -> Moments:
    """With no input to measure, all columns are taken to matter alike."""
    width = layer.weights.shape[2]
    eyes = (np.eye(span.stop - span.start, dtype=np.float32)[None, None] for span in _spans(width))
    return Moments(tuple(eyes), np.zeros((1, width, layer.taps), np.float32), 1)


class _Sums:
    """Running sums for one layer, taken about the first batch's mean to keep float32 precise."""

    def __init__(self, layer: Layer, bases: Floats) -> None:
        self._layer = layer
        self._bases = bases if layer.role.kind == "conv" else np.ones((1, 1), np.float32)
        self._waiting: list[Floats] = []
        self._seen = self._count = 0  # windows, with and without those that wait
        self._importances: Floats | None = None
        groups, _, inputs, _ = layer.weights.shape
        count, taps = self._bases.shape
        self._origin: Floats = np.zeros((taps, 1, groups * inputs), np.float32)
        self._total: Floats = np.zeros_like(self._origin)
        widths = [span.stop - span.start for span in _spans(inputs)]
        self._products = [np.zeros((groups, count, width, width), np.float32) for width in widths]

    def add(self, windows: Floats, importances: Floats | None) -> None:
        """Add one sample's windows to the sums. It counts the same, however large its gradients."""
        if importances is not None:
            before = 0 if self._importances is None else self._importances
            self._importances = before + importances / importances.sum()
        self._waiting.append(
            windows + (COHERENCE - 1) / windows.shape[1] * windows.sum(1, keepdims=True)
        )
        self._seen += windows.shape[1]
        if self._seen - self._count >= BATCH_WINDOWS:
            self._flush()

    def moments(self) -> Moments | None:
        self._flush()
        if not self._count or not all(np.isfinite(product).all() for product in self._products):
            return None
        offset: Floats = self._total / np.float32(self._count)
        for product, mean in zip(self._products, self._project(offset), strict=True):
            product /= self._count
            if self._layer.bias is not None:
                product -= mean.swapaxes(2, 3) * mean
        mean = (self._origin + offset)[:, 0].T.reshape(self._layer.role.groups, -1, len(offset))
        mean /= np.float32(COHERENCE)
        return Moments(tuple(self._products), mean, self._count, self._importances)

    def _flush(self) -> None:
        if not self._waiting:
            return
        windows = np.concatenate(self._waiting, 1)
        self._waiting.clear()
        if not self._count and self._layer.bias is not None:
            self._origin = windows.mean(1, keepdims=True)
        windows -= self._origin
        self._count += windows.shape[1]
        self._total += windows.sum(1, keepdims=True)
        for product, seen in zip(self._products, self._project(windows), strict=True):
            if seen.shape[3] == 1:
                product += np.square(seen).sum(2, keepdims=True)
            else:
                product += seen.swapaxes(2, 3) @ seen

    def _project(self, windows: Floats) -> list[Floats]:
        """Project the windows onto the bases: for each span, (groups, bases, windows, inputs)."""
        groups, _, inputs, _ = self._layer.weights.shape
        seen = np.tensordot(self._bases, windows, 1).reshape(len(self._bases), -1, groups, inputs)
        return [seen.transpose(2, 0, 1, 3)[..., span] for span in _spans(inputs)]
