"""What a model is for, and how far another model is from it. Start reading at `task.Task`."""

from slimcast_server.fidelity.classifier import kind_of_scores
from slimcast_server.fidelity.evaluator import Evaluator
from slimcast_server.fidelity.figures import Fidelity
from slimcast_server.fidelity.measures import MEASURES, Measure, UserMeasure
from slimcast_server.fidelity.recording import NotFiniteError, Recording, record, require_finite
from slimcast_server.fidelity.settling import Stated, settle_task
from slimcast_server.fidelity.spread import Spread
from slimcast_server.fidelity.task import Task

__all__ = [
    "MEASURES",
    "Evaluator",
    "Fidelity",
    "Measure",
    "NotFiniteError",
    "Recording",
    "Spread",
    "Stated",
    "Task",
    "UserMeasure",
    "kind_of_scores",
    "record",
    "require_finite",
    "settle_task",
]
