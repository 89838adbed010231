"""The self-test: synthetic inputs that every machine generates alike, and sketches of outputs."""

from __future__ import annotations

from typing import Any, Mapping

import numpy as np
from numpy.typing import NDArray

from slimcast_codec.errors import SelfTestError
from slimcast_codec.packages.description import Probe, SelfTest, Sketch

# Noise in patches of these sides. A network sees white noise alone as one flat texture.
PATCH_SIDES = (1, 8, 32)
LONG_AXIS = 32  # shorter axes, such as channels, are not grouped into patches


def inputs(test: SelfTest) -> dict[str, NDArray[Any]]:
    return {
        probe.name: _generate(probe, test.seed + index) for index, probe in enumerate(test.probes)
    }


def check(test: SelfTest, outputs: Mapping[str, NDArray[Any]]) -> None:
    """Raise `SelfTestError` unless `outputs` are the packed model's answers to `inputs(test)`."""
    for sketch in test.sketches:
        if sketch.name not in outputs:
            raise SelfTestError(f"The self-test failed: there is no output {sketch.name!r}.")
        off = distance(sketch, outputs[sketch.name])
        if not off <= sketch.tolerance:
            raise SelfTestError(
                f"The self-test failed: output {sketch.name!r} is off by {off:.3g}, "
                f"and {sketch.tolerance:.3g} is allowed."
            )


def distance(sketch: Sketch, output: NDArray[Any]) -> float:
    """Infinite if the output is not finite."""
    if not np.isfinite(output).all():
        return float("inf")
    summary = summarise(output, len(sketch.values), sketch.ordered)
    return float(np.linalg.norm(summary - np.array(sketch.values)))


def summarise(output: NDArray[Any], length: int, ordered: bool) -> NDArray[np.float64]:
    """Sums with random signs, which keep distances; or quantiles, which ignore order and length."""
    values = np.asarray(output, np.float64).reshape(-1)
    if values.size == 0 or length == 0:
        return np.zeros(length)
    if not ordered:
        return np.sort(values)[(2 * np.arange(length) + 1) * values.size // (2 * length)]
    signs = 1.0 - 2.0 * (_noise(0, values.size) & 1)
    return np.bincount(np.arange(values.size) % length, signs * values, length).astype(np.float64)


def _generate(probe: Probe, seed: int) -> NDArray[Any]:
    total = np.zeros(probe.shape, np.uint32)
    for octave, side in enumerate(PATCH_SIDES):
        patches = [np.arange(size) // (side if size >= LONG_AXIS else 1) for size in probe.shape]
        shape = [int(patch.max(initial=0)) + 1 for patch in patches]
        noise = _noise(len(PATCH_SIDES) * seed + octave + 1, int(np.prod(shape))).reshape(shape)
        total += noise[np.ix_(*patches)]
    unit = total / (len(PATCH_SIDES) * 65536.0)
    if np.dtype(probe.dtype).kind == "f":
        return np.asarray(unit * (probe.high - probe.low) + probe.low, probe.dtype)
    return np.asarray(np.floor(unit * (probe.high - probe.low + 1)) + probe.low, probe.dtype)


def _noise(stream: int, count: int) -> NDArray[np.uint16]:
    """The top 16 bits of SplitMix64 (Steele, Lea and Flood), a stream for each 2**32 counters."""
    state = np.arange(1, count + 1, dtype=np.uint64) + np.uint64((stream << 32) % 2**64)
    state *= np.uint64(0x9E3779B97F4A7C15)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state ^= state >> np.uint64(shift)
        state *= np.uint64(multiplier)
    return (state >> np.uint64(48)).astype(np.uint16)
