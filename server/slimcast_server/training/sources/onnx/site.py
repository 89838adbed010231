"""One node of a model, with what ONNX Runtime saw at it, which is all that importing it needs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray
from torch import Tensor, nn

from slimcast_server.graphs import Graph, Tensors, array_of, attributes, names


class Unsupported(Exception):
    """This form of the operator has no torch counterpart here."""


@dataclass(frozen=True)
class GraphValues:
    """A model, and all its tensors on one feed. Whatever only shapes decide is thus a constant."""

    graph: Graph
    tensors: Tensors

    def varies(self, name: str) -> bool:
        return self.graph.values.get(name) in self.graph.varying

    def __getitem__(self, name: str) -> NDArray[Any]:
        array = array_of(self.graph.values[name])
        return self.tensors[name] if array is None else array


@dataclass(frozen=True)
class Site:
    node: ir.Node
    run: GraphValues

    @cached_property
    def settings(self) -> dict[str, Any]:
        return attributes(self.node)

    @property
    def inputs(self) -> list[str]:
        return names(self.node.inputs)

    @property
    def outputs(self) -> list[str]:
        return names(self.node.outputs)

    @property
    def before(self) -> tuple[int, ...]:
        return tuple(self.run[self.inputs[0]].shape)

    @property
    def after(self) -> tuple[int, ...]:
        return tuple(self.run[self.outputs[0]].shape)

    def get(self, name: str, default: Any = None, slot: int | None = None) -> Any:
        """Return an attribute, or the constant input in `slot` that later opsets have for it."""
        given = self.inputs[slot] if slot and slot < len(self.inputs) else ""
        if self.run.varies(given):
            raise Unsupported
        return self.run[given].tolist() if given else self.settings.get(name, default)

    def axis(self, default: int) -> int:
        return int(self.get("axis", default) % len(self.before))


class Function(nn.Module):
    """Calls a function on its inputs, between which it puts the node's constants.

    A constant is the buffer `input_N`, after its place among the node's inputs.
    """

    def __init__(self, function: Callable[..., Any], operands: Sequence[Any] = (...,)) -> None:
        """Each operand is a constant tensor or number, None, or `...` for the next input."""
        super().__init__()
        self.function = function
        self.operands = [
            f"input_{n}" if isinstance(o, Tensor) else o for n, o in enumerate(operands)
        ]
        for name, operand in zip(self.operands, operands, strict=True):
            if isinstance(operand, Tensor):
                self.register_buffer(name, operand)

    def forward(self, *inputs: Tensor) -> Any:
        given = iter(inputs)
        own = (getattr(self, each) if isinstance(each, str) else each for each in self.operands)
        return self.function(*(next(given) if each is ... else each for each in own))
