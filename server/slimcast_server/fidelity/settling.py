"""Deciding what a model's task is, from what is said of it and from its real outputs."""

import logging
from dataclasses import replace

import msgspec
import numpy as np

from slimcast_codec.description import Description
from slimcast_server.errors import ModelError
from slimcast_server.fidelity.classifier import Classifier, doubt, softening
from slimcast_server.fidelity.evaluator import Recording
from slimcast_server.fidelity.measures import (
    UserMeasure,
    custom,
    kind_of_scores,
    kl,
    log_probabilities,
    relative,
)
from slimcast_server.fidelity.task import Task

log = logging.getLogger(__name__)


def settle_task(
    described: Description, seen: Recording, trusted: bool, user_measure: UserMeasure | None = None
) -> tuple[Task, Description]:
    """Return the task, and the description completed. `trusted` says that the user named it."""
    floats = [name for name in seen.observed if seen.outputs[0][name].dtype.kind == "f"]
    if not floats:
        raise ModelError("The model has no floating-point result to measure; use --lossless.")
    spread = relative(floats, seen.outputs)
    task = Task(spread, spread)
    if described.scores:
        name, scores = floats[0], kind_of_scores(seen.outputs[0][floats[0]])
        logs = np.concatenate([log_probabilities(each[name], scores) for each in seen.outputs])
        labelled = len(set(seen.feeds.labels) - {None}) == logs.shape[1]
        has_classes = labelled or scores == "probabilities" or bool(described.class_names)
        if not trusted and (reason := doubt(logs, has_classes)):
            log.warning(
                "%s, so drift is measured as relative error; if it is a classifier, "
                "--task classifier gives a smaller package.",
                reason,
            )
        else:
            task = Task(kl(name, scores), kl(name, scores, softening(logs)))
        if has_classes or task.measure is not spread:
            task = Classifier(task.measure, task.guide, name, logs.shape[1], described.class_names)
        described = msgspec.structs.replace(described, scores=scores)
    if user_measure:
        outputs = [port.name for port in described.outputs if port.dtype != "other"]
        task = replace(task, measure=custom(user_measure, outputs))
    return task, described
