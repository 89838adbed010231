"""The kinds of basis filter. A set of bases is a tensor of shape (count, height, width)."""

import math
from typing import Literal, get_args

import torch
from msgspec import Struct
from torch import Tensor

from slimcast_server.training.errors import BasesError

Kind = Literal[
    "learned", "low-frequency", "fitted", "normal", "uniform", "exponential", "sobel", "line"
]

# Horizontal, vertical and the two diagonals, in that order.
_DETECTORS = {
    "sobel": [
        [[1, 2, 1], [0, 0, 0], [-1, -2, -1]],
        [[1, 0, -1], [2, 0, -2], [1, 0, -1]],
        [[0, 1, 2], [-1, 0, 1], [-2, -1, 0]],
        [[2, 1, 0], [1, 0, -1], [0, -1, -2]],
    ],
    "line": [
        [[-1, -1, -1], [2, 2, 2], [-1, -1, -1]],
        [[-1, 2, -1], [-1, 2, -1], [-1, 2, -1]],
        [[2, -1, -1], [-1, 2, -1], [-1, -1, 2]],
        [[-1, -1, 2], [-1, 2, -1], [2, -1, -1]],
    ],
}


class Bases(Struct, frozen=True):
    """Which bases a layer gets. Layers with the same random kind, count and seed share one set."""

    count: int = 3
    kind: Kind = "learned"
    seed: int = 0

    def __post_init__(self) -> None:
        if self.kind not in get_args(Kind):
            raise BasesError(f"{self.kind!r} is not a kind of basis; use one of {get_args(Kind)}.")
        if self.count < 1:
            raise BasesError(f"A layer cannot have {self.count} bases; ask for at least one.")


def make_bases(
    bases: Bases, kernels: Tensor, *, trained: bool, metric: Tensor | None = None
) -> Tensor:
    """Return the bases for `kernels`, of shape (out, in, height, width).

    Learned bases start as the fitted ones if the kernels are `trained`, and otherwise as the
    low-frequency ones.
    """
    height, width = kernels.shape[2:]
    if bases.count >= height * width:
        raise BasesError(
            f"{bases.count} bases save nothing on a {height}x{width} kernel; "
            f"use fewer than {height * width}, or leave the layer dense."
        )
    empty = torch.empty(bases.count, height, width)
    generator = torch.Generator().manual_seed(bases.seed)
    match bases.kind:
        case "normal":
            return empty.normal_(generator=generator)
        case "uniform":
            return empty.uniform_(-3, 3, generator=generator)
        case "exponential":
            return empty.exponential_(generator=generator)
        case "sobel" | "line":
            return _detectors(bases, height, width)
        case "fitted" | "learned" if trained:
            return fitted(kernels, bases.count, metric)
        case "fitted":
            raise BasesError("Fitted bases need a trained model; give weights or another kind.")
        case _:
            return low_frequency(bases.count, height, width)


def low_frequency(count: int, height: int, width: int) -> Tensor:
    """A smooth bump and its derivatives, lowest order first. They are orthonormal."""
    down, across = _bump_derivatives(height), _bump_derivatives(width)
    orders = [(row, column) for row in range(height) for column in range(width)]
    orders.sort(key=lambda order: (sum(order), max(order)))
    return torch.stack([torch.outer(down[y], across[x]) for y, x in orders[:count]]).float()


def fitted(kernels: Tensor, count: int, metric: Tensor | None = None) -> Tensor:
    """Orthonormal bases for the subspace that lies closest to `kernels`.

    Distance is `|error @ metric|`, where `metric` has shape (taps, taps). Every filter counts
    alike, since the batch norm after it usually undoes its scale.
    """
    filters = torch.nn.functional.normalize(kernels.double().flatten(1))
    rows = filters.reshape(-1, kernels[0, 0].numel())  # (out * in, taps)
    metric = torch.eye(rows.shape[1]).to(rows) if metric is None else metric
    strongest = torch.linalg.eigh(metric.T @ rows.T @ rows @ metric).eigenvectors.flip(1)
    span = torch.linalg.solve(metric.T, strongest[:, :count])  # (taps, count)
    bases: Tensor = torch.linalg.qr(span).Q.T
    return bases.reshape(count, *kernels.shape[2:]).float()


def project(kernels: Tensor, bases: Tensor, metric: Tensor | None = None) -> Tensor:
    """The coefficients, of shape (out, in, count), that come closest to `kernels`."""
    rows, span = kernels.double().flatten(2), bases.double().flatten(1)
    if metric is not None:
        rows, span = rows @ metric, span @ metric
    coefficients: Tensor = rows @ torch.linalg.pinv(span)
    return coefficients.to(kernels.dtype)


def _bump_derivatives(size: int) -> Tensor:
    """A binomial window times polynomials of rising degree, orthonormalised: (degree, size)."""
    window = torch.tensor([float(math.comb(size - 1, tap)) for tap in range(size)]).double()
    position = torch.linspace(-1, 1, size, dtype=torch.float64)
    q, r = torch.linalg.qr(window[:, None] * position[:, None] ** torch.arange(size))
    derivatives: Tensor = (q * torch.where(r.diagonal() < 0, -1, 1)).T
    return derivatives


def _detectors(bases: Bases, height: int, width: int) -> Tensor:
    detectors = torch.tensor(_DETECTORS[bases.kind], dtype=torch.float32)
    if (height, width) != (3, 3) or bases.count > len(detectors):
        raise BasesError(
            f"There are four {bases.kind} bases, all 3x3, and {bases.count} of {height}x{width} "
            "are needed; use another kind."
        )
    return detectors[: bases.count]
