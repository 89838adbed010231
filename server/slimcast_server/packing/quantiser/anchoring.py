"""Rounding new weights on a previous release's grid, so that few integers change."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slimcast_codec.packages.matching import Fingerprint, fingerprints, forerunners
from slimcast_codec.packages.package import Package
from slimcast_codec.weights import trellis
from slimcast_codec.weights.entropy import Integers, entropy_bits
from slimcast_codec.weights.quantised import Quantised
from slimcast_server.graphs import Floats, Layer
from slimcast_server.packing.quantiser.grids import old_quantiser
from slimcast_server.packing.quantiser.optq import Choose, output_covariance, round_span, weighted
from slimcast_server.packing.quantiser.rate_distortion import LARGEST_WANTED
from slimcast_server.packing.quantiser.rounding import Quantiser, Rounded

TRIED_OUTPUTS = 32  # each output is rounded on its own, so a few show what a rule costs
FACTOR_BITS = 8  # in a patch, for each output's new gain
DIRECTIONS = 64  # the most in which training's change is restored
# A direction must have the second of these shares of the energy that the base's rounding noise
# could give it. Where the strongest is far above noise, weaker ones count too, down to the first.
NOISE_SHARES = (0.25, 1.2)
MOST_NOISE = 1.5  # of the base, as a multiple of a new grid's
# What is still missing of it counts so many times over. From 15 to 150 did about as well.
COHERENT_WEIGHT = 30
LARGEST_COUNTED = 255  # for an estimate of entropy, larger integers count as this one


@dataclass(frozen=True, eq=False)
class OldGrid:
    """A layer as the previous release stored it."""

    form: Quantised
    bytes: int


@dataclass(frozen=True)
class Rule:
    """How the old integers may move."""

    step: float  # of a move, in old integers. Those on a trellis count in half steps
    scale: float  # of the new integers to the old: 2 halves the grid's step
    price: float  # the error that a move must save


@dataclass(frozen=True)
class Cost:
    error: float  # as the new grid's quantiser counts it
    patch_bytes: float
    package_bytes: float


@dataclass(frozen=True)
class Anchored:
    """A layer's new weights, on the grid that the previous release had for it.

    Arrays are (groups, bases, inputs, outputs).
    """

    quantiser: Quantiser
    old: Integers
    scales: Floats  # (groups, 1, 1, outputs): from this grid's errors to the new grid's
    noise: float  # the error that rounding alone adds, as on a new grid
    unreachable: float  # the error that the old bases leave, whatever the integers
    lag: int  # of the old trellis

    @staticmethod
    def of(new: Quantiser, old: Quantised, noise: float) -> Anchored:
        quantiser, integers = old_quantiser(new, old)
        scales = (quantiser.output_scales / new.output_scales)[:, None, None]
        unreachable = 0.0
        if len(old.bases) < new.layer.taps:
            values = (quantiser.values * quantiser.output_scales[:, None, None]).swapaxes(1, 3)
            missed = new.layer.weights - values @ old.bases.astype(np.float32)
            unreachable = float(new.output_errors(missed).sum())
        path = trellis.find(old.matrix[: new.layer.block_rows])
        return Anchored(quantiser, integers, scales, noise, unreachable, path.lag if path else 1)

    def round(self, rule: Rule) -> Rounded:
        choose = self._chooser([rule], slice(None))

        def in_new_integers(wanted: Floats, inputs: NDArray[np.intp]) -> Floats:
            chosen = choose(wanted / rule.scale, inputs) * rule.scale
            return chosen.clip(-LARGEST_WANTED, LARGEST_WANTED)

        parts, target = round(rule.step * rule.scale), self._target(self.quantiser.values, choose)
        return self.quantiser.round_by(rule.step, in_new_integers, parts, target=target)

    def costs(self, rules: Sequence[Rule], old_bytes: int) -> list[Cost]:
        """Estimate each rule's cost, from a rounding of the first outputs by all side by side."""
        some = slice(TRIED_OUTPUTS)
        old, values = self.old[..., some], np.tile(self.quantiser.values[..., some], len(rules))
        choose = self._chooser(rules, some)
        found = self._integers(self._target(values, choose), choose)
        missed = self._missed(values, found) * np.tile(self.scales[..., some], len(rules))
        errors = self._errors(missed, len(rules))
        whole, before = self.old.size / old.size, self._package_bits(old)
        costs = []
        for rule, moved, error in zip(rules, np.split(found, len(rules), 3), errors, strict=True):
            moves, new = (moved - old) * rule.scale, (moved * rule.scale).astype(np.int16)
            patch_bits = whole * self._entropy(moves.astype(np.int16))
            costs.append(
                Cost(
                    whole * float(error) + self.unreachable,
                    (patch_bits + FACTOR_BITS * self.scales.size) / 8,
                    old_bytes + whole * (self._package_bits(new) - before) / 8,
                )
            )
        return costs

    def _target(self, values: Floats, choose: Choose) -> Floats:
        """Add to the values what a first rounding misses of training's change.

        A price on moves leaves some of that change out, in every layer. Unlike rounding noise,
        these errors all undo the same thing, so they add up, and can double the drift.
        """
        if not self._change[0].size:
            return values
        return values + self._along_the_change(self._missed(values, self._integers(values, choose)))

    def _errors(self, missed: Floats, rules: int) -> Floats:
        """Return each rule's error. What noise does not explain along the change counts more."""
        (directions, measures), ldls = self._change, self.quantiser.ldls
        errors, along = (
            output_covariance(ldls, each) for each in (missed, self._along_the_change(missed))
        )
        by_chance = np.square(measures @ directions).sum((1, 2))[:, None] / directions.shape[1]
        errors, coherent = (
            each.sum(0).reshape(rules, -1).sum(1) for each in (errors, along - by_chance * errors)
        )
        return np.asarray(errors + COHERENT_WEIGHT * coherent.clip(0))

    def _along_the_change(self, missed: Floats) -> Floats:
        directions, measures = self._change
        along = directions @ (measures @ missed.reshape(len(missed), -1, missed.shape[3]))
        return np.asarray(along.reshape(missed.shape))

    def _chooser(self, rules: Sequence[Rule], outputs: slice) -> Choose:
        """Move each old integer only if that saves more error than the rule's price."""
        old, scales = self.old[..., outputs], self.scales[..., outputs]
        steps, prices = np.array([(r.step, r.price) for r in rules], "f4").T.repeat(old.shape[3], 1)
        thresholds = prices / np.square(steps * np.tile(scales, len(rules)))

        def choose(wanted: Floats, inputs: NDArray[np.intp]) -> Floats:
            start = np.tile(old[:, :, inputs].astype(np.float32), len(rules))
            distance = (wanted - start) / steps
            moves = np.rint(distance)
            saved = moves * (2 * distance - moves) * self._variances[:, :, inputs]
            moves *= saved > thresholds
            return np.asarray((start + steps * moves).clip(-LARGEST_WANTED, LARGEST_WANTED))

        return choose

    def _integers(self, values: Floats, choose: Choose) -> Floats:
        found = np.empty_like(values)
        for ldl in self.quantiser.ldls:
            round_span(ldl, values, self.quantiser.input_scales, choose, found)
        return found

    def _missed(self, values: Floats, integers: NDArray[Any]) -> Floats:
        return np.asarray(values - integers * self.quantiser.input_scales[:, None, :, None])

    @cached_property
    def _variances(self) -> Floats:
        """The error of an integer that is off by one, (groups, bases, inputs, 1)."""
        variances = np.concatenate([ldl.variances for ldl in self.quantiser.ldls], 2)
        order = np.concatenate([ldl.inputs for ldl in self.quantiser.ldls]).argsort()
        scales = self.quantiser.input_scales[:, None]
        return np.asarray(variances[:, :, order] * np.square(scales))[..., None]

    @cached_property
    def _change(self) -> tuple[Floats, Floats]:
        """The projection onto the directions in which training changed the layer's outputs most.

        It is the product of (groups, bases * inputs, directions) and its dual. The directions are
        the change's singular vectors in the inputs' covariance, found by subspace iteration.
        """
        change = self._missed(self.quantiser.values, self.old) * self.scales
        flat = change.reshape(len(change), -1, change.shape[3])
        groups, height, width = flat.shape
        dual = weighted(self.quantiser.ldls, change).reshape(flat.shape)
        mixes = np.random.default_rng(0).standard_normal((width, min(width, DIRECTIONS)), "f4")
        for _ in range(2):
            mixes = np.linalg.qr(flat.swapaxes(1, 2) @ (dual @ mixes))[0]
        noise = (flat * dual).sum((1, 2)).clip(max=MOST_NOISE * self.noise / groups)[:, None]
        flat, dual = flat @ mixes, dual @ mixes
        energies, turn = np.linalg.eigh(flat.swapaxes(1, 2) @ dual)
        # Noise has no squared singular value above this (Marchenko and Pastur, 1967).
        edge = noise * (height**-0.5 + width**-0.5) ** 2
        strongest = energies[:, -1:].clip(1e-30)
        floor = np.maximum(edge * (2 * edge / strongest).clip(*NOISE_SHARES), 1e-6 * strongest)
        energies = np.maximum(energies, floor)
        weights = (1 - floor / energies) / energies
        used = weights.any(0)
        turn = turn[:, :, used]
        return flat @ turn * weights[:, None, used], (dual @ turn).swapaxes(1, 2)

    def _package_bits(self, integers: Integers) -> float:
        """Estimate what a package spends on these, with or without the old trellis."""
        stored = self.quantiser.layer.stored(integers.swapaxes(1, 3))
        faults = int(trellis.faults(stored.reshape(len(stored), -1), self.lag)[1].sum())
        fault_bits = float(entropy_bits(np.array([faults, integers.size - faults])))
        return min(self._entropy(integers), self._entropy(integers >> 1) + fault_bits)

    def _entropy(self, integers: Integers) -> float:
        """Like the coder, keep apart the lines of different magnitudes."""
        width = 2 * LARGEST_COUNTED + 1
        keys = integers.clip(-LARGEST_COUNTED, LARGEST_COUNTED) + (
            LARGEST_COUNTED + width * self._classes
        )
        counts = np.bincount(keys.ravel(), minlength=width * (self._classes.max() + 1))
        return float(entropy_bits(counts.reshape(-1, width)).sum())

    @cached_property
    def _classes(self) -> NDArray[np.intp]:
        sizes = np.abs(self.old).mean((0, 3), np.float32, keepdims=True)
        return np.asarray(np.log2(sizes.clip(1 / 16, 64) * 16), np.intp)


def read_grids(base: Package, layers: Sequence[Layer]) -> dict[Layer, OldGrid]:
    """Return a package's form of each layer that has kept its shape."""
    new = [Fingerprint.of(each.name, each.shape, each.stored(each.weights)) for each in layers]
    grids = {}
    for layer, place in zip(layers, forerunners(new, fingerprints(base)), strict=True):
        grid = None if place is None else base.manifest.tensors[place].grid
        if place is not None and grid and (grid.rows, grid.taps) == (layer.rows, layer.taps):
            blocks = map(base.block, base.indices(place + 1))
            form = Quantised.join([b for b in blocks if isinstance(b, Quantised)])
            grids[layer] = OldGrid(form, base.stored_bytes(place + 1))
    return grids
