"""Rewriting a model through onnx-ir, so that all that a rewrite does not touch stays as it was."""

from __future__ import annotations

from typing import Any

import onnx
import onnx_ir as ir
from numpy.typing import NDArray


class Editor:
    """Change `graph`, then take the `result`. The model that was given is left alone."""

    def __init__(self, source: onnx.ModelProto) -> None:
        self._source = source
        self.model = ir.from_proto(source)
        self.graph = self.model.graph
        self._values = ir.convenience.create_value_mapping(self.graph)
        self._names = set(self._values)

    def fresh(self, name: str) -> str:
        """Return a name like `name` that no tensor has, in the graph or in its subgraphs."""
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name

    def constant(self, array: NDArray[Any], name: str) -> ir.Value:
        """Add an initializer. The caller sees to it that `name` is free."""
        value = ir.val(name, const_value=ir.tensor(array, name=name))
        self.graph.register_initializer(value)
        return value

    def feed(self, node: ir.Node, slot: int, array: NDArray[Any], name: str) -> None:
        """Give one of a node's inputs a new constant, whoever else reads the old one."""
        node.resize_inputs(max(len(node.inputs), slot + 1))
        old = node.inputs[slot]
        if old is not None and old.is_initializer() and only_reader(old):
            old.const_value, old.shape = ir.tensor(array), ir.Shape(array.shape)
        else:
            node.replace_input_with(slot, self.constant(array, self.fresh(name)))

    def producer(self, name: str) -> ir.Node:
        node = self._values[name].producer()
        assert node is not None
        return node

    def node(self, op: str, *inputs: ir.Value | None, named: str, **attributes: Any) -> ir.Node:
        """Make a node of one output, for the caller to place. A name would only cost bytes."""
        output = ir.Value(name=self.fresh(named))
        return ir.node(op, inputs, attributes, outputs=[output], name="")

    def follow(self, value: ir.Value, op: str, suffix: str, **attributes: Any) -> ir.Node:
        """Put a node after `value` that takes over its name and readers, and add to `value`'s."""
        node = self.node(op, value, named=f"{value.name}{suffix}", **attributes)
        hand_over(value, node.outputs[0])
        node.replace_input_with(0, value)
        producer = value.producer()
        assert producer is not None
        producer.append(node)
        return node

    def result(self) -> onnx.ModelProto:
        source, model = self._source, ir.to_proto(self.model)
        graph = model.graph
        declared = [
            value for value in graph.value_info if value.name not in self.graph.initializers
        ]
        # onnx-ir declares every initializer, sorts the metadata, and drops sparse tensors.
        for field, items in (
            (graph.value_info, declared),
            (graph.output, source.graph.output),
            (graph.sparse_initializer, source.graph.sparse_initializer),
            (model.metadata_props, source.metadata_props),
            (model.opset_import, source.opset_import),
        ):
            del field[:]
            field.extend(items)
        return model


def hand_over(old: ir.Value, new: ir.Value) -> None:
    """Let `new` stand for `old`: the two swap names, and it gets `old`'s type and readers."""
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    old.name, new.name, new.type, new.shape = new.name, old.name, old.type, old.shape


def array_of(value: ir.Value | None) -> NDArray[Any] | None:
    """Return an initializer's contents, or None for any other value."""
    return None if value is None or value.const_value is None else value.const_value.numpy()


def only_reader(value: ir.Value) -> ir.Node | None:
    """Return the one node that depends on `value`, if nothing else does."""
    uses = value.uses()
    return next(iter(uses)).node if len(uses) == 1 and not value.is_graph_output() else None
