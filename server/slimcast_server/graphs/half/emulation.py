"""An FP16 graph, rewritten so that ONNX Runtime's CPU provider rounds as a GPU does.

Left to itself, that provider runs chains of FP16 nodes in FP32 and drops the casts between them,
so nothing is rounded and nothing overflows.
"""

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from slimcast_server.graphs.editing import Editor
from slimcast_server.graphs.half.conversion import FLOAT, HALF
from slimcast_server.graphs.index import attributes, nested

# Their result's type does not simply follow their operands', so they are left in FP16.
_NOT_WIDENED = frozenset(
    """
    Bernoulli Cast CastLike DequantizeLinear EyeLike If Loop RandomNormalLike RandomUniformLike Scan
    """.split()  # noqa: SIM905
)


def computes_in_half(model: onnx.ModelProto) -> bool:
    """Say whether any node has FP16 operands. Weights that are only stored so do not count."""
    nodes = [inner for node in model.graph.node for inner in nested(node)]
    halves = {tensor.name for tensor in model.graph.initializer if tensor.data_type == HALF}
    halves |= {v.name for v in model.graph.input if v.type.tensor_type.elem_type == HALF}
    halves |= {n.output[0] for n in nodes if n.op_type == "Cast" and attributes(n)["to"] == HALF}
    return any(node.op_type != "Cast" and halves.intersection(node.input) for node in nodes)


def emulate_half(model: onnx.ModelProto) -> onnx.ModelProto:
    """Compute each FP16 node in FP32, then round its result. Tensors keep their names and types.

    A model that computes nothing in FP16 is returned itself.
    """
    if not computes_in_half(model):
        return model
    edit = Editor(model)
    ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(edit.model)
    for node in list(edit.graph.all_nodes()):
        if node.op_type != "Constant" and any(value.dtype == HALF for value in node.outputs):
            _round_results(edit, node)
    return edit.result()


def _round_results(edit: Editor, node: ir.Node) -> None:
    halves = {i: v for i, v in enumerate(node.inputs) if v is not None and v.dtype == HALF}
    widened = {} if node.op_type in _NOT_WIDENED else halves
    for position, value in widened.items():
        node.prepend(cast := edit.node("Cast", value, named=f"{value.name}_wide", to=FLOAT))
        node.replace_input_with(position, cast.outputs[0])
    for value in [value for value in node.outputs if value.dtype == HALF]:
        # A reshape that changes nothing keeps the optimiser from cancelling the two casts.
        reshape = edit.follow(value, "Reshape", "_rounded")
        if widened:
            exact, value = value, edit.follow(value, "Cast", "_exact", to=HALF).outputs[0]
            exact.type = ir.TensorType(FLOAT)
        reshape.prepend(shape := edit.node("Shape", value, named=f"{value.name}_shape"))
        reshape.resize_inputs(2)
        reshape.replace_input_with(1, shape.outputs[0])
