"""Torch models: building, tracing, reshaping, scoring, saving and exporting them."""

from slimcast_server.training.models import shapes
from slimcast_server.training.models.architectures import BUILT_IN
from slimcast_server.training.models.evaluation import accuracy, parameter_count, predict, top1
from slimcast_server.training.models.export import INPUT, agree, checked_onnx, export_onnx
from slimcast_server.training.models.heads import (
    check_classifier,
    class_count,
    head_name,
    replace_head,
)
from slimcast_server.training.models.padded_sums import is_sum, with_padded_sums
from slimcast_server.training.models.pieces import PIECES, Mean, Resample, Reshape, Split
from slimcast_server.training.models.shapes import (
    Convolution,
    Pruning,
    as_pruned,
    groups_of,
    own_tensors,
    reshape_layer,
    widths,
)
from slimcast_server.training.models.sources import Network, build, is_factory
from slimcast_server.training.models.tracing import (
    CHANNELWISE,
    NORMS,
    depends_on_mode,
    holds_only_vectors,
    library_name,
    trace,
)
from slimcast_server.training.models.weights import (
    Weights,
    apply_weights,
    read_weights,
    same_model,
    sketch,
    storable,
    weights_of,
    write_weights,
)

__all__ = [
    "BUILT_IN",
    "CHANNELWISE",
    "INPUT",
    "NORMS",
    "PIECES",
    "Convolution",
    "Mean",
    "Network",
    "Pruning",
    "Resample",
    "Reshape",
    "Split",
    "Weights",
    "accuracy",
    "agree",
    "apply_weights",
    "as_pruned",
    "build",
    "check_classifier",
    "checked_onnx",
    "class_count",
    "depends_on_mode",
    "export_onnx",
    "groups_of",
    "head_name",
    "holds_only_vectors",
    "is_factory",
    "is_sum",
    "library_name",
    "own_tensors",
    "parameter_count",
    "predict",
    "read_weights",
    "replace_head",
    "reshape_layer",
    "same_model",
    "shapes",
    "sketch",
    "storable",
    "top1",
    "trace",
    "weights_of",
    "widths",
    "with_padded_sums",
    "write_weights",
]
