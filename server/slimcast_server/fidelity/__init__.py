"""What a model is for, and how far another model is from it. Start reading at `task.Task`."""

from slimcast_server.fidelity.evaluator import Evaluator, Recording, record
from slimcast_server.fidelity.figures import Fidelity
from slimcast_server.fidelity.measures import Measure, UserMeasure, kind_of_scores
from slimcast_server.fidelity.settling import settle_task

__all__ = [
    "Evaluator",
    "Fidelity",
    "Measure",
    "Recording",
    "UserMeasure",
    "kind_of_scores",
    "record",
    "settle_task",
]
