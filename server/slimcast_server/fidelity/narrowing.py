"""Narrowing a model to some of its classes, by silencing the others in its last layers."""

from __future__ import annotations

import difflib
from collections.abc import Iterator, Sequence

import numpy as np
import onnx

from slimcast_client.masks import planes_of
from slimcast_codec.description import Description
from slimcast_server.errors import OptionError
from slimcast_server.fidelity.measures import Array
from slimcast_server.graphs import (
    Editor,
    Graph,
    Learned,
    Runner,
    Tensors,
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
    count -= bool(described.head and described.head.activation == "softmax")
    kept = {index for each in wanted for index in _numbers(str(each).strip(), names, count)}
    if gone := described.kept_classes and kept.difference(described.kept_classes):
        raise OptionError(f"The model has already lost class {min(gone)}; start from the original.")
    maps = described.maps
    if maps and maps.values != "sigmoid" and (not names or plain(names[0]) in BACKGROUNDS):
        kept.add(0)  # which the other classes' pixels join
    if len(kept) < (1 if described.head or (maps and maps.values == "sigmoid") else 2):
        raise OptionError("With one class, the answer would never change; give --classes more.")
    return tuple(sorted(kept)) if len(kept) < count else ()


def narrowed(model: onnx.ModelProto, described: Description, feed: Tensors) -> onnx.ModelProto:
    """Return a model that never reports any class but `described.kept_classes`.

    Each last layer is tried in each layout that a head may have, and stays silenced if that
    lowers the other classes' scores on `feed`, and no kept one's.
    """
    model = fold(model)
    scores = _scores(model, described, feed)
    others = np.isin(range(scores.shape[1]), described.kept_classes, invert=True)
    others[-1] &= not (described.head and described.head.activation == "softmax")  # "no object"
    for layer in last_layers(model):
        for rows in _layouts(Graph(model), layer, described, others):
            candidate = _silenced(model, layer, rows)
            fall = scores - (found := _scores(candidate, described, feed))
            if fall[:, others].max() > FAINT**2 and fall[:, ~others].max() <= FAINT:
                model, scores = candidate, found
                break
    left = scores[:, others]
    if not ((np.abs(left) <= FAINT) | (left < SILENT / 2)).all():
        raise OptionError(
            "The model's last layers do not show which outputs are each class's; "
            "leave out --classes."
        )
    return model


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
    name = head.scores.output if head else maps.output if maps else described.outputs[0].name
    output = Runner(model, [name])(feed)[name]
    if head:
        table = output.swapaxes(-1, -2) if head.columns_first else output
        return table.reshape(-1, head.scores.width)[:, head.scores.start : head.scores.stop]
    classes = planes_of(maps, output) if maps else output
    return np.moveaxis(classes, 1, -1).reshape(-1, classes.shape[1])


def _scores_before_choosing(model: onnx.ModelProto, count: int, feed: Tensors) -> Array:
    parts = output_parts(model)
    parts = [part for part in parts if part.kind != "values"] or parts
    tensors = Runner(model, [part.name for part in parts])(feed).values()
    found = [np.moveaxis(a, a.shape.index(count, 1), -1) for a in tensors if count in a.shape[1:]]
    if not found:
        raise OptionError("The model's classes cannot be counted; give --class-names too.")
    return np.concatenate([each.reshape(-1, count) for each in found])


def _layouts(
    graph: Graph, layer: Learned, described: Description, others: Array
) -> Iterator[Array]:
    """Yield the layer's outputs that may be the other classes': alone, or in rows of the head."""
    width = graph.constants[layer.node.input[1]].dims[layer.inputs_first]
    layouts = [others]
    if head := described.head:
        layouts += [np.pad(others, (head.scores.start, head.scores.width - head.scores.stop))]
        layouts += [np.pad(others, (5, 0))] if head.labels else []  # YOLOv5's, before its NMS
    yield from (np.tile(each, width // len(each)) for each in layouts if width % len(each) == 0)


def _silenced(model: onnx.ModelProto, layer: Learned, rows: Array) -> onnx.ModelProto:
    graph, edit, name = Graph(model), Editor(model), layer.node.input[1]
    weight, bias = np.array(graph.array(name)), graph.array(layer.bias or "")
    weight.swapaxes(0, int(layer.inputs_first))[rows] = 0
    edit.feed(edit.producer(layer.node.output[0]), 1, weight, name)
    if bias is not None or layer.node.op_type != "MatMul":
        bias = np.where(rows, SILENT, 0 if bias is None else bias).astype(weight.dtype)
        edit.feed(edit.producer(layer.output), layer.bias_slot, bias, layer.bias or f"{name}.bias")
    return edit.result()
