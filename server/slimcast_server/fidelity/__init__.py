"""What a model is for, and how far another model is from it. Start reading at `task.Task`."""

from slimcast_server.fidelity.evaluator import Evaluator
from slimcast_server.fidelity.figures.fidelity import Fidelity
from slimcast_server.fidelity.figures.gate import Gate
from slimcast_server.fidelity.measures.measure import Measure, Odds, UserMeasure
from slimcast_server.fidelity.measures.probabilities import LEAST_PROBABILITY
from slimcast_server.fidelity.measures.spread import Spread
from slimcast_server.fidelity.narrowing import chosen_classes, narrowed
from slimcast_server.fidelity.recognising.describing import Told, describe
from slimcast_server.fidelity.recognising.feeding import load_feeds
from slimcast_server.fidelity.recognising.settling import Stated, settle_task
from slimcast_server.fidelity.recording import (
    NotFiniteError,
    Recording,
    floored,
    record,
    require_finite,
)
from slimcast_server.fidelity.tasks.classifier import classifier_of, kind_of_scores, true_classes
from slimcast_server.fidelity.tasks.detector import Detector
from slimcast_server.fidelity.tasks.task import Task

__all__ = [
    "LEAST_PROBABILITY",
    "Detector",
    "Evaluator",
    "Fidelity",
    "Gate",
    "Measure",
    "NotFiniteError",
    "Odds",
    "Recording",
    "Spread",
    "Stated",
    "Task",
    "Told",
    "UserMeasure",
    "chosen_classes",
    "classifier_of",
    "describe",
    "floored",
    "kind_of_scores",
    "load_feeds",
    "narrowed",
    "record",
    "require_finite",
    "settle_task",
    "true_classes",
]
