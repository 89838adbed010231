"""Fleets as Prometheus metrics. There is no series for each device, so their number is bounded."""

from collections.abc import Iterable
from functools import partial

from slimcast_client.system import Exposition
from slimcast_codec.releases.records import short
from slimcast_server.publishing.fleets.cohorts import Checked, Cohort, Comparison
from slimcast_server.publishing.fleets.overview import Fleet

# All are gauges, since even a total falls when a device's report is deleted.
_HELP = {
    "devices": "Devices, by what they run and their state.",
    "doubted_devices": "Devices whose reported sizes are implausible, and are in no total.",
    "last_contact_timestamp_seconds": "When the newest report was written.",
    "saved_bytes": "Bytes saved by all updates, against downloading the ONNX files.",
    "update_fetched_bytes": "Bytes that the devices fetched in their latest updates.",
    "update_onnx_bytes": "Bytes of the original ONNX files of the devices' latest updates.",
    "update_saved_seconds": "Estimated time saved by the devices' latest updates.",
    "calling_devices": "Devices that have called the release.",
    "erring_devices": "Devices on which a call of the release has failed.",
    "latency_p50_seconds": "The median device's median time for a call.",
    "latency_p99_seconds": "The median device's 99th percentile of the time for a call.",
    "answers_per_call": "The median device's answers for a call.",
    "mean_score": "The median device's mean score of an answer.",
    "empty_calls_ratio": "The median device's fraction of calls that have no answer.",
    "frames_checked_devices": "Devices that have tried the release on their own frames.",
    "frames_refusing_devices": "Devices that refused the release on their own frames.",
    "frames_agreement_ratio": "The median device's agreement of its runtime with the CPU.",
    "frames_kept_ratio": "The median device's recall of the earlier release's objects.",
}


def fleet_metrics(fleets: Fleet | Iterable[Fleet]) -> str:
    """Return the text that `slimcast fleet --prometheus` prints."""
    metrics = Exposition("slimcast_fleet", _HELP)
    for found in [fleets] if isinstance(fleets, Fleet) else fleets:
        add = partial(metrics.add, model=found.name)
        for each in found.shares:
            place = {"channel": each.channel, "target": each.target, "state": each.state}
            add("devices", each.devices, release=short(each.release), label=each.label, **place)
        add("doubted_devices", len(found.doubted))
        contacts = (each.last_contact.timestamp() for each in found.devices)
        add("last_contact_timestamp_seconds", max(contacts, default=None))
        add("saved_bytes", found.saved_bytes)
        if updates := found.latest_updates:
            add("update_fetched_bytes", updates.fetched_bytes)
            add("update_onnx_bytes", updates.onnx_bytes)
            add("update_saved_seconds", updates.saved_seconds)
        for comparison in found.comparisons:
            for cohort in filter(None, (comparison.this, comparison.last)):
                _add_cohort(metrics, found.name, comparison, cohort)
        for checked in found.frame_checks:
            _add_checks(metrics, found.name, checked)
    return str(metrics)


def _add_checks(metrics: Exposition, model: str, checked: Checked) -> None:
    place = {"model": model, "channel": checked.channel, "target": checked.target}
    add = partial(metrics.add, **place, release=short(checked.release), label=checked.label)
    add("frames_checked_devices", checked.devices - checked.unchecked)
    add("frames_refusing_devices", checked.refused)
    add("frames_agreement_ratio", checked.agreement)
    add("frames_kept_ratio", checked.kept)


def _add_cohort(metrics: Exposition, model: str, where: Comparison, cohort: Cohort) -> None:
    add = partial(
        metrics.add,
        model=model,
        channel=where.channel,
        target=where.target,
        part=where.part,
        release=short(cohort.release),
        label=cohort.label,
    )
    add("calling_devices", cohort.devices)
    add("erring_devices", cohort.devices_with_errors)
    add("latency_p50_seconds", cohort.latency_p50_ms and cohort.latency_p50_ms / 1000)
    add("latency_p99_seconds", cohort.latency_p99_ms and cohort.latency_p99_ms / 1000)
    add("answers_per_call", cohort.answers_per_call)
    add("mean_score", cohort.mean_score)
    add("empty_calls_ratio", cohort.empty_share)
