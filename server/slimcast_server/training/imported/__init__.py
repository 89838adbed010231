"""ONNX models as torch modules, and back into their own graphs."""

from slimcast_server.training.imported.exporting import export_model
from slimcast_server.training.imported.importing import Imported, import_model
from slimcast_server.training.imported.program import Program

__all__ = ["Imported", "Program", "export_model", "import_model"]
