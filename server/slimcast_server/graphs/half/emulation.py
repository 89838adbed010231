"""An FP16 graph, rewritten so that ONNX Runtime's CPU provider rounds as a GPU does.

Left to itself, that provider runs chains of FP16 nodes in FP32 and drops the casts between them,
so nothing is rounded and nothing overflows.
"""

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from slimcast_server.graphs.graph import Graph, set_input
from slimcast_server.graphs.half.conversion import FLOAT, HALF
from slimcast_server.graphs.onnx_file import all_nodes
from slimcast_server.graphs.traits import operators

# Their result's type does not simply follow their operands', so they are left in FP16.
_NOT_WIDENED = operators(
    """Bernoulli Cast CastLike DequantizeLinear EyeLike If Loop
    RandomNormalLike RandomUniformLike Scan"""
)


def computes_in_half(model: onnx.ModelProto) -> bool:
    """Say whether any node has FP16 operands. Weights that are only stored so do not count."""
    nodes = list(all_nodes(model.graph))
    halves = {tensor.name for tensor in model.graph.initializer if tensor.data_type == HALF}
    halves |= {v.name for v in model.graph.input if v.type.tensor_type.elem_type == HALF}
    casts = (node for node in nodes if node.op_type == "Cast")
    halves |= {n.output[0] for n in casts if onnx.helper.get_node_attr_value(n, "to") == HALF}
    return any(node.op_type != "Cast" and halves.intersection(node.input) for node in nodes)


def emulate_half(model: onnx.ModelProto) -> onnx.ModelProto:
    """Compute each FP16 node in FP32, then round its result. Tensors keep their names and types.

    A model that computes nothing in FP16 is returned itself.
    """
    if not computes_in_half(model):
        return model
    graph = Graph(model)
    ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(graph.model)
    for node in list(graph.main.all_nodes()):
        if node.op_type != "Constant" and any(value.dtype == HALF for value in node.outputs):
            _round_results(graph, node)
    return graph.result()


def _round_results(graph: Graph, node: ir.Node) -> None:
    halves = {i: v for i, v in enumerate(node.inputs) if v is not None and v.dtype == HALF}
    widened = {} if node.op_type in _NOT_WIDENED else halves
    for position, value in widened.items():
        wide = graph.before(node, "Cast", value, named=f"{value.name}_wide", to=FLOAT)
        node.replace_input_with(position, wide)
    for value in [value for value in node.outputs if value.dtype == HALF]:
        # A reshape that changes nothing keeps the optimiser from cancelling the two casts.
        reshape = graph.follow(value, "Reshape", "_rounded")
        if widened:
            exact, value = value, graph.follow(value, "Cast", "_exact", to=HALF).outputs[0]
            exact.type = ir.TensorType(FLOAT)
        set_input(reshape, 1, graph.before(reshape, "Shape", value, named=f"{value.name}_shape"))
