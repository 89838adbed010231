"""`pack`: from an ONNX file and samples to a package, in seven steps."""

from __future__ import annotations

import io
import logging
import os
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from pathlib import Path

from msgspec.structs import replace

from slimcast_client.system import (
    check_destination,
    local_path,
    opening,
    precision_name,
    refuse_inputs,
)
from slimcast_codec.files import atomic_write
from slimcast_codec.packages.container import MAGIC
from slimcast_codec.packages.description import (
    Change,
    Drift,
    HeadName,
    Int8Form,
    Preprocessing,
    TaskName,
)
from slimcast_codec.packages.package import Package
from slimcast_codec.packages.patch import make_patch
from slimcast_codec.packages.rebuild import rebuild
from slimcast_server.errors import TargetError
from slimcast_server.fidelity import (
    Evaluator,
    Fidelity,
    Gate,
    Spec,
    Task,
    UserMeasure,
    load_original,
)
from slimcast_server.graphs import OnnxFile, read_notes, read_onnx
from slimcast_server.packing.assembly import Rounding
from slimcast_server.packing.exact import LeftExact, left_exact
from slimcast_server.packing.loading import lossless_task
from slimcast_server.packing.options import Goal, Int8Choice, Options
from slimcast_server.packing.precisions import Precisions
from slimcast_server.packing.quantiser.model import Grids, calibrate
from slimcast_server.packing.search.allocation import allocate
from slimcast_server.packing.search.goals import SIZE_TOLERANCE, Searcher
from slimcast_server.packing.self_test.probes import shape_ranges
from slimcast_server.packing.splits import (
    TURNS,
    record_held_out,
    require_enough,
    split,
    split_again,
)
from slimcast_server.packing.verification import Verified, Verifier, lossless_package
from slimcast_server.progress import Progress, silent
from slimcast_server.samples import ImageOptions, find_samples

log = logging.getLogger(__name__)

# After each quarter has had its turn, the last one checks ever finer steps, and then none at all.
ATTEMPTS = TURNS + 3
LOWERING = (0.1, 0.7)  # the aim is multiplied by a factor between these


@dataclass(frozen=True)
class Packed:
    path: Path
    bytes: int
    original_bytes: int
    ratio: float
    model_sha256: str
    task: TaskName
    runs_in: str  # the precision, in words
    int8: Int8Form | None
    int8_layers: tuple[str, ...]
    preprocessing: Preprocessing | None
    drift: Drift | None  # None when lossless
    fidelity: Fidelity | None  # every figure, on the same samples as the drift
    patch_bytes: int | None  # from the base
    changes: tuple[Change, ...]  # what the model had lost before it was packed
    exact: tuple[LeftExact, ...] = ()  # the weights that a lossy package did not round


def pack(
    model: str | Path,
    output: str | Path,
    *,
    data: str | Path | None = None,
    labels: str | Path | None = None,
    max_drift: float | None = None,
    ratio: float | None = None,
    size: int | None = None,
    lossless: bool = False,
    base: str | Path | None = None,
    fp16: bool | None = None,
    int8: Int8Choice | None = None,
    task: TaskName | None = None,
    head: HeadName | None = None,
    preprocess: ImageOptions | str | None = None,
    class_names: str | Path | Sequence[str] | None = None,
    measure: UserMeasure | None = None,
    trellis: bool = True,
    force: bool = False,
    progress: Progress = silent,
) -> Packed:
    """Write the smallest package within a drift, or the most faithful one within a size.

    A size that ruins the model is refused, unless `max_drift` sets another limit, or is infinite.
    `output` is written only once the package has been rebuilt and found to be the very model that
    was measured. Expected failures raise `SlimcastError` or `OSError`. With no `trellis`, the
    package is a little larger, but any of its integers can change alone, as training needs.
    """
    options = Options(
        Goal.of(max_drift, ratio, size, lossless),
        None if data is None else local_path(data),
        None if labels is None else local_path(labels),
        fp16,
        int8,
        Spec.of_options(task, head, preprocess, class_names),
        measure,
    )
    model, output = local_path(model), local_path(output)
    base = None if base is None else local_path(base)
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryFile())
        previous = None if base is None else stack.enter_context(Package(base))

        # 1. Settle the options.
        source = read_onnx(model)
        files = find_samples(options.data, options.labels) if options.data else None
        inputs = [model, *source.data_files, base, options.spec.names_file]
        refuse_inputs(output, chain(inputs, files.paths() if files else ()))
        check_destination(output, lambda path: opening(path).startswith(MAGIC["package"]), force)

        # 2. Load the samples, and settle the task on what the original gives for them.
        original = load_original(source, options.spec, files, scratch, progress, previous)
        feeds = original.feeds
        ranges = shape_ranges(feeds) if feeds else ()
        if lossless or not feeds:
            described = replace(lossless_task(original), shape_ranges=ranges)
            verified = lossless_package(source.model, described, feeds or None)
            return _write(verified, output, previous)
        require_enough(feeds)
        before = previous.description if previous else None
        precisions = Precisions.of(source.model, options, before, feeds)
        most_bytes = options.goal.most_bytes(source.size)
        by_drift = most_bytes is None or bool(previous or precisions.int8)
        held = record_held_out(feeds, by_drift, original.record)
        unchecked = held[len(feeds) // 4 :]
        judge, described = original.settle(unchecked, measure)
        job, described = judge.task, replace(described, shape_ranges=ranges)
        aim = budget = _budget(options.goal, job, source)

        drift_before, trained = before.drift if before else None, read_notes(source.model).grids
        splits = split(feeds, held, by_drift)
        for attempt in range(1, ATTEMPTS + 1):
            folded, samples = precisions.folded, splits.calibration

            # 3. Calibrate the layers.
            grids = Grids((), {}, {})
            if not precisions.keeps_floats:
                grids = calibrate(folded, previous, trained, samples, job.focus, progress)
            weighing, steering = Evaluator(job, splits.weighing), Evaluator(job, splits.search)
            weigh = cache(partial(allocate, folded, grids.new, weighing, progress))

            # 4. Rewrite the graph for its precision.
            shipped = precisions.shipped(aim, weigh, samples, steering, progress)

            # 5. Search.
            searcher = Searcher(shipped, grids, weigh, steering, progress, attempt > 1, trellis)
            verifier = Verifier(shipped, described, Evaluator(job, splits.check), feeds, progress)
            if most_bytes:
                rounding = searcher.within_size(most_bytes, verifier.size_of, drift_before)
            else:
                rounding = searcher.within_drift(aim) if attempt < ATTEMPTS else {}

            # 6. Verify, on samples that steered nothing. If they refuse, they steer the next try.
            verified = verifier.verify(rounding)
            lossy = bool(rounding or shipped.int8)
            if most_bytes or not lossy or verified.drift <= budget:
                break
            log.info("The held-out samples drift by %.3g, so packing again.", verified.drift)
            if attempt < TURNS:
                splits = split_again(feeds, splits, attempt, original.record)
            if attempt > 1:
                aim *= min(max(budget / verified.drift, LOWERING[0]), LOWERING[1])
        _require_goal(verified, options.goal, budget, most_bytes)
        if most_bytes and max_drift is None:
            _require_unruined(verifier, rounding)

        # 7. Write.
        return _write(verified, output, previous, left_exact(folded, shipped, rounding, weigh))


def _budget(goal: Goal, task: Task, source: OnnxFile) -> float:
    """A model's own budget is in nats, so it holds only where the drift is KL."""
    own = read_notes(source.model).max_drift if task.measure.name == "kl" else None
    if own and goal == Goal():
        log.info("The model asks for a drift of at most %g.", own)
    return goal.max_drift or own or task.measure.default_budget


def _require_goal(verified: Verified, goal: Goal, budget: float, most_bytes: int | None) -> None:
    size, drift = verified.size, verified.drift
    if most_bytes and size > most_bytes:
        raise TargetError(
            f"The smallest package of this model has {size} bytes, a ratio of "
            f"{verified.description.original_bytes / size:.1f}; ask for that or less."
        )
    if most_bytes and not goal.max_drift:
        if size < (1 - SIZE_TOLERANCE) * most_bytes:
            log.info("The package is smaller than asked for, as finer steps gain nothing.")
    elif drift > budget:
        cause = "At this size" if most_bytes else "Even with its weights unrounded"
        advice = "ask for a larger package" if most_bytes else "use --lossless"
        raise TargetError(
            f"{cause} the model drifts by {drift:.3g}, over the budget of {budget:g}; "
            f"raise --max-drift, or {advice}."
        )


def _require_unruined(verifier: Verifier, rounding: Rounding) -> None:
    """Hold a package that has only a size for its goal to the default limit of its task."""
    fidelity, checking = verifier.verify(rounding).fidelity, verifier.checking
    assert fidelity is not None
    drift = fidelity.drift.value
    if fidelity.measure == "custom" and not fidelity.agreement:  # its scale is unknown
        judge = Evaluator(Task(checking.task.guide, checking.task.guide), checking.original)
        fidelity = judge.fidelity(verifier.shipped.assemble(rounding).model)
    if not (gate := Gate.of(fidelity)).passed:
        raise TargetError(
            f"This size ruins the model: on {fidelity.samples} held-out samples, {gate}. Ask for a "
            f"larger package. To accept this one, whose drift is {drift:.3g}, add --max-drift inf."
        )


def _write(
    verified: Verified, output: Path, previous: Package | None, exact: tuple[LeftExact, ...] = ()
) -> Packed:
    patch = io.BytesIO()
    with atomic_write(output) as out:
        out.writelines(verified.pieces)
        out.flush()
        with Package(out.name) as package, Path(os.devnull).open("wb") as nowhere:
            rebuild(package, nowhere)
            if previous:
                make_patch(previous, package, patch)
    described = verified.description
    return Packed(
        path=output,
        bytes=verified.size,
        original_bytes=described.original_bytes,
        ratio=described.original_bytes / verified.size,
        model_sha256=package.model_sha256,
        task=described.task,
        runs_in=precision_name(package.manifest),
        int8=described.int8,
        int8_layers=described.int8_layers,
        preprocessing=described.preprocessing,
        drift=described.drift,
        fidelity=verified.fidelity,
        patch_bytes=patch.tell() if previous else None,
        changes=described.changes,
        exact=exact,
    )
