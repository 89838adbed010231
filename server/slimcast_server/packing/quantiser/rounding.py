"""Rounding one layer's weights on a grid, and restoring each output's gain and mean."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slimcast_codec.weights.entropy import Integers
from slimcast_codec.weights.quantised import LARGEST_FACTOR, SMALLEST_FACTOR, Quantised
from slimcast_server.graphs import Floats, Layer
from slimcast_server.packing.quantiser.bases import coefficients
from slimcast_server.packing.quantiser.optq import (
    LDL,
    Choose,
    output_covariance,
    round_span,
    weighted,
)
from slimcast_server.packing.quantiser.rate_distortion import RateDistortion
from slimcast_server.packing.resources.paging import paged

LARGEST_INTEGER = 16000  # half of int16, so that feedback and later releases have room
COARSEST_STEP = 4.0  # times the coefficients' spread; beyond it a layer would be erased
LARGEST_GAIN = 1.5  # an output that needs more has lost too much to be scaled back
# Of mantissa. A gain needs half a percent, and two bits more than the integers have.
OUTPUT_FACTOR_BITS, SPARE_FACTOR_BITS = 7, 2


@dataclass(frozen=True)
class Rounded:
    quantised: Quantised
    bias: Floats | None  # with the shift in the mean output taken out


@dataclass(frozen=True, eq=False)
class Quantiser:
    """One layer, ready to be rounded at any step.

    A coefficient's step is `step * output_scales[g, o] * input_scales[g, i]`. Rounding it
    then adds about `step**2 / 12` to `error`, whichever coefficient it is.
    """

    layer: Layer
    bases: Integers  # (bases, taps)
    values: Floats  # (groups, bases, inputs, outputs): the coefficients, over `output_scales`
    output_scales: Floats  # (groups, outputs)
    input_scales: Floats  # (groups, inputs)
    ldls: Sequence[LDL]
    mean: Floats  # of the input, (groups, inputs, taps)

    @cached_property
    def spread(self) -> float:
        """The root mean square of the coefficients, in steps of 1."""
        return float(np.sqrt(np.square(self._in_steps(), dtype=np.float64).mean()))

    @cached_property
    def step_range(self) -> tuple[float, float]:
        """The finest step that a typical input's integers allow, and the coarsest step."""
        finest = np.sqrt(np.square(self._finest, dtype=float).mean())
        return float(finest), COARSEST_STEP * self.spread

    @property
    def output_spreads(self) -> Floats:
        """Each output's standard deviation, (groups, outputs)."""
        return np.asarray(self.output_scales * np.sqrt(np.maximum(self._variances, 0)))

    def round(self, step: float, trellis: bool = True) -> Rounded:
        """Round the layer at this step. Bases whose coefficients all become zero are dropped."""
        step = min(step, self.step_range[1])
        parts = 2 if trellis and self._can_halve(step) else 1
        choose = self._rate_distortion.chooser(step, parts)
        rounded = self.round_by(step, choose, parts, self._widening(step / parts))
        whole = rounded.quantised
        used = np.asarray(whole.coefficients.any((0, 1)))
        used[0] |= not used.any()
        if used.all():
            return rounded
        kept = replace(whole, bases=whole.bases[used], coefficients=whole.coefficients[:, :, used])
        return replace(rounded, quantised=kept)

    def round_by(
        self,
        step: float,
        choose: Choose,
        parts: int = 1,
        widening: Floats | int = 1,
        target: Floats | None = None,
    ) -> Rounded:
        """Round by OPTQ, with `choose` picking the integers, which count in `parts` of a step.

        They aim at any `target` in place of the values.
        """
        integers = np.empty(self.values.shape, np.int16)
        scales = self.input_scales * widening
        steps = np.float32(step / parts) * scales
        for ldl in self.ldls:
            round_span(ldl, self.values if target is None else target, steps, choose, integers)
        # Each output's error is made independent of the output, as any shrinkage would add up
        # from layer to layer.
        kept = (steps[:, None, None] @ (integers * self._weighted)).sum((1, 2))
        with np.errstate(all="ignore"):
            gains = np.where(kept > 0, self._variances / kept, 1)
        factors = step / parts * self.output_scales * gains.clip(1 / LARGEST_GAIN, LARGEST_GAIN)
        bits = max(OUTPUT_FACTOR_BITS, int(self.spread / step).bit_length() + SPARE_FACTOR_BITS)
        quantised = self._store(integers, factors, scales, bits)
        return Rounded(quantised, self._corrected_bias(quantised, step))

    def likely_bits(self, step: float) -> float:
        step = min(step, self.step_range[1])
        return self._rate_distortion.bits(step, self._widening(step))

    def likely_error(self, step: float, trellis: bool = True) -> float:
        step = min(step, self.step_range[1])
        return self._rate_distortion.error(
            step, self._widening(step), trellis and self._can_halve(step)
        )

    def error(self, quantised: Quantised) -> float:
        """Return the variance of the outputs' errors, summed in units of the outputs' scales."""
        return float(self.output_errors(self._missed(quantised)).sum())

    def output_errors(self, missed: Floats) -> Floats:
        """Return each output's part of that, (groups, outputs), for errors like the weights."""
        values = coefficients(missed, self.bases) / self.output_scales[:, None, None]
        return output_covariance(self.ldls, values)

    @cached_property
    def _weighted(self) -> Floats:
        return paged(weighted(self.ldls, self.values))

    @cached_property
    def _variances(self) -> Floats:
        return np.asarray((self.values * self._weighted).sum((1, 2)))

    @cached_property
    def _rate_distortion(self) -> RateDistortion:
        return RateDistortion.of(self.layer, self._in_steps(), self.spread)

    @cached_property
    def _finest(self) -> Floats:
        return np.asarray(np.abs(self._in_steps()).max((0, 1, 3)) / np.float32(LARGEST_INTEGER))

    def _widening(self, step: float) -> Floats:
        """Return each input's multiple of `step`, so that an outlier coarsens only its own."""
        octaves = np.ceil(np.log2(np.maximum(self._finest / np.float32(step), 1)))
        return np.asarray(np.exp2(octaves))

    def _can_halve(self, step: float) -> bool:
        if self.layer.role.inputs_first and not self.ldls[0].in_order:
            return False
        return step >= 2 * self.step_range[0] and self._rate_distortion.suits_trellis(step)

    def _in_steps(self) -> Floats:
        return self.values / self.input_scales[:, None, :, None]

    def _missed(self, quantised: Quantised) -> Floats:
        rebuilt = quantised.weights().reshape(self.layer.rows, -1, self.layer.taps)
        return np.asarray(self.layer.weights - self.layer.canonical(rebuilt))

    def _store(
        self, integers: Integers, output_factors: Floats, input_factors: Floats, bits: int
    ) -> Quantised:
        """Lay the integers out as the package does, where the groups share the columns' factors."""
        rows, columns = keep_bits(output_factors, bits), input_factors[0]
        if self.layer.role.inputs_first:
            rows, columns = input_factors, keep_bits(output_factors.mean(0), bits)
        stored = self.layer.stored(integers.transpose(0, 3, 2, 1))
        return Quantised(self.bases, rows.reshape(-1), columns, stored)

    def _corrected_bias(self, quantised: Quantised, step: float) -> Floats | None:
        if self.layer.bias is None:
            return None
        bias = (
            self.layer.bias + np.einsum("goit,git->go", self._missed(quantised), self.mean).ravel()
        )
        # This adds less error than one coefficient does.
        most = 0.5 * step * self.output_scales.ravel().astype(np.float64)
        return coarsened(bias, most).astype(np.float32)


def coarsened(values: Floats, most: NDArray[np.float64]) -> NDArray[np.float64]:
    """Round to steps that are powers of two, of `most` or less. Their zero bits cost no bytes."""
    grid = np.exp2(np.floor(np.log2(most)))
    return np.asarray(np.rint(values / grid) * grid + 0.0)


def keep_bits(factors: NDArray[Any], bits: int) -> Floats:
    """Round to a short mantissa, within the format's range."""
    mantissa, exponent = np.frexp(factors.clip(SMALLEST_FACTOR, LARGEST_FACTOR))
    return np.asarray(
        np.ldexp(np.rint(mantissa * 2 ** (bits + 1)), exponent - bits - 1), np.float32
    )
