"""The one training loop, with its recipes, losses and checkpoints."""

from slimcast_server.training.loop.checkpoint import CHECKPOINT, seconds_spent, write_metrics
from slimcast_server.training.loop.fitting import History, fit
from slimcast_server.training.loop.losses import (
    FEATURE_WEIGHT,
    TEACHER_SHARE,
    Criterion,
    Distillation,
    Loss,
    class_divergence,
    classification,
    feature_error,
    output_error,
    supervised,
)
from slimcast_server.training.loop.recipe import FINE_TUNING, FOLDED, PAPER, Recipe
from slimcast_server.training.loop.rounded import RoundedLoss
from slimcast_server.training.loop.starts import Start, find_starts

__all__ = [
    "CHECKPOINT",
    "FEATURE_WEIGHT",
    "FINE_TUNING",
    "FOLDED",
    "PAPER",
    "TEACHER_SHARE",
    "Criterion",
    "Distillation",
    "History",
    "Loss",
    "Recipe",
    "RoundedLoss",
    "Start",
    "class_divergence",
    "classification",
    "feature_error",
    "find_starts",
    "fit",
    "output_error",
    "seconds_spent",
    "supervised",
    "write_metrics",
]
