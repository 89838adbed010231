"""Training with input basis filters.

`train` does what `slimcast train` does. For any other model, call its three steps yourself:
`convert`, `fit` and `export_onnx`.
"""

from slimcast_server.errors import ModelError
from slimcast_server.training.bases import (
    Bases,
    BasisConv2d,
    Parts,
    basis_layers,
    convert,
    dense_copy,
)
from slimcast_server.training.data import Images, load_splits
from slimcast_server.training.errors import BasesError, DataError, RunError, TrainingError
from slimcast_server.training.hardware import World, joined_world
from slimcast_server.training.loop import (
    FINE_TUNING,
    PAPER,
    Distillation,
    History,
    Recipe,
    fit,
    output_error,
    supervised,
)
from slimcast_server.training.models import accuracy, parameter_count
from slimcast_server.training.observation import evaluating, watching_inputs
from slimcast_server.training.pipeline import train
from slimcast_server.training.run import Run, open_run
from slimcast_server.training.run_folder import Result
from slimcast_server.training.settings import Settings
from slimcast_server.training.sources import BUILT_IN, export_onnx, load_run

__all__ = [
    "BUILT_IN",
    "FINE_TUNING",
    "PAPER",
    "Bases",
    "BasesError",
    "BasisConv2d",
    "DataError",
    "Distillation",
    "History",
    "Images",
    "ModelError",
    "Parts",
    "Recipe",
    "Result",
    "Run",
    "RunError",
    "Settings",
    "TrainingError",
    "World",
    "accuracy",
    "basis_layers",
    "convert",
    "dense_copy",
    "evaluating",
    "export_onnx",
    "fit",
    "joined_world",
    "load_run",
    "load_splits",
    "open_run",
    "output_error",
    "parameter_count",
    "supervised",
    "train",
    "watching_inputs",
]
