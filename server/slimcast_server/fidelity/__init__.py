"""What a model is for, and how far another model is from it. Start reading at `task.Task`."""

from slimcast_server.fidelity.answers import answers_of
from slimcast_server.fidelity.evaluator import Evaluator
from slimcast_server.fidelity.figures.fidelity import Fidelity, Score
from slimcast_server.fidelity.figures.gate import Gate
from slimcast_server.fidelity.figures.intervals import Estimate
from slimcast_server.fidelity.figures.succession import Succession, succession_gate
from slimcast_server.fidelity.measures.measure import Measure, Odds, UserMeasure
from slimcast_server.fidelity.measures.probabilities import LEAST_PROBABILITY
from slimcast_server.fidelity.measures.spread import Spread
from slimcast_server.fidelity.measuring import relative_measure
from slimcast_server.fidelity.narrowing import chosen_classes, narrowed
from slimcast_server.fidelity.recognising.original import Original, load_original
from slimcast_server.fidelity.recognising.spec import Spec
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
    "Estimate",
    "Evaluator",
    "Fidelity",
    "Gate",
    "Measure",
    "NotFiniteError",
    "Odds",
    "Original",
    "Recording",
    "Score",
    "Spec",
    "Spread",
    "Succession",
    "Task",
    "UserMeasure",
    "answers_of",
    "chosen_classes",
    "classifier_of",
    "floored",
    "kind_of_scores",
    "load_original",
    "narrowed",
    "record",
    "relative_measure",
    "require_finite",
    "succession_gate",
    "true_classes",
]
