"""A device's models as Prometheus metrics."""

from __future__ import annotations

from functools import partial
from typing import Iterable, get_args

from slimcast_client.device import Standing, Status
from slimcast_client.system.exposition import Exposition
from slimcast_client.usage.figures import BUCKETS_PER_DOUBLING, Tally, bucket_start_ms
from slimcast_codec.releases.records import short

# Two bounds to a doubling, from 128 microseconds to 17 seconds.
_BOUNDS = range(7 * BUCKETS_PER_DOUBLING, 24 * BUCKETS_PER_DOUBLING + 1, BUCKETS_PER_DOUBLING // 2)
MOST_CLASSES = 20

_HELP = {
    "model_info": "The active release of a model, and how it runs.",
    "model_state": "1 for the state that a model is in, and 0 for the others.",
    "saved_bytes": "Bytes saved by all updates, against downloading the ONNX files.",
    "update_fetched_bytes": "Bytes fetched for the active release.",
    "update_onnx_bytes": "Bytes of the original ONNX files of the active release.",
    "update_step_seconds": "Time taken by each step of the update to the active release.",
    "calls_total": "Calls of the active release.",
    "call_errors_total": "Calls in which the runtime failed.",
    "call_duration_seconds": "Time that the runtime took for a call.",
    "decoded_calls_total": "Calls whose answers were counted.",
    "empty_calls_total": "Decoded calls that had no answer.",
    "answers_total": "Answers of the decoded calls.",
    "answer_scores_total": "Sum of the scores of those answers.",
    "class_answers_total": "Answers of each of the commonest classes, by its number.",
}


def device_metrics(statuses: Iterable[Status]) -> str:
    """Return the text that `slimcast-device status --prometheus` prints."""
    metrics = Exposition("slimcast", _HELP)
    for status in statuses:
        add = partial(metrics.add, model=status.name)
        release = short(status.release or "")
        runs = {"runtime": status.runtime, "variant": status.variant, "channel": status.channel}
        add("model_info", 1, release=release, label=status.label, **runs)
        for state in get_args(Standing):
            add("model_state", int(state == status.standing), state=state)
        add("saved_bytes", status.saved_bytes)
        if status.figures and (cost := status.figures.update):
            add("update_fetched_bytes", cost.fetched_bytes)
            add("update_onnx_bytes", cost.onnx_bytes)
            for step, seconds in cost.seconds.items():
                add("update_step_seconds", seconds, step=step)
        for part, usage in status.figures.parts.items() if status.figures else ():
            _add_calls(metrics, usage.total, model=status.name, part=part, release=release)
    return str(metrics)


def _add_calls(metrics: Exposition, tally: Tally, **labels: str) -> None:
    add, latency = partial(metrics.add, **labels), tally.latency
    add("calls_total", tally.calls)
    add("call_errors_total", tally.errors)
    at_most = (
        (bucket_start_ms(bound) / 1000, sum(latency.counts[: max(0, bound - latency.first)]))
        for bound in _BOUNDS
    )
    seconds = (latency.mean_ms or 0) * latency.count / 1000
    metrics.add_histogram("call_duration_seconds", at_most, latency.count, seconds, **labels)
    add("decoded_calls_total", tally.decoded)
    add("empty_calls_total", tally.empty)
    add("answers_total", tally.answers)
    add("answer_scores_total", tally.score_sum)
    for each in tally.classes[:MOST_CLASSES]:
        add("class_answers_total", each.answers, class_index=str(each.index))
