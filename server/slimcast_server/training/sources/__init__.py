"""The two loaders, which each make a `Source` of what MODEL names."""

from slimcast_server.training.sources.onnx import OnnxSource, TaskLoss
from slimcast_server.training.sources.source import Places, Source, Stage
from slimcast_server.training.sources.torch import BUILT_IN, TorchSource, export_onnx, load_run

__all__ = [
    "BUILT_IN",
    "OnnxSource",
    "Places",
    "Source",
    "Stage",
    "TaskLoss",
    "TorchSource",
    "export_onnx",
    "load_run",
]
