"""Holding each variant of a release to its original, and to what its devices run now."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from slimcast_codec.releases.targets import Target
from slimcast_server import packing, publishing, reporting
from slimcast_server.errors import ModelError
from slimcast_server.fidelity import succession_gate
from slimcast_server.progress import Progress
from slimcast_server.releasing.folder import Folder
from slimcast_server.releasing.inputs import Samples, options_digest
from slimcast_server.releasing.plan import Plan

log = logging.getLogger(__name__)

ORIGINAL, LIVE = "the original", "the live release"


@dataclass(frozen=True)
class Verdict:
    target: str | None
    against: str  # ORIGINAL or LIVE
    passed: bool
    reason: str
    page: str | None  # in the release's folder

    def __str__(self) -> str:
        variant = f"for {self.target}, " if self.target else ""
        return f"Against {self.against}, {variant}{self.reason}"


def judge(
    plan: Plan,
    folder: Folder,
    package: str,
    model: str,
    live: str | None,
    samples: Samples,
    progress: Progress,
) -> tuple[Verdict, ...]:
    """Apply every gate, or recall its verdict. `package`, `model` and `live` are their hashes."""
    if live and not plan.publish.get("allow_interface_change"):
        with packing.packages_of(folder.live) as old, packing.packages_of(folder.package) as new:
            publishing.require_same_interface(old, new)
    verdicts: list[Verdict] = []
    gates = [(ORIGINAL, model, _against_original), (LIVE, live, _against_live)]
    for against, reference, gate in gates:
        if not reference:
            continue
        step = f"verdict against {against}"
        inputs = {
            "the package": package,
            against: reference,
            "the validation samples": samples.validation_digest,
            "the options": options_digest(plan.report),
        }
        if done := folder.finished(step, inputs):
            found = msgspec.json.decode(done.result, type=list[Verdict])
        else:
            log.info("Judging it against %s.", against)
            options = {**plan.report, "data": samples.validation, "progress": progress}
            found = gate(plan, folder, options)
            folder.finish(step, inputs, [folder.path / v.page for v in found if v.page], found)
        verdicts += found
    return tuple(verdicts)


def _against_original(plan: Plan, folder: Folder, options: dict[str, Any]) -> list[Verdict]:
    return _reported(ORIGINAL, plan.model, folder.package, folder.path / "report.html", options)


def _against_live(plan: Plan, folder: Folder, options: dict[str, Any]) -> list[Verdict]:
    page = folder.path / "report-live.html"
    try:
        return _reported(LIVE, folder.live, folder.package, page, options)
    except (reporting.ReportError, ModelError) as error:  # as another family's outputs raise
        log.info("Only the answers are compared with the live release's. %s", error)
    page.unlink(missing_ok=True)
    with packing.packages_of(folder.live) as old, packing.packages_of(folder.package) as new:
        lives = {each: packing.variant_for(each, old) or next(iter(old.values())) for each in new}
        return [_by_answers_alone(each, lives[each], new[each], options) for each in new]


def _reported(
    against: str, reference: str | Path, package: Path, page: Path, options: dict[str, Any]
) -> list[Verdict]:
    found, verdicts = reporting.report(reference, package, page, gate=True, **options), []
    reports = found.variants if isinstance(found, reporting.VariantReports) else {"": found}
    for target, each in reports.items():
        lost = f"; pruning has removed {each.lost_classes}" if each.lost_classes else ""
        reason = f"{each.gate}{lost}"
        verdicts.append(Verdict(target or None, against, each.passed, reason, page.name))
    return verdicts


def _by_answers_alone(
    target: Target | None, live: Path, package: Path, options: dict[str, Any]
) -> Verdict:
    found = reporting.succession(live, package, options["data"], options["progress"])
    name, min_kept = str(target) if target else None, options.get("min_kept")
    if found:
        gate = succession_gate(found, None, min_kept=min_kept)
        return Verdict(name, LIVE, gate.passed, str(gate), None)
    reason = "the two cannot be compared, which only `min_kept = 0` accepts"
    return Verdict(name, LIVE, min_kept == 0, reason, None)
