"""`pack`: from an ONNX file and samples to a package, in seven steps."""

from __future__ import annotations

import io
import logging
import os
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from msgspec.structs import replace

from slimcast_codec.description import Drift, Preprocessing, TaskName
from slimcast_codec.files import atomic_write
from slimcast_codec.package import Package
from slimcast_codec.patch import make_patch
from slimcast_codec.rebuild import rebuild
from slimcast_server.errors import SamplesError, TargetError, UsageError
from slimcast_server.fidelity import Evaluator, UserMeasure, record, settle_task
from slimcast_server.graphs import fold, read_notes, read_onnx, to_half
from slimcast_server.output_files import check_destination, spare
from slimcast_server.packing.description import describe, inherited_task
from slimcast_server.packing.goal import Goal
from slimcast_server.packing.quantiser.model import calibrate
from slimcast_server.packing.search.goals import Searcher
from slimcast_server.packing.self_test.probes import shape_ranges
from slimcast_server.packing.verification import Verified, Verifier, lossless_package
from slimcast_server.progress import Progress, silent
from slimcast_server.samples import (
    MAX_SAMPLES,
    MIN_SAMPLES,
    ImageOptions,
    explain,
    find_samples,
    split,
    spool_samples,
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Packed:
    path: Path
    bytes: int
    original_bytes: int
    ratio: float
    model_sha256: str
    task: TaskName
    preprocessing: Preprocessing | None
    drift: Drift | None  # None when lossless
    agreement: float | None  # these three are a classifier's, on the same samples as the drift
    original_top1: float | None
    rebuilt_top1: float | None
    patch_bytes: int | None  # from the base


def pack(
    model: str | Path,
    output: str | Path,
    *,
    data: str | Path | None = None,
    max_drift: float | None = None,
    ratio: float | None = None,
    size: int | None = None,
    lossless: bool = False,
    base: str | Path | None = None,
    fp16: bool | None = None,
    task: TaskName | None = None,
    preprocess: ImageOptions | str | None = None,
    class_names: str | Path | Sequence[str] | None = None,
    measure: UserMeasure | None = None,
    progress: Progress = silent,
) -> Packed:
    """Write the smallest package within a drift, or the most faithful one within a size.

    `output` is written only once the package has been rebuilt and found to be the very model that
    was measured. Expected failures raise `SlimcastError` or `OSError`.
    """
    goal = Goal(max_drift, ratio, size, lossless)
    _check_options(goal, data is not None, bool(fp16), measure is not None)
    check_destination(Path(output), model, data, class_names)
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryFile())
        previous = None if base is None else stack.enter_context(Package(base))
        source = read_onnx(Path(model))
        before = previous.description if previous else None
        task = task or inherited_task(source, before)
        files = None if data is None else find_samples(Path(data))
        spare(Path(output), chain(source.data_files, files.paths() if files else ()))
        described = describe(
            source,
            files,
            task,
            preprocess if isinstance(preprocess, ImageOptions) else ImageOptions(preprocess),
            Path(class_names) if isinstance(class_names, str) else class_names,
            before,
        )
        if fp16 is None and before:
            fp16 = (before.precision, described.precision) == ("fp16", "fp32")
        if described.preprocessing:
            log.info("Images: %s.", explain(described.preprocessing))

        feeds = None
        if files:
            samples = files.shuffled(described.inputs, described.preprocessing, MAX_SAMPLES)
            feeds = spool_samples(progress(samples, "Reading samples"), described.inputs, scratch)
            described = replace(described, shape_ranges=shape_ranges(feeds))
        if lossless or feeds is None:
            return _write(lossless_package(source.model, described, feeds), Path(output), previous)

        most_bytes = goal.most_bytes(source.size)
        if goal == Goal() and (max_drift := read_notes(source.model).max_drift):
            log.info("The model asks for a drift of at most %g.", max_drift)
        splits = split(feeds, searching=most_bytes is None or previous is not None)
        steering, typical, checking = (
            record(source.model, part, scratch, progress)
            for part in (
                splits.search,
                splits.calibration[-2 * len(splits.weighing) :],
                splits.check,
            )
        )
        job, described = settle_task(described, steering + typical, task is not None, measure)

        folded = fold(source.model)
        del source
        shipped = to_half(folded, progress(feeds, "Finding FP16's limits")) if fp16 else folded
        described = replace(described, precision="fp16" if fp16 else described.precision)

        grids = calibrate(folded, previous, splits.calibration, job.guide, progress)

        a, b, c = (
            Evaluator(job, s) for s in (steering[: len(splits.weighing)], steering, checking)
        )
        searcher = Searcher(folded, shipped, grids, a, b, c, progress)
        verifier = Verifier(shipped, described, searcher.checking, splits.calibration, progress)
        budget = max_drift or job.measure.default_budget
        if most_bytes is None:
            rounding = searcher.within_drift(budget)
        else:
            base_drift = before.drift.value if before and before.drift else None
            rounding = searcher.within_size(most_bytes, verifier.size_of, base_drift)

        verified = verifier.verify(rounding)
        if most_bytes and len(verified.data) > most_bytes:
            raise TargetError(
                f"The smallest package of this model has {len(verified.data)} bytes, a ratio of "
                f"{described.original_bytes / len(verified.data):.1f}; ask for that or less."
            )
        if not most_bytes and verified.fidelity and verified.fidelity.drift.value > budget:
            raise TargetError(
                "Even with its weights unrounded the model drifts by "
                f"{verified.fidelity.drift.value:.3g}, over the budget of {budget:g}; "
                "raise --max-drift, or use --lossless."
            )
        return _write(verified, Path(output), previous)


def _check_options(goal: Goal, has_data: bool, fp16: bool, has_measure: bool) -> None:
    if not goal.lossless and not has_data:
        raise SamplesError(
            f"Loss cannot be measured without samples; give --data with at least {MIN_SAMPLES} "
            "of the model's real inputs, or use --lossless."
        )
    if goal.lossless and fp16:
        raise UsageError("FP16 is a loss; give either --lossless or --fp16.")
    if has_measure and goal == Goal():
        raise UsageError("Your own measure has no default budget; give max_drift.")


def _write(verified: Verified, output: Path, previous: Package | None) -> Packed:
    patch = io.BytesIO()
    with atomic_write(output) as out:
        out.write(verified.data)
        out.flush()
        with Package(out.name) as package, Path(os.devnull).open("wb") as nowhere:
            rebuild(package, nowhere)
            if previous:
                make_patch(previous, package, patch)
    described, fidelity = verified.description, verified.fidelity
    top1 = fidelity.accuracy[0] if fidelity and fidelity.accuracy else None
    return Packed(
        path=output,
        bytes=len(verified.data),
        original_bytes=described.original_bytes,
        ratio=described.original_bytes / len(verified.data),
        model_sha256=package.model_sha256,
        task=described.task,
        preprocessing=described.preprocessing,
        drift=described.drift,
        agreement=fidelity.agreement.value if fidelity and fidelity.agreement else None,
        original_top1=top1.original.value if top1 else None,
        rebuilt_top1=top1.rebuilt.value if top1 else None,
        patch_bytes=patch.tell() if previous else None,
    )
