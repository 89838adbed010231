"""The one index of a model, for reading it and for rewriting it. Its parts are onnx-ir's."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from typing import Any

import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from slimcast_server.errors import ModelError, gist
from slimcast_server.graphs.onnx_file import readable_by_ir
from slimcast_server.graphs.traits import SHAPE_ONLY, operator
from slimcast_server.graphs.walking import input_of, nested, only_reader, walk

# It calls a valid model invalid if that has a sparse initializer or a plugin's binary attribute.
logging.getLogger("onnx_ir").setLevel(logging.ERROR)


class Graph:
    """Read `main`, or change it and take the `result`. The model that was given is left alone.

    `values` and `varying` are those of that model, and do not follow any changes.
    """

    def __init__(self, source: onnx.ModelProto) -> None:
        self.source = source
        try:
            self.model = ir.from_proto(readable_by_ir(source))
        except ir.serde.SerdeError as error:
            *_, cause = walk([error.__cause__ or error], lambda e: filter(None, [e.__cause__]))
            raise ModelError(
                f"The model's graph cannot be read ({gist(cause)}); check it with onnx.checker."
            ) from error
        self.main = self.model.graph
        self.values = ir.convenience.create_value_mapping(self.main, include_subgraphs=False)
        self._names = set(ir.convenience.create_value_mapping(self.main))

    def producer(self, name: str) -> ir.Node:
        node = self.values[name].producer()
        assert node is not None
        return node

    @cached_property
    def varying(self) -> set[ir.Value]:
        """The tensors that depend on the inputs' values, and not only on their shapes."""
        return self.downstream(value for value in self.main.inputs if not value.is_initializer())

    def downstream(
        self,
        starts: Iterable[ir.Value],
        stops: Collection[str] = SHAPE_ONLY,
        held: Collection[ir.Value] = (),
    ) -> set[ir.Value]:
        """Return these values, and all that operators other than `stops` compute from them.

        The `held` values are taken as given, so nothing is reached by way of them.
        """

        def results(value: ir.Value) -> Iterator[ir.Value]:
            for reader in value.consumers():
                for node in {reader, self._holders.get(reader, reader)}:
                    if operator(node) not in stops:
                        yield from (v for v in node.outputs if v.name and v not in held)

        return set(walk(starts, results))

    @cached_property
    def _holders(self) -> dict[ir.Node, ir.Node]:
        """For each node of a subgraph, the node of the main graph that it lies in."""
        return {inner: node for node in self.main for inner in nested(node) if inner is not node}

    def fresh(self, name: str) -> str:
        """Return a name like `name` that no tensor has, in the graph or in its subgraphs."""
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name

    def constant(self, array: NDArray[Any], name: str, *, is_free: bool = False) -> ir.Value:
        """Add an initializer with a name like `name`, or with just that if it `is_free`."""
        name = name if is_free else self.fresh(name)
        value = ir.val(name, const_value=ir.tensor(array, name=name))
        self.main.register_initializer(value)
        return value

    def feed(self, node: ir.Node, slot: int, array: NDArray[Any], name: str) -> None:
        """Give one of a node's inputs a new constant, whoever else reads the old one."""
        old = input_of(node, slot)
        if old is not None and old.is_initializer() and only_reader(old):
            old.const_value, old.shape = ir.tensor(array), ir.Shape(array.shape)
        else:
            set_input(node, slot, self.constant(array, name))

    def node(self, op: str, *inputs: ir.Value | None, named: str, **attributes: Any) -> ir.Node:
        """Make a node of one output, for the caller to place. A name would only cost bytes."""
        output = ir.Value(name=self.fresh(named))
        return ir.node(op, inputs, attributes, outputs=[output], name="")

    def before(
        self, node: ir.Node, op: str, *inputs: ir.Value | None, named: str, **attributes: Any
    ) -> ir.Value:
        """Put a new node before `node`, and return its output."""
        node.prepend(new := self.node(op, *inputs, named=named, **attributes))
        return new.outputs[0]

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
        source, model = self.source, ir.to_proto(self.model)
        graph = model.graph
        declared = [value for value in graph.value_info if value.name not in self.main.initializers]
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


def set_input(node: ir.Node, slot: int, value: ir.Value) -> None:
    node.resize_inputs(max(len(node.inputs), slot + 1))
    node.replace_input_with(slot, value)
