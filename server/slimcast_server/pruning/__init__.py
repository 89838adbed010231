"""Pruning to smaller shapes, which run faster.

`prune` does what `slimcast prune` does. Any other model takes `curl`, `weak_layer` or `adjust`
with a `Trainer` of its own. `analyse` is the channel analysis under all three.
"""

from slimcast_server.pruning.analysis.channels import Channels, Cost, Group, analyse
from slimcast_server.pruning.budget import Budget
from slimcast_server.pruning.errors import BudgetError, PruningError
from slimcast_server.pruning.importance.scoring import score_channels
from slimcast_server.pruning.methods.adjustment import adjust
from slimcast_server.pruning.methods.curl import curl
from slimcast_server.pruning.methods.recovery import MixupDistillation, refine
from slimcast_server.pruning.methods.weak_layer import weak_layer
from slimcast_server.pruning.pipeline import Method, Summary, prune
from slimcast_server.pruning.surgery import masked, resized
from slimcast_server.pruning.trainer import Pruned, Trainer

__all__ = [
    "Budget",
    "BudgetError",
    "Channels",
    "Cost",
    "Group",
    "Method",
    "MixupDistillation",
    "Pruned",
    "PruningError",
    "Summary",
    "Trainer",
    "adjust",
    "analyse",
    "curl",
    "masked",
    "prune",
    "refine",
    "resized",
    "score_channels",
    "weak_layer",
]
