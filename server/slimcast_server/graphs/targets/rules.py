"""What the oldest runtime of each target reads.

TensorRT's rules are from the importers and `docs/operators.md` of onnx-tensorrt: 8.5-GA, 8.6-GA
and, for 10.13, the releases 10.1 and 10.15 on either side of it.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from slimcast_server.graphs.traits import operators

# The values that an attribute may have, by operator and name. A list's items are taken one by one.
Allowed = Mapping[tuple[str, str], set[object]]


@dataclass(frozen=True, eq=False)
class Rules:
    runtime: str
    opsets: tuple[int, ...]  # the newest that it reads: the first, if the graph can be put in that
    ir_version: int = 8
    lacks: frozenset[str] = operators("GroupNormalization")  # which changed its meaning in opset 21
    # The rest are TensorRT's alone.
    types: frozenset[str] = frozenset()  # that any operator may take
    constants: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # inputs that must be
    allowed: Allowed = field(default_factory=dict)
    only_floats: frozenset[str] = frozenset()
    float_weights: bool = False  # before a Q and a DQ, where integers before a DQ fail

    @property
    def is_tensorrt(self) -> bool:
        return bool(self.types)


_REDUCTIONS = operators(
    """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare"""
)
_TRANSFORMS: set[object] = {
    *("align_corners", "asymmetric", "half_pixel", "pytorch_half_pixel", "tf_half_pixel_for_nn")
}

_TENSORRT_10 = Rules(
    "TensorRT 10.13",
    opsets=(20,),
    ir_version=9,
    lacks=operators(
        """AffineGrid Bernoulli BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CenterCropPad
        Col2Im Compress ConcatFromSequence ConvInteger DFT Det DynamicQuantizeLinear
        GroupNormalization ImageDecoder MatMulInteger MaxRoiPool MaxUnpool MelWeightMatrix
        Multinomial NegativeLogLikelihoodLoss Optional OptionalGetElement OptionalHasElement
        QLinearConv QLinearMatMul RegexFullMatch SequenceAt SequenceConstruct SequenceEmpty
        SequenceErase SequenceInsert SequenceLength SequenceMap SoftmaxCrossEntropyLoss
        SplitToSequence StringConcat StringNormalizer StringSplit TfIdfVectorizer Unique"""
    ),
    types=frozenset({"bfloat16", "bool", "double", "float", "float16", "int32", "int64", "int8"}),
    constants=dict.fromkeys(_REDUCTIONS, (1,)),
    allowed={
        **{(op, "dilations"): {1} for op in ("AveragePool", "LpPool", "MaxPool")},
        ("LSTM", "input_forget"): {0},
        ("LSTM", "layout"): {0},
        ("Resize", "antialias"): {0},
        ("Resize", "coordinate_transformation_mode"): _TRANSFORMS,
        ("Resize", "keep_aspect_ratio_policy"): {"stretch"},
        ("ScatterND", "reduction"): {"none"},
    },
)
_TENSORRT_8_6 = replace(
    _TENSORRT_10,
    runtime="TensorRT 8.6",
    opsets=(17,),
    ir_version=8,
    lacks=_TENSORRT_10.lacks
    | operators("BlackmanWindow CastLike HammingWindow HannWindow Hardmax STFT"),
    types=_TENSORRT_10.types - {"bfloat16"},
    constants={"CumSum": (1,), "ReduceSum": (1,), "Slice": (3,), "Unsqueeze": (1,)},
    allowed={**_TENSORRT_10.allowed, ("ScatterElements", "reduction"): {"none"}},
    float_weights=True,
)
_TENSORRT_8_5 = replace(
    _TENSORRT_8_6,
    runtime="TensorRT 8.5",
    lacks=_TENSORRT_8_6.lacks | operators("IsInf LayerNormalization"),
    constants={**_TENSORRT_8_6.constants, "InstanceNormalization": (1, 2), "TopK": (1,)},
    only_floats=operators("ArgMax ArgMin TopK"),
)

RULES = {
    "cpu": Rules("ONNX Runtime 1.15", opsets=(18,)),
    # It would run much of opset 18 on the CPU, for want of kernels.
    "cuda": Rules("ONNX Runtime 1.15", opsets=(17, 18)),
    "jetpack5": _TENSORRT_8_5,
    "jetpack6": _TENSORRT_8_6,
    "jetpack7": _TENSORRT_10,
}

MOST_TOP_K = 3840  # in TensorRT
# The opset that gave an attribute a further value, which no schema shows.
NEW_VALUES = {
    ("Pad", "mode", "wrap"): 19,
    ("Resize", "coordinate_transformation_mode", "half_pixel_symmetric"): 19,
    **{(op, "reduction", v): 18 for op in ("ScatterElements", "ScatterND") for v in ("max", "min")},
}
