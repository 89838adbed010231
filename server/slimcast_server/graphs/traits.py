"""What each operator does, as sets of the operators that share a trait."""

from __future__ import annotations

import onnx
import onnx_ir as ir


def operators(names: str) -> frozenset[str]:
    return frozenset(names.split())


# These only move their first input's values. Each set is named for what it may do to them.
COPYING = operators("Dropout Identity")
RESHAPING = COPYING | operators("Flatten Reshape Squeeze Unsqueeze")
REARRANGING = RESHAPING | {"Transpose"}
PICKING = operators("Gather Slice Split")
MOVING = REARRANGING | PICKING | operators("DepthToSpace Expand SpaceToDepth Tile")

SHAPE_ONLY = operators("Shape Size")  # which read no values
# A small change of their inputs leaves their outputs alone.
STEADY = SHAPE_ONLY | operators("Equal Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual")
# The smallest change of their inputs can reorder what these select, or change how much.
SELECTING = operators("ArgMax ArgMin Compress NonMaxSuppression NonZero TopK Unique")
SOFTMAXES = operators("LogSoftmax Softmax")

# The inputs at which each operator may multiply by float weights. Einsum may at any.
FLOAT_WEIGHTS = {
    **dict.fromkeys(("Conv", "ConvTranspose"), (1,)),
    **dict.fromkeys(("Gemm", "MatMul"), (0, 1)),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), (1, 2)),
}
# The inputs at which each operator has integer weights, and their zero points.
INTEGER_WEIGHTS = {
    **dict.fromkeys(("ConvInteger", "DynamicQuantizeMatMul", "MatMulInteger"), ((1, 3),)),
    **dict.fromkeys(("QGemm", "QLinearConv", "QLinearMatMul"), ((3, 5),)),
    "DynamicQuantizeLSTM": ((1, 9), (2, 11)),
    "MatMulIntegerToFloat": ((1, 5),),
    "QAttention": ((1, 7),),
}
FLOAT_LAYERS = frozenset({*FLOAT_WEIGHTS, "Einsum"})
LAYERS = FLOAT_LAYERS.union(INTEGER_WEIGHTS)
CONVOLUTIONS = frozenset(name for name in LAYERS if "Conv" in name)
LINEAR = CONVOLUTIONS | {name for name in LAYERS if "MatMul" in name or "Gemm" in name}
FLOAT_LINEAR = LINEAR & FLOAT_LAYERS

# What runtimes do around a Q and a DQ, which does not follow from what the operators compute.
# Both ONNX Runtime and TensorRT run these on integers, if the result keeps the input's scale.
KEEPING_SCALE = operators("Flatten MaxPool Reshape Resize Split Transpose")
# ONNX Runtime moves a DQ past these, which may give its weights other neighbours.
PASSED_BY_DQ = operators("Identity Reshape Slice Squeeze Transpose Unsqueeze")
# With one activation for input, it may remove these, fold them into a layer, or move a Q past.
VANISHING = PASSED_BY_DQ | operators(
    "Add BatchNormalization Cast Clip Dropout MaxPool Mul Pad Relu"
)

# Those of ONNX Runtime's own operators that its quantiser writes.
_QUANTISED = operators("DequantizeLinear QLinearAdd QLinearSoftmax QuantizeLinear")


def operator(node: ir.Node | onnx.NodeProto | None) -> str:
    """Return a node's type. One that may do anything has its domain in front, and so no traits."""
    if node is None:
        return ""
    kind, domain = node.op_type, node.domain
    quantised = domain == "com.microsoft" and (kind in _QUANTISED or kind in INTEGER_WEIGHTS)
    return kind if domain in ("", "ai.onnx") or quantised else f"{domain}.{kind}"
