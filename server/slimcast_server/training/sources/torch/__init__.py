"""Torch classifiers: building them by name, giving them a head, and exporting them."""

from slimcast_server.training.sources.torch.architectures import BUILT_IN
from slimcast_server.training.sources.torch.export import export_onnx
from slimcast_server.training.sources.torch.loader import TorchSource
from slimcast_server.training.sources.torch.loading import load_run

__all__ = ["BUILT_IN", "TorchSource", "export_onnx", "load_run"]
