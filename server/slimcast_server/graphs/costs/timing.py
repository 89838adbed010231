"""Timing models against each other."""

from __future__ import annotations

import time
from collections.abc import Sequence

import numpy as np
import onnx
from numpy.typing import NDArray

from slimcast_server.graphs.onnx_file import output_ports
from slimcast_server.graphs.runner import Runner, Tensors

WARM_UP, FEWEST_TURNS, MOST_TURNS = 3, 20, 300


def timed_in_turns(
    models: Sequence[onnx.ModelProto], feeds: Sequence[Tensors], seconds: float
) -> NDArray[np.float64]:
    """Return milliseconds, (models, turns). They take turns, so other work slows all alike."""
    runners = [Runner(model, [port.name for port in output_ports(model)]) for model in models]
    turns, deadline = [], time.monotonic() + seconds
    for turn in range(WARM_UP + MOST_TURNS):
        times = [0.0] * len(models)
        for side in np.roll(range(len(models)), turn):
            started = time.perf_counter()
            runners[side](feeds[side])
            times[side] = 1000 * (time.perf_counter() - started)
        turns.append(times)
        if len(turns) >= WARM_UP + FEWEST_TURNS and time.monotonic() > deadline:
            break
    return np.array(turns[WARM_UP:]).T
