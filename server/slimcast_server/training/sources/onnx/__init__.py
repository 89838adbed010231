"""ONNX models as torch modules, and back into their own graphs."""

from slimcast_server.training.sources.onnx.loader import OnnxSource
from slimcast_server.training.sources.onnx.task_loss import TaskLoss

__all__ = ["OnnxSource", "TaskLoss"]
