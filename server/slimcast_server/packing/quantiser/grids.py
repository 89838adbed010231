"""A layer's grid: its bases and the scales of its steps, made anew or taken from a release."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from slimcast_codec.weights.entropy import Integers
from slimcast_codec.weights.quantised import Quantised
from slimcast_server.graphs import Floats, Layer
from slimcast_server.packing.calibration.moments import Moments
from slimcast_server.packing.quantiser.bases import coefficients, integer_bases
from slimcast_server.packing.quantiser.optq import LDL, factorise, output_covariance
from slimcast_server.packing.quantiser.rounding import OUTPUT_FACTOR_BITS, Quantiser, keep_bits
from slimcast_server.packing.resources.paging import paged

INPUT_FACTOR_BITS = 2  # of mantissa: a step that is 6% off costs next to nothing
# An output's step follows its spread, but is no finer than for this share of the typical spread.
# So dead channels round to zero.
SPREAD_FLOOR = 0.1
# A channel that the samples leave idle may not be so in the field. Each counts as at least this
# share of the mean.
IMPORTANCE_FLOOR = 0.5
LARGEST_RESCALE = 2.0  # of an old row, which retraining a batch norm can scale as a whole
# Along fewer inputs, the stages are too few for OPTQ or too short for a path of the trellis.
PATH_INPUTS = 96
# The trellis saves a fifth of the error, but not at every step. Keeping the inputs in order may
# cost this much for it. It costs far more where neighbours are alike, as an image's pixels are.
MOST_SPILL = 1.08


def new_quantiser(layer: Layer, bases: Floats, moments: Moments) -> Quantiser:
    """Make a new grid for the layer.

    The ideal step is the inverse root of the variance that a coefficient multiplies. Its logarithm
    is split three ways: by basis, which is folded into the integer bases; by input; and by group,
    which is folded into the outputs' scales.
    """
    ldls = _ldls(layer, moments)
    ideal = np.empty((layer.role.groups, len(bases), layer.weights.shape[2]), np.float32)
    for ldl in ldls:
        ideal[:, :, ldl.inputs] = -0.5 * np.log(ldl.variances)

    whole = integer_bases(bases * np.exp(ideal.mean((0, 2)) - ideal.mean())[:, None])
    stretch = np.linalg.norm(whole.astype(np.float32), axis=1) / np.linalg.norm(bases, axis=1)
    by_input = (ideal - np.log(stretch)[:, None]).mean(1)
    by_group = np.ones((len(by_input), 1), np.float32)
    if not layer.role.inputs_first:  # the groups share the columns' factors
        by_group = np.exp(by_input.mean(1, keepdims=True) - by_input.mean())
        by_input = np.broadcast_to(by_input.mean(0), by_input.shape)
    units = np.square(stretch[:, None] * by_group[:, None])
    ldls = [replace(each, variances=each.variances * units) for each in ldls]

    values = coefficients(layer.weights, whole)
    spreads = np.sqrt(output_covariance(ldls, values)) / by_group
    outputs = _output_steps(spreads.astype(np.float32), moments.importances)
    if layer.role.inputs_first:
        outputs = np.broadcast_to(outputs.mean(0), outputs.shape)
    outputs = keep_bits(outputs * by_group, OUTPUT_FACTOR_BITS)
    inputs = keep_bits(np.exp(by_input), INPUT_FACTOR_BITS)
    values /= outputs[:, None, None]
    return Quantiser(layer, whole, paged(values), outputs, inputs, ldls, moments.mean)


def old_quantiser(new: Quantiser, old: Quantised) -> tuple[Quantiser, Integers]:
    """Return a quantiser whose step of 1 is on the old grid, and the old integers in its order."""
    layer = new.layer
    rows = old.row_factors.reshape(layer.role.groups, -1)
    columns = np.broadcast_to(old.column_factors, (len(rows), len(old.column_factors)))
    outputs, inputs = (columns, rows) if layer.role.inputs_first else (rows, columns)
    integers = np.ascontiguousarray(layer.canonical(old.coefficients).transpose(0, 3, 2, 1))
    ldls = _on_bases(new, old.bases)
    values = coefficients(layer.weights, old.bases) / outputs[:, None, None]
    before = integers * inputs[:, None, :, None]
    with np.errstate(all="ignore"):
        rescale = output_covariance(ldls, before, values) / output_covariance(ldls, before)
    rescale = np.where((rescale > 1 / LARGEST_RESCALE) & (rescale < LARGEST_RESCALE), rescale, 1)
    if layer.role.inputs_first:
        rescale = np.broadcast_to(rescale.mean(0), rescale.shape)
    values /= rescale[:, None, None]
    return Quantiser(layer, old.bases, values, outputs * rescale, inputs, ldls, new.mean), integers


def _on_bases(new: Quantiser, bases: Integers) -> Sequence[LDL]:
    """Retraining hardly turns the bases, so each old one takes the nearest new one's factors."""
    if np.array_equal(bases, new.bases):
        return new.ldls
    mixes = np.square(bases @ np.linalg.pinv(new.bases.astype(np.float64))).astype(np.float32)
    ldls = []
    for ldl in new.ldls:
        nearest = (mixes * ldl.variances.mean((0, 2))).argmax(1)
        carry = ldl.carry if ldl.carry.shape[1] == 1 else ldl.carry[:, nearest]
        ldls.append(replace(ldl, carry=carry, variances=mixes @ ldl.variances))
    return ldls


def _output_steps(spreads: Floats, importances: Floats | None) -> Floats:
    """Return each output's step, (groups, outputs), from its spread and any importance."""
    typical = np.median(spreads[spreads >= 1e-3 * spreads.max()]) or 1
    steps = np.maximum(spreads / typical, SPREAD_FLOOR)
    if importances is None:
        return steps
    harm = importances.repeat(steps.size // len(importances)).reshape(steps.shape) * steps**2
    return np.asarray(steps / np.sqrt(harm / harm.mean() + IMPORTANCE_FLOOR))


def _ldls(layer: Layer, moments: Moments) -> list[LDL]:
    """A package's paths run down the stored rows. Where those are the inputs, keep their order."""
    starts = np.cumsum([0, *(covariance.shape[-1] for covariance in moments.covariances)])
    spans = list(zip(moments.covariances, starts.tolist(), strict=False))
    by_strength = [factorise(*span, moments.windows, in_order=False) for span in spans]
    if not layer.role.inputs_first or layer.role.groups > 1 or layer.block_rows < PATH_INPUTS:
        return by_strength
    in_order = [factorise(*span, moments.windows, in_order=True) for span in spans]
    usual, ordered = (sum(ldl.spill for ldl in each) for each in (by_strength, in_order))
    return in_order if ordered < MOST_SPILL * usual else by_strength
