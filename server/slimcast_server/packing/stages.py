"""The stages that a pack is likely to have, and their shares of its time."""

from slimcast_server.packing.options import FP32, Goal, Precision


def planned_stages(goal: Goal, *precisions: Precision) -> list[tuple[str, float]]:
    """The shares are about those of a small detector, on a few hundred images.

    Those of INT8 and FP16 are guesses.
    """
    stages: list[tuple[str, float]] = [("Choosing samples", 2), ("Reading samples", 4)]
    stages += [("Running the original", 14)]
    if goal.lossless:
        return stages
    stages += [("Calibrating", 42), ("Fitting the grids", 2)]
    sensitivities = [("Trying the grids", 2), ("Measuring sensitivities", 12)]
    for precision in precisions or [FP32]:
        half = [("Finding FP16's limits", 15)] if precision.fp16 else []
        if precision.int8:
            stages += [*sensitivities, ("Finding INT8's limits", 2), ("Choosing INT8's ranges", 20)]
            stages += [("Choosing INT8's layers", 15), *half]
        else:
            stages += [*half, *sensitivities]
        if goal.has_size:
            stages += [("Rounding layers", 6)] * 2
        else:
            stages += [("Rounding layers", 1), ("Measuring the drift", 4), ("Rounding layers", 6)]
        stages += [("Checking", 5), ("Recording the self-test", 6)]
        sensitivities = []  # which are measured once
    return stages
