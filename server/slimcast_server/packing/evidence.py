"""What KL can see of the damage to a row of outputs: nothing, unless they are class scores."""

from __future__ import annotations

import numpy as np

from slimcast_server.packing.measures import Errors, log_probabilities

# If the class probabilities say less about the sample than this, in nats, then a model that
# ignored its input would come near the budget.
LEAST_INFORMATION = 0.1
# In a classifier's row, a few scores stand out above the rest. Its skew is 0.6 to 3, where an
# embedding's is about 0. A shorter row cannot show that.
LEAST_SKEW, LEAST_SCORES = 0.3, 10
TEMPERATURES, LEAST_DOUBT = (2.0, 4.0, 8.0, 16.0), 0.05


def doubt(logs: Errors, has_classes: bool) -> str | None:
    """Of log-probabilities, (samples, classes). `has_classes` is known from elsewhere."""
    if _information(logs) < LEAST_INFORMATION:
        return "The class probabilities hardly differ between samples"
    if not has_classes and (logs.shape[1] < LEAST_SCORES or _skew(logs) < LEAST_SKEW):
        return "The outputs could be an embedding or a regression as well as class scores"
    return None


def softening(logs: Errors) -> float:
    """A temperature at which most samples are in some doubt.

    Otherwise one or two close calls would make up all the KL of a few samples.
    """
    for temperature in TEMPERATURES:
        likeliest = np.exp(log_probabilities(logs, "logits", temperature).max(1))
        if np.median(likeliest) < 1 - LEAST_DOUBT:
            break
    return temperature


def _information(logs: Errors) -> float:
    """The mean KL of each sample's class probabilities from their average."""
    probabilities = np.exp(logs)
    return float((probabilities * (logs - np.log(probabilities.mean(0) + 1e-300))).sum(1).mean())


def _skew(logs: Errors) -> float:
    centred = logs - logs.mean(0) - logs.mean(1, keepdims=True) + logs.mean()
    return float((centred**3).mean() / centred.var() ** 1.5)
