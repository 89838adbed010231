"""The one training loop, with its recipes, losses and checkpoints."""

from slimcast_server.training.loop.checkpoint import CHECKPOINT, seconds_spent, write_metrics
from slimcast_server.training.loop.codec_noise import bits_for, for_the_codec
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
from slimcast_server.training.loop.recipe import FINE_TUNING, FOLDED, PAPER, Recipe
from slimcast_server.training.loop.task_loss import TaskLoss

__all__ = [
    "CHECKPOINT",
    "FINE_TUNING",
    "FOLDED",
    "PAPER",
    "TEACHER_SHARE",
    "Criterion",
    "Distillation",
    "History",
    "Loss",
    "Recipe",
    "TaskLoss",
    "bits_for",
    "class_divergence",
    "classification",
    "fit",
    "for_the_codec",
    "output_error",
    "seconds_spent",
    "supervised",
    "write_metrics",
]
