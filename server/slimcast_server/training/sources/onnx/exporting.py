"""Writing a trained trunk back into the graph that it came from, which keeps all else as it was."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from numpy.typing import NDArray
from onnx_ir.passes.common import RemoveUnusedNodesPass
from torch import Tensor, nn

from slimcast_server.errors import ModelError, gist
from slimcast_server.graphs import (
    Graph,
    LayerNode,
    Tensors,
    array_of,
    drop_training_notes,
    fold,
    input_of,
    learned_layers,
    opset_of,
)
from slimcast_server.training.bases import dense_copy
from slimcast_server.training.models import Convolution, Split, own_tensors
from slimcast_server.training.sources.onnx.importing import (
    Imported,
    as_batch,
    runs_alike,
    spelled_group_norm,
    weighted_layer,
)
from slimcast_server.training.sources.onnx.program import Program

# The input of each operator that may spell out its result's shape.
_SHAPE_SLOTS = {"Expand": 1, "Reshape": 1, "Resize": 3}


@torch.no_grad()
def export_model(imported: Imported, trunk: nn.Module, feeds: Sequence[Tensors]) -> onnx.ModelProto:
    """Return the imported model with the weights and the widths of `trunk`, a changed copy.

    Raises `ModelError` unless ONNX Runtime then gives torch's answers on `feeds`.
    """
    changed, images = dense_copy(trunk).cpu().eval(), as_batch([imported.example])
    assert isinstance(changed, Program)
    before, after = (_shapes(dense_copy(each).cpu(), images) for each in (imported.trunk, changed))
    writer = _Writer(imported.model)
    for call in changed.calls:
        output = call.outputs[0]
        pairs = zip(before[output], after[output], strict=True)
        sizes = [0 if new == old else new for old, new in pairs]
        writer.write(output, getattr(changed, call.layer), sizes)
    model = writer.result()
    try:
        cause = None if all(runs_alike(model, [changed], [f]) for f in feeds) else "other answers"
    except ModelError as error:
        cause = gist(error.__cause__ or error)
    if cause:
        raise ModelError(
            f"The graph does not take its new weights ({cause}); it may compute with a number of "
            "channels, so export it with fixed sizes."
        )
    return fold(model)  # which, in an old file that lists its constants as inputs, keeps that list


def _shapes(program: Program, images: Tensor) -> dict[str, torch.Size]:
    shapes: dict[str, torch.Size] = {}
    program.run({program.inputs[0]: images}, lambda name, made: shapes.update({name: made.shape}))
    return shapes


class _Writer:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._graph, self._opset = Graph(model), opset_of(model)
        self._learned = {layer.adder: layer for layer in learned_layers(self._graph)}
        self._uses: dict[Convolution | nn.Linear, list[LayerNode]] = defaultdict(list)

    def write(self, output: str, module: nn.Module, sizes: Sequence[int]) -> None:
        """Update the node that makes `output`. `sizes` are its axes' new ones, or else zero."""
        node, resized = self._graph.producer(output), any(sizes)
        if layer := self._learned.get(node):
            return self._uses[weighted_layer(module)].append(layer)
        for name, tensor in own_tensors(module).items():
            place = {"weight": "1", "bias": "2"}.get(name, name.removeprefix("input_"))
            if place.isdecimal() and (resized or isinstance(tensor, nn.Parameter)):
                self._feed(node, int(place), tensor.detach().numpy())
        for split in (each for each in module.modules() if isinstance(each, Split)):
            if sum(split.sizes) < split.width_before:
                self._write_split(node, split)
        if isinstance(module, nn.GroupNorm) and resized:
            self._write_groups(node, module.num_groups)
        slot = _SHAPE_SLOTS.get(node.op_type, len(node.inputs))
        if resized and any(node.inputs[slot : slot + 1]) and "axes" not in node.attributes:
            self._set_entries(node, slot, np.array(sizes, np.int64))

    def result(self) -> onnx.ModelProto:
        for module, uses in self._uses.items():
            self._write_layer(module, uses)
        RemoveUnusedNodesPass()(self._graph.model)
        model = self._graph.result()
        del model.graph.value_info[:]  # which has the old widths
        drop_training_notes(model)  # which held for the old weights
        return model

    def _write_layer(self, module: Convolution | nn.Linear, uses: Sequence[LayerNode]) -> None:
        nodes = [use.node for use in uses]
        for node in nodes:
            if isinstance(module, Convolution) and (
                module.groups > 1 or "group" in node.attributes
            ):
                node.attributes.add(ir.AttrInt64("group", module.groups))
        turned = isinstance(module, nn.Linear) and uses[0].role.inputs_first
        self._share([(node, 1) for node in nodes], module.weight.T if turned else module.weight)
        if module.bias is not None:
            self._share([(use.adder, use.bias_slot) for use in uses], module.bias)

    def _share(self, places: Sequence[tuple[ir.Node, int]], tensor: Tensor) -> None:
        """Feed one constant to several nodes' inputs. It keeps its name, which the notes go by."""
        (first, slot), *others = places
        for node, place in others:
            node.replace_input_with(place, None)
        self._feed(first, slot, tensor.detach().contiguous().numpy())
        for node, place in others:
            node.replace_input_with(place, first.inputs[slot])

    def _write_split(self, node: ir.Node, split: Split) -> None:
        if node.op_type == "Split":
            node.attributes.pop("num_outputs", None)
            settings, newest = {"split": split.sizes}, self._opset >= 13
        else:
            start, length, _ = split.sizes
            settings = {"starts": [start], "ends": [start + length], "axes": [split.axis]}
            newest = self._opset >= 10
        node.resize_inputs(1)
        for slot, (name, numbers) in enumerate(settings.items(), 1):
            if newest:
                self._graph.feed(node, slot, np.array(numbers), f"{node.outputs[0].name}.{name}")
            else:
                node.attributes.add(ir.AttrInt64s(name, numbers))

    def _write_groups(self, node: ir.Node, groups: int) -> None:
        if not (spelled := spelled_group_norm(node)):
            node.attributes.add(ir.AttrInt64("num_groups", groups))
            return
        first, norm = spelled
        self._feed(first, 1, np.array([0, groups, -1], np.int64))
        self._feed(norm, 1, np.ones(groups, np.float32))
        self._feed(norm, 2, np.zeros(groups, np.float32))

    def _set_entries(self, node: ir.Node, slot: int, new: NDArray[np.int64]) -> None:
        """Fix some entries of a shape. If the graph computes it, the others stay dynamic."""
        graph, shape = self._graph, node.inputs[slot]
        assert shape is not None
        if (known := array_of(shape)) is not None:
            new = new[-len(known) :]  # Expand's may leave out the first axes
            return self._feed(node, slot, np.where(new > 0, new, known))
        keep = graph.constant((new == 0).astype(np.int64), f"{shape.name}.cut")
        add = graph.constant(new, f"{shape.name}.cut")
        kept = graph.before(node, "Mul", shape, keep, named=f"{shape.name}.kept")
        fixed = graph.before(node, "Add", kept, add, named=f"{shape.name}.fixed")
        node.replace_input_with(slot, fixed)

    def _feed(self, node: ir.Node, slot: int, array: Any) -> None:
        self._graph.feed(node, slot, array, str((input_of(node, slot) or node.outputs[0]).name))
