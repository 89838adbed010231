"""A report's four answers in words, for its page and for a terminal."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from slimcast_client.system import human_bytes, human_milliseconds, human_seconds

if TYPE_CHECKING:
    from slimcast_server.fidelity import Fidelity, Score
    from slimcast_server.reporting.results import Report

SURPRISING = 5  # times the drift that `pack` measured
ROUNDING = 1e-4  # a drift that the order of a sum can cause


@dataclass(frozen=True)
class Headline:
    topic: str
    answer: str
    detail: str


def headlines(report: Report) -> list[Headline]:
    return [_smaller(report), _sooner(report), _faster(report), _whole_cost(report)]


def caveat(report: Report) -> str | None:
    """Say what a reader of the first screen must know, if anything."""
    packed, found = report.held_out_drift, report.fidelity
    other_weights = report.against_release or not report.inference.same_work
    other_weights |= report.changes != report.earlier_changes
    if other_weights or (packed and packed.measure != found.measure):
        return None
    if found.drift.low <= SURPRISING * (packed.value if packed else 0) + ROUNDING:
        return None
    return (
        f"The drift here is {drift_text(found.drift.value)}, where packing measured "
        f"{drift_text(packed.value if packed else 0)}. The package was made from other "
        "weights, or from samples unlike these."
    )


def verdict(report: Report) -> str | None:
    if not (gate := report.gate):
        return None
    outcome = "Passed" if gate.passed else "Failed"
    return f"{outcome}: {gate}.{_lost(report)}"


def savings(report: Report) -> str:
    """Say what a whole fleet saves, and on which links nothing is saved."""
    if report.against_release:
        sent = human_bytes(report.fleet * (report.patch_bytes or report.downloads[-1].bytes))
        return f"Updating {report.fleet:,} devices from the live release sends {sent}."
    if report.fleet_saved_bytes <= 0:
        return "The package is no smaller, so it pays on no link."
    saved = human_bytes(report.fleet_saved_bytes)
    text = f"One release to {report.fleet:,} devices saves {saved}."
    if (rate := report.deliveries.break_even_megabits) is not None:
        text += f" Above {rate:,.1f} Mbit/s, rebuilding and checking take more time than they save."
    return text


def drift_text(value: float) -> str:
    return "under 0.0001" if 0 < value < 0.0001 else f"{value:.4f}"


def points(change: float) -> str:
    return f"{round(100 * change, 1) + 0:+.1f}"  # adding 0 takes the sign off a negative zero


def _lost(report: Report) -> str:
    if not report.lost_classes:
        return ""
    return f" Of the live release's classes, it has lost {report.lost_classes}."


def _times(ratio: float, better: str, worse: str) -> str:
    if round(max(ratio, 1 / ratio), 1) == 1:
        return f"No {better}"
    return f"{ratio:.1f}x {better}" if ratio >= 1 else f"{1 / ratio:.1f}x {worse}"


def _smaller(report: Report) -> Headline:
    original, package = report.downloads[0], report.downloads[-1]
    whose = "the live release's " if report.against_release else ""
    detail = f"{human_bytes(package.bytes)} in place of {whose}{human_bytes(original.bytes)}."
    if report.packed_bytes != report.original_bytes:
        packed = _times(report.packed_bytes / package.bytes, "smaller", "larger").lower()
        size = human_bytes(report.packed_bytes)
        detail += f" That is {packed} than the ONNX file that was packed, of {size}."
    if report.patch_bytes == package.bytes:
        detail += " The release before is too unlike it for a patch."
    elif report.patch_bytes is not None:
        detail += f" From the release before, a patch of {human_bytes(report.patch_bytes)}."
    return Headline("Download", _times(original.bytes / package.bytes, "smaller", "larger"), detail)


def _sooner(report: Report) -> Headline:
    first = report.deliveries.links[0]
    before, after = first.original.total, first.package.total
    if report.against_release:
        detail = f"With the whole package fetched, computed for {first.link.name}."
        return Headline("First answer", human_seconds(after), detail)
    now, was = human_seconds(after), human_seconds(before)
    detail = f"{now} in place of {was}, computed for {first.link.name}."
    return Headline("First answer", _times(before / after, "sooner", "later"), detail)


def _faster(report: Report) -> Headline:
    inference, timed = report.inference, report.inference.timed[0]
    now = f"{human_milliseconds(timed.rebuilt.p50_ms)} ms"
    was = f" in place of {human_milliseconds(timed.original.p50_ms)} ms" if timed.original else ""
    where = f"{now}{was}, on {timed.machine}."
    halved = report.precision == "fp16" and timed.runtime != "cpu" and timed.original
    if report.int8 == "tensorrt" and timed.runtime in ("cpu", "cuda"):
        detail = f"This INT8 is for TensorRT; give --bench from a device. Without it, {where}"
        return Headline("Inference", "Not measured", detail)
    if report.int8:
        count = sum(layer.precision == "int8" for layer in report.layers)
        where = f"With {count} layers in INT8, {where}"
        if timed.times_faster is None:
            return Headline("Inference", now, f"{where} The original was not timed.")
    elif inference.same_work and not halved and not report.against_release:
        detail = f"It does the same work as the original, in {report.runs_in}. {where}"
        return Headline("Inference", "No faster", detail)
    if timed.times_faster is None:
        share = inference.macs[1] / max(inference.macs[0], 1)
        return Headline(
            "Inference", f"{share:.0%} of the work", f"{where} The original was not timed."
        )
    return Headline("Inference", _times(timed.times_faster, "faster", "slower"), where)


def _whole_cost(report: Report) -> Headline:
    """Add what the comparison cannot show: a loss that the original has too, and lost classes."""
    cost = _cost(report)
    details = [f"Before that, {each.step} left its {each}." for each in report.earlier_changes]
    if scenes := report.fidelity.scenes:
        details.append(f"The samples show only {scenes} scene{'s' if scenes > 1 else ''}.")
    if kept := len(report.kept_classes):
        which = "The live release" if report.against_release else "It"
        details.append(f"{which} keeps {kept} of the classes, and no other is judged.")
    more = any(round(each.drop, 1) > 0 for each in report.earlier_changes)
    answer = f"{cost.answer}, after an earlier loss" if more else cost.answer
    if report.lost_classes:
        answer = "Classes lost"
    return Headline(cost.topic, answer, " ".join([cost.detail, *details]) + _lost(report))


def _cost(report: Report) -> Headline:
    fidelity = report.fidelity
    if fidelity.drift.value == 0:
        return Headline("Accuracy", "The same", f"On {fidelity.samples} samples, nothing changed.")
    if fidelity.agreement is None:
        detail = f"In the outputs, against their own spread, on {fidelity.samples} samples."
        return Headline("Accuracy", f"{fidelity.drift.value:.1%} error", detail)
    if fidelity.boxes or fidelity.same_pixels:
        costs = [_cost_in_boxes_or_pixels(fidelity)]
        costs += [_cost_in_shapes(*each) for each in fidelity.each_figure()[1:]]
        answer = ", ".join(each.answer for each in costs)
        return Headline("Accuracy", answer, " ".join(each.detail for each in costs))
    unchanged = f"{fidelity.agreement.value:.1%}"
    if not fidelity.accuracy or (top := fidelity.accuracy[0]).samples < fidelity.samples / 2:
        detail = f"Of the answers to {fidelity.samples} samples, which have few labels or none."
        return Headline("Accuracy", f"{unchanged} unchanged", detail)
    detail = (
        f"Top-1 is {top.rebuilt.value:.1%}, from {top.original.value:.1%}, on {top.samples} "
        f"samples. The change lies between {points(top.change.low)} and "
        f"{points(top.change.high)}, and {unchanged} of the answers are the same."
    )
    return Headline("Accuracy", f"{points(top.change.value)} points", detail)


def _cost_in_boxes_or_pixels(fidelity: Fidelity) -> Headline:
    assert fidelity.agreement is not None
    agreement = f"the agreement is {100 * fidelity.agreement.value:.1f}."
    if boxes := fidelity.boxes:
        total = boxes.kept + boxes.lost
        answer = f"{boxes.kept / total:.1%} of boxes kept" if total else "No boxes to keep"
        detail = f"Of {total:,} boxes, {boxes.lost:,} are lost and {boxes.added:,} added"
    else:
        assert fidelity.same_pixels is not None
        answer = f"{fidelity.same_pixels.value:.1%} of pixels kept"
        detail = f"{fidelity.same_pixels.value:.1%} of the pixels keep their class"
    if not (score := fidelity.score) or not fidelity.labelled:
        return Headline(
            "Accuracy", answer, f"{detail} on {fidelity.samples} samples, and {agreement}"
        )
    figures = (
        f"{score.name} is {100 * score.rebuilt.value:.1f}, from {100 * score.original.value:.1f}, "
        f"on {score.samples} samples. {detail}, and {agreement}"
    )
    return Headline("Accuracy", _moved(score), figures)


def _cost_in_shapes(name: str, fidelity: Fidelity) -> Headline:
    assert fidelity.agreement is not None
    agreement = f"{100 * fidelity.agreement.value:.1f}"
    if not (score := fidelity.score) or not fidelity.labelled:
        return Headline("Accuracy", f"{name} {agreement}", f"The {name} is {agreement}.")
    detail = (
        f"The {score.name} is {100 * score.rebuilt.value:.1f}, from "
        f"{100 * score.original.value:.1f}, and the {name} is {agreement}."
    )
    return Headline("Accuracy", _moved(score), detail)


def _moved(score: Score) -> str:
    return f"{points(score.change.value)} {score.name.partition('50')[0]}"
