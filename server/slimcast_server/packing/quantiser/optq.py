"""OPTQ (Frantar et al., 2023): later inputs make up for the rounding of earlier ones.

This is the LDL form of Chee et al. (2023). Arrays are
(groups, bases, inputs, outputs), and each group and basis is a problem of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slimcast_server.graphs import Floats
from slimcast_server.packing.resources.paging import paged

# Covariances from a few hundred samples overstate how well inputs stand in for each other, so
# their off-diagonal is shrunk, and the more so the fewer windows there are for each input.
LEAST_SHRINKAGE = 0.2
# An input that was silent on the samples may not be in the field: it counts as this share of the
# mean variance.
VARIANCE_FLOOR = 0.15
# Inputs are rounded in so many stages, and only later stages make up for earlier ones. The last
# are the narrowest, as the strongest inputs are there.
STAGES = 24
# Where the trellis runs along the inputs, they keep their order, and a path is settled at the end
# of each stage. So the stages are equal, and fewer.
PATH_STAGES, PATH_STAGE_INPUTS = 8, 16

# Takes the values wanted for some inputs and those inputs' numbers, and gives whole numbers.
Choose = Callable[[Floats, NDArray[np.intp]], Floats]


@dataclass(frozen=True)
class LDL:
    """The LDL factors of one span of the inputs' covariance, in the order of rounding."""

    inputs: NDArray[np.intp]
    carry: Floats  # (groups, bases, inputs, inputs): the share of each earlier error to take up
    variances: Floats  # (groups, bases, inputs): of what later inputs cannot stand in for
    in_order: bool  # of the layer's inputs, where otherwise the weakest come first

    @cached_property
    def stages(self) -> list[tuple[slice, Floats]]:
        """Each stage's inputs, with the inverse of their own part of the factor."""
        found = []
        for stage in _stages(len(self.inputs), self.in_order):
            eye = np.eye(stage.stop - stage.start, dtype=np.float32)
            found.append((stage, np.linalg.inv(self.carry[:, :, stage, stage] + eye)))
        return found

    @property
    def spill(self) -> float:
        """The factor by which the error grows, since a stage's inputs are rounded all at once."""
        spilt = 0.0
        for stage in _stages(len(self.inputs), self.in_order):
            own, variances = self.carry[:, :, stage, stage], self.variances[:, :, None, stage]
            spilt += float((variances @ np.square(own) / variances).sum())
        return 1 + spilt / self.variances.size

    def whiten(self, values: Floats) -> Floats:
        """Return the coefficients of inputs that are uncorrelated, and have `variances`."""
        ordered = values[:, :, self.inputs]
        return ordered + self.carry @ ordered


def output_covariance(ldls: Sequence[LDL], first: Floats, second: Floats | None = None) -> Floats:
    """Return the covariance, (groups, outputs), of two sets of coefficients' outputs, or one's."""
    total = np.zeros((first.shape[0], first.shape[3]), np.float32)
    for ldl in ldls:
        product = ldl.whiten(first)
        product *= product if second is None else ldl.whiten(second)
        total += (ldl.variances[:, :, None] @ product).sum((1, 2))
    return total


def weighted(ldls: Sequence[LDL], values: Floats) -> Floats:
    """Multiply by the inputs' covariance. A sum of products with this is `output_covariance`."""
    result = np.empty_like(values)
    for ldl in ldls:
        scaled = ldl.whiten(values) * ldl.variances[..., None]
        result[:, :, ldl.inputs] = scaled + ldl.carry.swapaxes(2, 3) @ scaled
    return result


def factorise(covariance: Floats, first_input: int, windows: int, in_order: bool) -> LDL:
    width = covariance.shape[-1]
    diagonal = np.maximum(np.diagonal(covariance, axis1=2, axis2=3), 0).astype(np.float64)
    level = diagonal.mean((1, 2), keepdims=True)
    floor = VARIANCE_FLOOR * np.maximum(diagonal.mean(2, keepdims=True), 0.1 * level)
    floor += 1e-4 * level.mean() or 1.0
    shrinkage = max(LEAST_SHRINKAGE, width / (width + windows))
    # Weak inputs are rounded first, as strong ones can stand in for them. Cholesky runs backwards.
    order = np.argsort(-(np.arange(width) if in_order else diagonal.mean((0, 1))), kind="stable")
    damped = (1 - shrinkage) * covariance[:, :, order][..., order].astype(np.float64)
    damped[:, :, np.arange(width), np.arange(width)] = (diagonal + floor)[..., order]
    lower = np.linalg.cholesky(damped)[..., ::-1, ::-1]
    root = np.diagonal(lower, axis1=2, axis2=3)
    carry = (lower / root[..., None, :]).swapaxes(2, 3) - np.eye(width)
    return LDL(
        first_input + order[::-1],
        paged(np.ascontiguousarray(carry, np.float32)),
        np.square(root).astype(np.float32),
        in_order,
    )


def round_span(
    ldl: LDL, values: Floats, steps: Floats, choose: Choose, integers: NDArray[Any]
) -> None:
    """Fill the span's part of `integers`, in units of `steps`, (groups, inputs)."""
    values = values[:, :, ldl.inputs]
    errors = np.empty_like(values)
    for stage, untangle in ldl.stages:
        inputs, done = ldl.inputs[stage], slice(stage.start)
        carried = untangle @ (ldl.carry[:, :, stage, done] @ errors[:, :, done])
        step = steps[:, None, inputs, None]
        integers[:, :, inputs] = whole = choose((values[:, :, stage] + carried) / step, inputs)
        errors[:, :, stage] = values[:, :, stage] - whole * step


def _stages(width: int, in_order: bool) -> list[slice]:
    count = min(PATH_STAGES, -(-width // PATH_STAGE_INPUTS)) if in_order else min(width, STAGES)
    shares = (1 - (1 - i / count) ** (1 if in_order else 2) for i in range(count + 1))
    edges = [i + round((width - count) * share) for i, share in enumerate(shares)]
    return [slice(*pair) for pair in pairwise(edges)]
