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
from slimcast_server.graphs.onnx_file import all_tensors

# Their result's type does not simply follow their operands', so they are left in FP16.
_NOT_WIDENED = frozenset(
    """
    Bernoulli Cast CastLike DequantizeLinear EyeLike If Loop RandomNormalLike RandomUniformLike Scan
    """.split()  # noqa: SIM905
)


def has_half(model: onnx.ModelProto) -> bool:
    """Say whether any weight, input or cast of the model is FP16."""
    casts = (n for node in model.graph.node for n in nested(node) if n.op_type == "Cast")
    return HALF in {
        *(tensor.data_type for tensor in all_tensors(model)),
        *(value.type.tensor_type.elem_type for value in model.graph.input),
        *(attributes(node)["to"] for node in casts),
    }


def emulate_half(model: onnx.ModelProto) -> onnx.ModelProto:
    """Compute each FP16 node in FP32, then round its result. Tensors keep their names and types.

    A model with no FP16 in it is returned itself.
    """
    if not has_half(model):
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
