"""What a rule of the backward pass is given."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True)
class NodeCall:
    """A node as it ran, and one of its outputs. A tensor that was left out is empty."""

    node: ir.Node
    settings: Mapping[str, Any]
    opset: int
    inputs: Sequence[Array]
    outputs: Sequence[Array]
    place: int  # of the output whose gradient is given
    memory: dict[Any, Any]  # what the rule keeps for this node from one pass to the next

    @property
    def x(self) -> Array:
        return self.inputs[0]

    @property
    def y(self) -> Array:
        return self.outputs[self.place]
