"""Made-up reports, as large as real ones, of a mixed fleet that is halfway through a rollout."""

import math
import random

from slimcast_client.agent.report import DeviceReport
from slimcast_client.usage import (
    ClassCount,
    Figures,
    FrameCheck,
    Latency,
    Period,
    Tally,
    UpdateCost,
    Usage,
)
from slimcast_client.usage.figures import bucket_of

MILLISECONDS = {"jetpack6": 14, "jetpack5": 31, "cpu": 120}
ONNX_BYTES = 12_000_000


def tally(calls, ms, answers_per_call=3.0, classes=0):
    """Most of the calls take about `ms`, and the rest trail off to three times that."""
    shape = [1, 9, 60, 9, 6, 4, 3, 2, 1.5, 1, 1, 0.8, 0.6, 0.5, 0.3, 0.2, 0.1]
    latency = Latency(bucket_of(ms) - 2, tuple(int(calls * share / 100) for share in shape))
    answers = int(calls * answers_per_call)
    counts = (answers // 2 ** (index + 1) for index in range(classes))
    by_class = tuple(ClassCount(index, n, n * 0.625) for index, n in enumerate(counts))
    empty = int(calls * math.exp(-answers_per_call))
    return Tally(calls, 0, calls, empty, answers, answers * 0.625, latency, by_class)


def figures(release, ms, answers_per_call=3.0, *, update=None, periods=0, calls=1_000_000):
    recent = (Period(60 * 2**n, 60 * 2**n, tally(9_000, ms)) for n in range(periods))
    usage = Usage(tally(calls, ms, answers_per_call, classes=20), tuple(recent))
    return Figures(release, update=update, parts={"": usage})


def report(number, old, new, *, updated, **fields):
    """Device `number`'s report. The new release is a fifth faster, and finds a tenth more."""
    chance = random.Random(number)
    target = ("jetpack6", "jetpack5", "jetpack6", "cpu", "jetpack6")[number % 5]
    ms, answers = MILLISECONDS[target] * chance.uniform(0.9, 1.2), chance.uniform(1, 5)
    bytes_a_second = chance.lognormvariate(13, 1)

    def on(release, fetched, slower, more):
        steps = {"download": fetched / bytes_a_second, "rebuild": 2.5, "prepare": 20 * ms}
        cost = UpdateCost(fetched, ONNX_BYTES, steps)
        return figures(release, ms * slower, answers * more, update=cost, periods=16)

    before, after = on(old, 2_400_000, 1, 1), on(new, 600_000, 0.8, 1.1)
    agreement = None if target == "cpu" else chance.uniform(0.98, 1)
    checked = {"verdict": "passed", "frames": 24, "agreement": agreement, "kept": 0.97}
    usual = {
        "client": "0.3.0",
        "standing": "current",
        "channel": "stable",
        "release": new if updated else old,
        "runtime": "cpu" if target == "cpu" else "tensorrt",
        "target": target,
        "saved_bytes": 9_600_000 + (11_400_000 if updated else 0),
        "figures": after if updated else before,
        "previous_figures": before if updated else on("0" * 64, 2_400_000, 1, 1),
        "frame_check": FrameCheck(release=new[:12], runtime="", **checked) if updated else None,
    }
    return DeviceReport(**{**usual, **fields})
