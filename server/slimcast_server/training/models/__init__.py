"""Any torch module: tracing, reshaping, scoring and saving it."""

from slimcast_server.training.models.choices import Chooser, TopK, holding_choices, noting_choices
from slimcast_server.training.models.evaluation import (
    EVALUATION_BATCH,
    accuracy,
    agree,
    parameter_count,
    predict,
)
from slimcast_server.training.models.padded_sums import is_sum, with_padded_sums
from slimcast_server.training.models.pieces import PIECES, Mean, Resample, Reshape, Split
from slimcast_server.training.models.shapes import (
    Convolution,
    Pruning,
    as_pruned,
    groups,
    groups_of,
    own_tensors,
    reshape_layer,
    widths,
)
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
    "CHANNELWISE",
    "EVALUATION_BATCH",
    "NORMS",
    "PIECES",
    "Chooser",
    "Convolution",
    "Mean",
    "Pruning",
    "Resample",
    "Reshape",
    "Split",
    "TopK",
    "Weights",
    "accuracy",
    "agree",
    "apply_weights",
    "as_pruned",
    "depends_on_mode",
    "groups",
    "groups_of",
    "holding_choices",
    "holds_only_vectors",
    "is_sum",
    "library_name",
    "noting_choices",
    "own_tensors",
    "parameter_count",
    "predict",
    "read_weights",
    "reshape_layer",
    "same_model",
    "sketch",
    "storable",
    "trace",
    "weights_of",
    "widths",
    "with_padded_sums",
    "write_weights",
]
