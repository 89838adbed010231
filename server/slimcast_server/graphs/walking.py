"""Getting from a node or a value of a `Graph` to its neighbours, and to all that those lead to."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, TypeVar

import onnx_ir as ir
from numpy.typing import NDArray

from slimcast_server.graphs.traits import operator

T = TypeVar("T")


def walk(starts: Iterable[T], step: Callable[[T], Iterable[T]]) -> Iterator[T]:
    """Yield the starts and all that steps lead to from them: each once, and the nearest first."""
    queue = list(dict.fromkeys(starts))
    seen = set(queue)
    for each in queue:
        yield each
        for further in step(each):
            if further not in seen:
                seen.add(further)
                queue.append(further)


def upstream(starts: Iterable[ir.Value], within: Collection[ir.Value]) -> set[ir.Value]:
    """Return these values, and all from which they are computed by way of those `within`."""
    return set(walk(starts, lambda value: (v for v in reads(value.producer()) if v in within)))


def input_of(node: ir.Node | None, slot: int = 0) -> ir.Value | None:
    return node.inputs[slot] if node is not None and slot < len(node.inputs) else None


def producer(node: ir.Node | None, slot: int = 0) -> ir.Node | None:
    """Return the node that makes one of this one's inputs."""
    return value.producer() if (value := input_of(node, slot)) else None


def skip_back(
    node: ir.Node | None,
    kinds: Collection[str],
    back: Callable[[ir.Node | None], ir.Node | None] = producer,
) -> ir.Node | None:
    """Go `back` from a node for as long as it is of one of these kinds."""
    *_, last = walk([node], lambda each: [back(each)] if operator(each) in kinds else [])
    return last


def only_reader(value: ir.Value) -> ir.Node | None:
    """Return the one node that depends on `value`, if nothing else does and it is no subgraph's."""
    if len(value.uses()) != 1 or value.is_graph_output():
        return None
    return next((node for node in value.consumers() if node.graph is value.graph), None)


def nested(node: ir.Node) -> Iterator[ir.Node]:
    """Yield the node, and all nodes inside it."""
    yield node
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            yield from attribute.as_graph().all_nodes()


def reads(node: ir.Node | None) -> list[ir.Value]:
    """List a node's inputs, and what its subgraphs read from around it."""
    if node is None:
        return []
    return [v for inner in nested(node) for v in inner.inputs if v and v.graph is node.graph]


def names(values: Iterable[ir.Value | None]) -> list[str]:
    """As in a file, an input or an output that is left out has the empty name."""
    return [(value and value.name) or "" for value in values]


def attributes(node: ir.Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def array_of(value: ir.Value | None) -> NDArray[Any] | None:
    """Return an initializer's contents, or None for any other value."""
    return None if value is None or value.const_value is None else value.const_value.numpy()
