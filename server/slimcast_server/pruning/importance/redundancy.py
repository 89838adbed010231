"""Scores that allow for channels which stand in for each other, and so cannot all be cut."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from slimcast_server.pruning.analysis.channels import Channels, Group
from slimcast_server.pruning.refitting import InputMoments
from slimcast_server.pruning.widths import Scores

TURNS = 24  # in which a group's units are taken away


def in_turn(
    channels: Channels, groups: Sequence[Group], scores: Scores, moments: Mapping[str, InputMoments]
) -> Scores:
    """Return each unit's score once all the lower ones of its group have gone.

    `scores` are of what the other channels do not foretell, so they grow as those others go.
    """
    found = scores.copy()
    for group in groups:
        readers = [_Reader(channels, n, moments[n]) for n in group.consumers if n in moments]
        left, least = group.units, 0.0
        while readers and len(left):
            now = scores[left] * np.mean([reader.growth()[left] for reader in readers], 0)
            going = np.argsort(now, kind="stable")[: math.ceil(len(group.units) / TURNS)]
            found[left[going]] = np.maximum(now[going], least * (1 + 1e-9))
            least = found[left[going]].max()
            for reader in readers:
                reader.lose(left[going])
            left = np.delete(left, going)
    return found


class _Reader:
    def __init__(self, channels: Channels, name: str, moments: InputMoments) -> None:
        side = channels.layers[name].inputs
        assert side is not None
        self._units, self._count = (
            np.repeat(channels.unit_of[side.strands], side.spans),
            channels.units,
        )
        self._precision = moments.precision
        self._start = self._variances()

    def growth(self) -> Scores:
        """Return, by unit, how many times its unforetold variance has grown."""
        ratios = (self._variances() / self._start).mean(0).numpy()
        sums, counts = (np.bincount(self._units, each, self._count) for each in (ratios, None))
        return np.asarray(sums / counts.clip(1))

    def lose(self, units: np.ndarray) -> None:
        """The precision of the channels that stay is a Schur complement."""
        lost = torch.from_numpy(np.isin(self._units, units))
        across = self._precision[:, lost]
        rest = self._precision - across.mT @ torch.linalg.solve(across[:, :, lost], across)
        self._precision, self._start = rest[:, ~lost][:, :, ~lost], self._start[:, ~lost]
        self._units = self._units[~lost.numpy()]

    def _variances(self) -> Tensor:
        return 1 / self._precision.diagonal(dim1=1, dim2=2)
