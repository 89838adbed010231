"""`pack`: from an ONNX file and samples to a package."""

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

import onnx
from msgspec.structs import replace

from slimcast_codec.description import Description, Drift, Preprocessing, SelfTest, Task
from slimcast_codec.files import atomic_write
from slimcast_codec.package import Package
from slimcast_codec.patch import make_patch
from slimcast_codec.rebuild import rebuild
from slimcast_server.packing import onnx_file
from slimcast_server.packing.assembly import to_package
from slimcast_server.packing.describing import describe, inherited_task, own_budget
from slimcast_server.packing.destination import check_destination, spare
from slimcast_server.packing.errors import SamplesError, UnloadableError, UsageError
from slimcast_server.packing.folding import fold
from slimcast_server.packing.goal import Goal
from slimcast_server.packing.half import to_half
from slimcast_server.packing.judge import Judge
from slimcast_server.packing.layers import find_layers
from slimcast_server.packing.measures import UserMeasure
from slimcast_server.packing.planner import Planner
from slimcast_server.packing.preprocessing import ImageOptions, explain
from slimcast_server.packing.probes import candidate_probes, shape_ranges
from slimcast_server.packing.progress import Progress, silent
from slimcast_server.packing.rebasing import read_grids
from slimcast_server.packing.sample_files import find_samples
from slimcast_server.packing.samples import MAX_SAMPLES, MIN_SAMPLES, Feeds, split, spool_samples
from slimcast_server.packing.sealing import Sealed, within_drift, within_size
from slimcast_server.packing.sketching import record_self_test

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Packed:
    path: Path
    bytes: int
    original_bytes: int
    ratio: float
    model_sha256: str
    task: Task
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
    task: Task | None = None,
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
        source = onnx_file.read(Path(model))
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
            return _write(_lossless(source.model, described, feeds), Path(output), previous)

        most_bytes = goal.most_bytes(source.size)
        if goal == Goal() and (max_drift := own_budget(source)):
            log.info("The model asks for a drift of at most %g.", max_drift)
        splits = split(feeds, searching=most_bytes is None or previous is not None)
        judge = Judge(source.model, described, splits, measure, task is not None, scratch, progress)
        folded = fold(source.model)
        del source
        shipped = to_half(folded, progress(feeds, "Finding FP16's limits")) if fp16 else folded
        layers = find_layers(folded)
        old_grids = read_grids(previous, layers) if previous else {}
        planner = Planner(folded, shipped, layers, splits.calibration, judge, progress, old_grids)
        described = replace(
            described, scores=judge.scores, precision="fp16" if fp16 else described.precision
        )
        if most_bytes is None:
            sealed = within_drift(planner, described, max_drift or judge.measure.default_budget)
        else:
            sealed = within_size(planner, described, most_bytes, before.drift if before else None)
        return _write(sealed, Path(output), previous)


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


def _lossless(model: onnx.ModelProto, described: Description, feeds: Feeds | None) -> Sealed:
    try:
        self_test = record_self_test(model, described, candidate_probes(described, feeds))
    except UnloadableError as error:
        # Such as a model with a TensorRT plugin. A device still checks that it runs there.
        if not onnx_file.has_custom_operators(model):
            raise
        log.warning("%s The self-test will check only that it runs on the device.", error)
        self_test = SelfTest(0, next(candidate_probes(described, feeds)), ())
    described = replace(described, self_test=self_test)
    return Sealed(to_package(model, {}, described), described, None)


def _write(sealed: Sealed, output: Path, previous: Package | None) -> Packed:
    patch = io.BytesIO()
    with atomic_write(output) as out:
        out.write(sealed.data)
        out.flush()
        with Package(out.name) as package, Path(os.devnull).open("wb") as nowhere:
            rebuild(package, nowhere)
            if previous:
                make_patch(previous, package, patch)
    described, fidelity = sealed.description, sealed.fidelity
    return Packed(
        path=output,
        bytes=len(sealed.data),
        original_bytes=described.original_bytes,
        ratio=described.original_bytes / len(sealed.data),
        model_sha256=package.model_sha256,
        task=described.task,
        preprocessing=described.preprocessing,
        drift=described.drift,
        agreement=fidelity.agreement if fidelity else None,
        original_top1=fidelity.original_top1 if fidelity else None,
        rebuilt_top1=fidelity.rebuilt_top1 if fidelity else None,
        patch_bytes=patch.tell() if previous else None,
    )
