"""A run of `train` or `prune`: its settings, its first and last steps, and its folder."""

from slimcast_server.training.runs import finishing, preparation, run_folder
from slimcast_server.training.runs.finishing import (
    card_for,
    measure_result,
    require_within,
    save_run,
)
from slimcast_server.training.runs.loading import Input, load_run
from slimcast_server.training.runs.onnx_run import OnnxRun, open_onnx_run
from slimcast_server.training.runs.preparation import (
    EVALUATION_BATCH,
    Data,
    decode_images,
    fingerprint,
    fit_head,
    load_inputs,
    validation_score,
)
from slimcast_server.training.runs.run_folder import (
    STAGES,
    Result,
    begin_run,
    claimed_folder,
    onnx_source,
)
from slimcast_server.training.runs.settings import Settings
from slimcast_server.training.runs.sizing import (
    FLOAT_SHARE,
    Sizing,
    sample_count,
)

__all__ = [
    "EVALUATION_BATCH",
    "FLOAT_SHARE",
    "STAGES",
    "Data",
    "Input",
    "OnnxRun",
    "Result",
    "Settings",
    "Sizing",
    "begin_run",
    "card_for",
    "claimed_folder",
    "decode_images",
    "fingerprint",
    "finishing",
    "fit_head",
    "load_inputs",
    "load_run",
    "measure_result",
    "onnx_source",
    "open_onnx_run",
    "preparation",
    "require_within",
    "run_folder",
    "sample_count",
    "save_run",
    "validation_score",
]
