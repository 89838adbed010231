"""ONNX graphs: reading, indexing, rewriting, running and differentiating them."""

from slimcast_server.graphs.choices import Choice, find_choices, hold_choices, selected_tensors
from slimcast_server.graphs.costs.macs import count_macs, is_parameter, parameters
from slimcast_server.graphs.costs.timing import timed_in_turns
from slimcast_server.graphs.endings import Part, ends_as_classifier, observed_tensors, output_parts
from slimcast_server.graphs.folding import fold
from slimcast_server.graphs.gradients.backward import Backward
from slimcast_server.graphs.graph import Graph
from slimcast_server.graphs.half.conversion import to_half
from slimcast_server.graphs.half.emulation import computes_in_half, emulate_half
from slimcast_server.graphs.int8.conversion import (
    Scale,
    ready_for_half_scales,
    ready_for_int8,
    to_int8,
)
from slimcast_server.graphs.int8.equalising import channel_gains, weight_units
from slimcast_server.graphs.int8.operations import (
    Operation,
    activation_shapes,
    find_operations,
    scale_groups,
)
from slimcast_server.graphs.int8.partition import Partition
from slimcast_server.graphs.layer_nodes import LayerNode, last_layers, learned_layers
from slimcast_server.graphs.layers import (
    MIN_WEIGHTS,
    Floats,
    Layer,
    find_layers,
    integer_sources,
    survey,
)
from slimcast_server.graphs.metadata import (
    UNUSED,
    Notes,
    TrainedGrid,
    drop_training_notes,
    read_notes,
    rf_detr_notes,
    write_notes,
)
from slimcast_server.graphs.onnx_file import (
    FLOAT_TYPES,
    OnnxFile,
    all_tensors,
    dtype_name,
    has_custom_operators,
    input_ports,
    is_quantised,
    opset_of,
    output_ports,
    read_onnx,
    set_data,
)
from slimcast_server.graphs.overflow.guarding import guard_for, guardable
from slimcast_server.graphs.overflow.pairs import pair_peaks
from slimcast_server.graphs.runner import Runner, Tensors, open_session, run_alone
from slimcast_server.graphs.serialising import TensorEdit, edited, serialised
from slimcast_server.graphs.sliding import Sliding
from slimcast_server.graphs.targets.lowering import Lowered, check_lowered, first_misread, lower
from slimcast_server.graphs.traits import FLOAT_LAYERS, LAYERS, SELECTING, operator
from slimcast_server.graphs.trials import TrialBuild, trial_build
from slimcast_server.graphs.walking import (
    array_of,
    attributes,
    input_of,
    names,
    nested,
    only_reader,
    producer,
    reads,
    upstream,
    walk,
)

__all__ = [
    "FLOAT_LAYERS",
    "FLOAT_TYPES",
    "LAYERS",
    "MIN_WEIGHTS",
    "SELECTING",
    "UNUSED",
    "Backward",
    "Choice",
    "Floats",
    "Graph",
    "Layer",
    "LayerNode",
    "Lowered",
    "Notes",
    "OnnxFile",
    "Operation",
    "Part",
    "Partition",
    "Runner",
    "Scale",
    "Sliding",
    "TensorEdit",
    "Tensors",
    "TrainedGrid",
    "TrialBuild",
    "activation_shapes",
    "all_tensors",
    "array_of",
    "attributes",
    "channel_gains",
    "check_lowered",
    "computes_in_half",
    "count_macs",
    "drop_training_notes",
    "dtype_name",
    "edited",
    "emulate_half",
    "ends_as_classifier",
    "find_choices",
    "find_layers",
    "find_operations",
    "first_misread",
    "fold",
    "guard_for",
    "guardable",
    "has_custom_operators",
    "hold_choices",
    "input_of",
    "input_ports",
    "integer_sources",
    "is_parameter",
    "is_quantised",
    "last_layers",
    "learned_layers",
    "lower",
    "names",
    "nested",
    "observed_tensors",
    "only_reader",
    "open_session",
    "operator",
    "opset_of",
    "output_parts",
    "output_ports",
    "pair_peaks",
    "parameters",
    "producer",
    "read_notes",
    "read_onnx",
    "reads",
    "ready_for_half_scales",
    "ready_for_int8",
    "rf_detr_notes",
    "run_alone",
    "scale_groups",
    "selected_tensors",
    "serialised",
    "set_data",
    "survey",
    "timed_in_turns",
    "to_half",
    "to_int8",
    "trial_build",
    "upstream",
    "walk",
    "weight_units",
    "write_notes",
]
