"""The one training loop, with its recipes, losses and checkpoints."""

from slimcast_server.training.loop.checkpoint import CHECKPOINT, write_metrics
from slimcast_server.training.loop.fitting import History, fit
from slimcast_server.training.loop.losses import (
    TEACHER_SHARE,
    Criterion,
    Distillation,
    Loss,
    class_divergence,
    classification,
    output_error,
    supervised,
)
from slimcast_server.training.loop.recipe import FINE_TUNING, PAPER, Recipe

__all__ = [
    "CHECKPOINT",
    "FINE_TUNING",
    "PAPER",
    "TEACHER_SHARE",
    "Criterion",
    "Distillation",
    "History",
    "Loss",
    "Recipe",
    "class_divergence",
    "classification",
    "fit",
    "output_error",
    "supervised",
    "write_metrics",
]
