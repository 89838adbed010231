"""Narrowing a model to some of its classes, by silencing the others in its last layers."""

from __future__ import annotations

import difflib
from collections.abc import Iterator, Sequence

import numpy as np
import onnx

from slimcast_client.vision import planes_of
from slimcast_codec.packages.description import Columns, Description, Head
from slimcast_server.errors import OptionError
from slimcast_server.fidelity.measures.measure import Array
from slimcast_server.graphs import (
    Graph,
    LayerNode,
    Runner,
    Tensors,
    array_of,
    fold,
    last_layers,
    output_parts,
)
from slimcast_server.samples import plain

SILENT = -1000.0  # a logit far below any real one, that FP16 still holds
FAINT = 1e-6  # a runtime's sigmoid of that is not quite zero
BACKGROUNDS = ("background", "__background__")


def chosen_classes(
    wanted: Sequence[str | int], model: onnx.ModelProto, described: Description, feed: Tensors
) -> tuple[int, ...]:
    """Return the numbers of the classes that are `wanted`, by name or by number."""
    names, count = described.class_names, _scores(model, described, feed).shape[1]
    if _ends_with_no_object(described.head):
        count -= 1
    kept = {index for each in wanted for index in _numbers(str(each).strip(), names, count)}
    if gone := described.kept_classes and kept.difference(described.kept_classes):
        raise OptionError(f"The model has already lost class {min(gone)}; start from the original.")
    maps = described.maps
    if maps and maps.values != "sigmoid" and (not names or plain(names[0]) in BACKGROUNDS):
        kept.add(0)  # which the other classes' pixels join
    if len(kept) < (1 if described.head or (maps and maps.values == "sigmoid") else 2):
        raise OptionError(
            "With one class, the answer would never change; give --classes at least two."
        )
    return tuple(sorted(kept)) if len(kept) < count else ()


def narrowed(model: onnx.ModelProto, described: Description, feed: Tensors) -> onnx.ModelProto:
    """Return a model that never reports any class but `described.kept_classes`.

    Raises `OptionError` unless, on `feed`, the others are then silent and the boxes as they were.
    """
    whole = model = fold(model)
    count = _scores(whole, described, feed).shape[1]
    others = np.isin(range(count), described.kept_classes, invert=True)
    if _ends_with_no_object(described.head):
        others[-1] = False
    for layer in last_layers(whole):
        if (rows := _rows_of(others, whole, layer, described, feed)) is not None:
            model = _held_at(SILENT, model, layer, rows)
    left = _scores(model, described, feed)[:, others]
    silent = ((np.abs(left) <= FAINT) | (left < SILENT / 2)).all()
    before, after = (_boxes(each, described.head, feed) for each in (whole, model))
    if not silent or not np.allclose(before, after):
        raise OptionError(
            "The model's last layers do not show which outputs belong to each class; leave out "
            "--classes."
        )
    return model


def _ends_with_no_object(head: Head | None) -> bool:
    return head is not None and head.activation == "softmax"


def _rows_of(
    others: Array, model: onnx.ModelProto, layer: LayerNode, described: Description, feed: Tensors
) -> Array | None:
    """Return the fewest outputs of a layer that move the most of the `others`, and no kept class.

    Each layout is tried both silent and loud, since a score on one frame may be zero already.
    """
    found = []
    for rows in _layouts(layer, described, others):
        low, high = (
            _scores(_held_at(logit, model, layer, rows), described, feed)
            for logit in (SILENT, -SILENT)
        )
        if (moved := high > low).any() and not moved[:, ~others].any():
            found.append(((moved.sum(), -rows.sum()), rows))
    return max(found, key=lambda each: each[0])[1] if found else None


def _numbers(wanted: str, names: Sequence[str], count: int) -> list[int]:
    known = [plain(name) for name in names]
    if found := [index for index, name in enumerate(known) if name == plain(wanted)]:
        return found
    if wanted.isdecimal() and int(wanted) < count:
        return [int(wanted)]
    near = difflib.get_close_matches(plain(wanted), known)
    hint = f"names such as {', '.join(near or names[:3])}" if names else "--class-names too"
    raise OptionError(f"The model has no class {wanted!r}; give numbers under {count}, or {hint}.")


def _scores(model: onnx.ModelProto, described: Description, feed: Tensors) -> Array:
    """Return what rises and falls with each class, as (places, classes)."""
    head, maps = described.head, described.maps
    if (head and head.labels) or (maps and maps.values == "classes"):
        return _scores_before_choosing(model, len(described.class_names), feed)
    if described.task == "other":
        raise OptionError("--classes is for a classifier, a detector or a segmenter; give --task.")
    if head:
        return _columns(model, head, [head.scores], feed)
    name = maps.output if maps else described.outputs[0].name
    output = Runner(model, [name])(feed)[name]
    classes = planes_of(maps, output) if maps else output
    return np.moveaxis(classes, 1, -1).reshape(-1, classes.shape[1])


def _boxes(model: onnx.ModelProto, head: Head | None, feed: Tensors) -> Array:
    """Return all of a head but its scores, unless those choose its rows."""
    if head is None or head.labels:
        return np.zeros(0)
    return _columns(model, head, [part for part in head.parts if part != head.scores], feed)


def _columns(model: onnx.ModelProto, head: Head, parts: Sequence[Columns], feed: Tensors) -> Array:
    outputs = Runner(model, [part.output for part in parts])(feed)
    tables = {
        part: outputs[part.output].swapaxes(-1, -2 if head.has_columns_first(part) else -1)
        for part in parts
    }
    return np.hstack([a.reshape(-1, p.width)[:, p.start : p.stop] for p, a in tables.items()])


def _scores_before_choosing(model: onnx.ModelProto, count: int, feed: Tensors) -> Array:
    parts = output_parts(model)
    parts = [part for part in parts if part.kind != "values"] or parts
    tensors = Runner(model, [part.name for part in parts])(feed).values()
    found = [np.moveaxis(a, a.shape.index(count, 1), -1) for a in tensors if count in a.shape[1:]]
    if not found:
        raise OptionError("The model's classes cannot be counted; give --class-names too.")
    return np.concatenate([each.reshape(-1, count) for each in found])


def _layouts(layer: LayerNode, described: Description, others: Array) -> Iterator[Array]:
    """Yield the layer's outputs that may be the other classes': alone, or in rows of the head."""
    width = layer.width
    layouts = [others]
    if head := described.head:
        layouts += [np.pad(others, (head.scores.start, head.scores.width - head.scores.stop))]
        if head.labels:  # before the NMS, a box comes first, and perhaps its objectness
            layouts += [np.pad(others, (4, 0)), np.pad(others, (5, 0))]
    yield from (np.tile(each, width // len(each)) for each in layouts if width % len(each) == 0)


def _held_at(
    logit: float, model: onnx.ModelProto, layer: LayerNode, rows: Array
) -> onnx.ModelProto:
    """Return a model in which these `rows` of a layer's outputs are constant."""
    graph, name = Graph(model), layer.weight_name
    weight, bias = np.array(array_of(graph.values[name])), array_of(layer.bias)
    weight.swapaxes(0, int(layer.role.inputs_first))[rows] = 0
    graph.feed(graph.producer(layer.output_name), 1, weight, name)
    adder, slot = graph.producer(layer.biased_name), layer.bias_slot
    if adder.op_type == "MatMul":  # which has no place for a bias
        adder, slot = graph.follow(adder.outputs[0], "Add", ".product"), 1
    bias = np.where(rows, logit, 0 if bias is None else bias).astype(weight.dtype)
    graph.feed(adder, slot, bias, layer.bias_name or f"{name}.bias")
    return graph.result()
