"""Layers for what ONNX does at fixed sizes, which go on working when channels are cut."""

import math
import operator
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor, nn


class Split(nn.Module):
    """Parts along an axis. Each place says which part it is in, so it is cut like a norm."""

    parts: Tensor

    def __init__(self, axis: int, sizes: Sequence[int]) -> None:
        super().__init__()
        self.axis, self.sizes, self.width_before = axis, list(sizes), sum(sizes)
        self.register_buffer("parts", torch.repeat_interleave(torch.tensor(sizes)))

    def forward(self, x: Tensor) -> list[Tensor]:
        return list(torch.split(x, self.sizes, self.axis))


class Mean(nn.Module):
    """The mean along one axis, which stays. Layer normalisation is often spelled out with it."""

    def __init__(self, axis: int) -> None:
        super().__init__()
        self.axis = axis

    def forward(self, x: Tensor) -> Tensor:
        return x.mean(self.axis, keepdim=True)


class Reshape(nn.Module):
    """From one shape to another, each of which grows with the batch and shrinks with a cut."""

    def __init__(self, before: Sequence[int], after: Sequence[int]) -> None:
        super().__init__()
        self.before, self.after = tuple(before), tuple(after)

    def destination(self, axis: int) -> int | None:
        """Return the new axis that begins with the whole of an old one, if there is such."""
        start, size = math.prod(self.before[1:axis]), self.before[axis]
        for new in range(1, len(self.after) if self.after[:1] == self.before[:1] else 0):
            if math.prod(self.after[1:new]) == start and self.after[new] % size == 0:
                return new
        return None

    def forward(self, x: Tensor) -> Tensor:
        sizes = list(self.after)
        for axis, (now, was) in enumerate(zip(x.shape, self.before, strict=True)):
            if now != was:
                new = self.destination(axis) if axis and now < was else self._holder(axis)
                sizes[new or 0] = sizes[new or 0] * now // was
        return x.reshape(sizes)

    def _holder(self, axis: int) -> int:
        """Return the new axis that has the batch, which attention may have moved to this one."""
        # torch's attention turns (tokens, batch, width) into the rows of a linear layer, and back.
        if len(self.after) == 2 and axis == 1 and self.after[0] == self.before[0]:
            return 0
        if (
            len(self.before) == 2
            and self.before[0] > 1
            and self.after == (self.before[0], 1, self.before[1])
        ):
            return 1
        ends = enumerate(accumulate(self.after, operator.mul, initial=1))
        start = math.prod(self.before[:axis])
        return next(new - (end > start) for new, end in ends if end >= start)


class Resample(nn.Module):
    """Any linear map of an image's rows, and then of its columns."""

    rows: Tensor  # (new height, height)
    columns: Tensor  # (width, new width)

    def __init__(self, rows: Tensor, columns: Tensor) -> None:
        super().__init__()
        self.register_buffer("rows", rows, persistent=False)
        self.register_buffer("columns", columns, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.rows @ (x @ self.columns)


PIECES = (Split, Mean, Reshape, Resample)
