"""A report's four answers in words, for its page and for a terminal."""

from dataclasses import dataclass

from slimcast_client.terminal import human_bytes
from slimcast_server.fidelity import Fidelity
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
    moved = f"fell by {gate.drop:.2f}" if gate.drop >= 0 else f"rose by {-gate.drop:.2f}"
    outcome = "Passed" if gate.passed else "Failed"
    return f"{outcome}: {gate.figure} {moved} points, and may fall by {gate.max_drop:g}."


def savings(report: Report) -> str:
    """Say what a whole fleet saves, and on which links nothing is saved."""
    if report.fleet_saved_bytes <= 0:
        return "The package is no smaller, so it pays on no link."
    saved = human_bytes(report.fleet_saved_bytes)
    text = f"One release to {report.fleet:,} devices saves {saved}."
    if (rate := report.deliveries.break_even_megabits) is not None:
        text += f" Above {rate:,.1f} Mbit/s, rebuilding and checking take more time than they save."
    return text


def drift_text(value: float) -> str:
    return "under 0.0001" if 0 < value < 0.0001 else f"{value:.4f}"


def milliseconds(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def duration(seconds: float) -> str:
    if seconds >= 120:
        return f"{seconds / 60:.1f} min"
    return f"{seconds:.{2 if seconds < 10 else 1}f} s"


def _points(change: float) -> str:
    return f"{round(100 * change, 1) + 0:+.1f}"  # adding 0 takes the sign off a negative zero


def _times(ratio: float, better: str, worse: str) -> str:
    return f"{ratio:.1f}x {better}" if ratio >= 1 else f"{1 / ratio:.1f}x {worse}"


def _smaller(report: Report) -> Headline:
    original, package = report.downloads[0], report.downloads[-1]
    detail = f"{human_bytes(package.bytes)} in place of {human_bytes(original.bytes)}."
    if report.patch_bytes == package.bytes:
        detail += " The release before is too unlike it for a patch."
    elif report.patch_bytes is not None:
        detail += f" From the release before, a patch of {human_bytes(report.patch_bytes)}."
    return Headline("Download", _times(package.times_smaller, "smaller", "larger"), detail)


def _sooner(report: Report) -> Headline:
    first = report.deliveries.links[0]
    before, after = first.original.total, first.package.total
    detail = f"{duration(after)} in place of {duration(before)}, computed for {first.link.name}."
    return Headline("First answer", _times(before / after, "sooner", "later"), detail)


def _faster(report: Report) -> Headline:
    inference, timed = report.inference, report.inference.timed[0]
    now = f"{milliseconds(timed.rebuilt.p50_ms)} ms"
    was = f" in place of {milliseconds(timed.original.p50_ms)} ms" if timed.original else ""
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
        return Headline(
            "Inference", "No faster", f"The model was neither pruned nor given INT8. {where}"
        )
    if timed.times_faster is None:
        share = inference.macs[1] / max(inference.macs[0], 1)
        return Headline(
            "Inference", f"{share:.0%} of the work", f"{where} The original was not timed."
        )
    if round(max(timed.times_faster, 1 / timed.times_faster), 1) == 1:
        return Headline("Inference", "No faster", where)
    return Headline("Inference", _times(timed.times_faster, "faster", "slower"), where)


def _whole_cost(report: Report) -> Headline:
    """Add what the comparison cannot show: a loss that the original has too, and lost classes."""
    cost = _cost(report)
    details = [f"Before that, {each.step} left its {each}." for each in report.earlier_changes]
    if kept := len(report.kept_classes):
        details.append(f"It keeps {kept} of its classes, and is judged on those.")
    more = any(round(each.drop, 1) > 0 for each in report.earlier_changes)
    answer = cost.answer + ", after an earlier loss" * more
    return Headline(cost.topic, answer, " ".join([cost.detail, *details]))


def _cost(report: Report) -> Headline:
    fidelity = report.fidelity
    if fidelity.drift.value == 0:
        return Headline("Accuracy", "The same", f"On {fidelity.samples} samples, nothing changed.")
    if fidelity.agreement is None:
        detail = f"In the outputs, against their own spread, on {fidelity.samples} samples."
        return Headline("Accuracy", f"{fidelity.drift.value:.1%} error", detail)
    if fidelity.boxes or fidelity.same_pixels:
        return _cost_in_boxes_or_pixels(fidelity)
    unchanged = f"{fidelity.agreement.value:.1%}"
    if not fidelity.accuracy or (top := fidelity.accuracy[0]).samples < fidelity.samples / 2:
        detail = f"Of the answers to {fidelity.samples} samples, whose true classes are not known."
        return Headline("Accuracy", f"{unchanged} unchanged", detail)
    detail = (
        f"Top-1 is {top.rebuilt.value:.1%}, from {top.original.value:.1%}, on {top.samples} "
        f"samples. The change lies between {100 * top.change.low:+.1f} and "
        f"{100 * top.change.high:+.1f}, and {unchanged} of the answers are the same."
    )
    return Headline("Accuracy", f"{_points(top.change.value)} points", detail)


def _cost_in_boxes_or_pixels(fidelity: Fidelity) -> Headline:
    assert fidelity.agreement is not None
    agreement = f"the agreement is {100 * fidelity.agreement.value:.1f}."
    if boxes := fidelity.boxes:
        total = boxes.kept + boxes.lost
        answer = f"{boxes.kept / max(total, 1):.1%} of boxes kept"
        detail = f"Of {total:,} boxes, {boxes.lost:,} are lost and {boxes.added:,} added"
    else:
        assert fidelity.same_pixels is not None
        answer = f"{fidelity.same_pixels.value:.1%} of pixels kept"
        detail = f"{fidelity.same_pixels.value:.1%} of the pixels keep their class"
    if not (score := fidelity.score) or score.samples < fidelity.samples / 2:
        return Headline(
            "Accuracy", answer, f"{detail} on {fidelity.samples} samples, and {agreement}"
        )
    figures = (
        f"{score.name} is {100 * score.rebuilt.value:.1f}, from {100 * score.original.value:.1f}, "
        f"on {score.samples} samples. {detail}, and {agreement}"
    )
    return Headline(
        "Accuracy", f"{_points(score.change.value)} {score.name.partition('50')[0]}", figures
    )
