"""`pack`: from an ONNX file and samples to a package."""

from __future__ import annotations

import logging
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import onnx

from slimcast_client.system import (
    check_destination,
    local_path,
    precision_name,
    refuse_inputs,
)
from slimcast_codec.files import atomic_write
from slimcast_codec.packages.description import (
    Change,
    Drift,
    Int8Form,
    Preprocessing,
    TaskName,
)
from slimcast_codec.packages.package import Package
from slimcast_codec.packages.patch import update_bytes
from slimcast_codec.packages.rebuild import rebuild
from slimcast_server.errors import TargetError
from slimcast_server.fidelity import (
    Evaluator,
    Fidelity,
    Gate,
    Original,
    Spec,
    Task,
    UserMeasure,
    load_original,
)
from slimcast_server.graphs import OnnxFile, read_notes, read_onnx
from slimcast_server.packing.bundles import is_one_model, write_variants
from slimcast_server.packing.calibrated import Calibrated, calibrate
from slimcast_server.packing.exact import LeftExact, left_exact
from slimcast_server.packing.lossless import lossless_task
from slimcast_server.packing.options import Goal, Int8Choice, Precision, check_options
from slimcast_server.packing.search.goals import SIZE_TOLERANCE
from slimcast_server.packing.splits import CHECKING_QUARTERS
from slimcast_server.packing.stages import planned_stages
from slimcast_server.packing.variants import (
    Variant,
    build_on_trial,
    graphs_for,
    open_bases,
    plan_variants,
    read_targets,
    require_lowerable,
)
from slimcast_server.packing.verification import Verified, lossless_package
from slimcast_server.progress import Progress, silent
from slimcast_server.samples import (
    MAX_SAMPLES,
    ImageOptions,
    SampleFiles,
    find_samples,
    with_tested,
)

log = logging.getLogger(__name__)

# After each quarter has had its turn, the last one checks ever finer steps, and then none at all.
ATTEMPTS = len(CHECKING_QUARTERS) + 3
LOWERING = (0.1, 0.7)  # the aim is multiplied by a factor between these
RUINOUS_BUDGETS = 12  # times the default drift, by the cautious estimate from few scenes


@dataclass(frozen=True)
class Packed:
    """What `pack` wrote: the package's size, and its accuracy on the held-out samples."""

    path: Path
    bytes: int
    original_bytes: int
    ratio: float
    model_sha256: str
    task: TaskName
    scenes: int | None  # that the samples show; None when lossless
    runs_in: str  # the precision, in words
    int8: Int8Form | None
    int8_layers: tuple[str, ...]
    preprocessing: Preprocessing | None
    drift: Drift | None  # None when lossless
    fidelity: Fidelity | None  # every figure, on the same samples as the drift
    patch_bytes: int | None  # from the base; the package's own size, if a patch would not pay
    changes: tuple[Change, ...]  # what the model had lost before it was packed
    exact: tuple[LeftExact, ...] = ()  # the weights that a lossy package did not round
    built_by: str | None = None  # the TensorRT that has built this variant on trial


@dataclass(frozen=True)
class PackedVariants:
    path: Path
    bytes: int  # of the whole file, of which a device fetches only its own variant
    variants: dict[str, Packed]  # by target, such as "cpu" or "jetpack7:int8"


@dataclass(frozen=True)
class _Made:
    variant: Variant
    graph: onnx.ModelProto  # as it was lowered for the variant
    verified: Verified
    turn: int = 0  # of the calibration
    scenes: int | None = None
    exact: tuple[LeftExact, ...] = ()


def pack(
    model: str | Path,
    output: str | Path,
    *,
    data: str | Path | SampleFiles | None = None,
    labels: str | Path | None = None,
    max_drift: float | None = None,
    ratio: float | None = None,
    size: int | None = None,
    lossless: bool = False,
    base: str | Path | None = None,
    targets: str | Iterable[str] | None = None,
    fp16: bool | None = None,
    int8: Int8Choice | None = None,
    task: TaskName | None = None,
    head: str | Path | None = None,
    preprocess: ImageOptions | str | None = None,
    class_names: str | Path | Sequence[str] | None = None,
    measure: UserMeasure | None = None,
    same_scenes: bool = False,
    trellis: bool = True,
    force: bool = False,
    progress: Progress = silent,
) -> Packed | PackedVariants:
    """Compress an ONNX model into a package, and return its size and its measured accuracy.

    The goal is the smallest package within `max_drift`, or the most accurate one within `ratio` or
    `size`. A size that loses too much accuracy raises `TargetError`, unless `max_drift` sets
    another limit or is infinite. With `targets`, or a `base` that has some, the file holds a
    variant for each target, and the result is a `PackedVariants`.

    Images of only a few scenes are augmented so that the package also works on others, unless
    `same_scenes` says that devices will see no others. Without `trellis`, the package is slightly
    larger, but each of its integers can be changed independently, as training needs.

    `output` is written only after the package has been rebuilt and found to be exactly the model
    that was measured. Expected failures raise `SlimcastError` or `OSError`, and leave it untouched.
    """
    goal = Goal.of(max_drift, ratio, size, lossless)
    spec = Spec.of_options(task, head, preprocess, class_names)
    check_options(goal, data, fp16, int8, measure)
    wanted = read_targets(targets, goal)
    model, output = local_path(model), local_path(output)
    base = None if base is None else local_path(base)
    with tempfile.TemporaryFile() as scratch, open_bases(base) as bases:
        source, files = read_onnx(model), find_samples(data, labels) if data else None
        inputs = [model, *source.data_files, base, spec.names_file]
        refuse_inputs(output, chain(inputs, files.paths() if files else ()))
        check_destination(output, is_one_model, force)

        variants = plan_variants(source.model, wanted, goal, fp16, int8, bases)
        precisions = sorted({variant.precision for variant in variants}, key=_loss)
        progress.plan(*planned_stages(goal, *precisions))
        tested = set[str]()
        if files and files.are_images and not (lossless or same_scenes) and is_from_a_run(source):
            files, tested = with_tested(files, MAX_SAMPLES, progress)
        previous = next(iter(bases.values()), None)
        original = load_original(source, spec, files, scratch, progress, previous)
        require_lowerable(original, variants)
        if lossless:
            return _write(_lossless(original, variants), output)
        kept = [*dict.fromkeys(each.base for each in variants if each.base)]
        calibrated = calibrate(original, goal, precisions[-1], kept, measure, same_scenes, tested)
        return _write(_rounded(calibrated, variants, goal, progress, trellis), output)


def _loss(precision: Precision) -> tuple[str, bool]:
    return precision.int8 or "", precision.fp16


def _lossless(original: Original, variants: Sequence[Variant]) -> list[_Made]:
    graphs = [variant.lowered(original.model) for variant in variants]
    distinct = {id(graph): graph for graph in graphs}
    described, feeds = lossless_task(original), original.feeds or None
    packages = {key: lossless_package(graph, described, feeds) for key, graph in distinct.items()}
    return [_Made(v, g, packages[id(g)]) for v, g in zip(variants, graphs, strict=True)]


def _rounded(
    calibrated: Calibrated,
    variants: Sequence[Variant],
    goal: Goal,
    progress: Progress,
    trellis: bool,
) -> list[_Made]:
    """Make the most exact variant first. Each tries an earlier rounding before it searches."""
    graphs, made = graphs_for(calibrated.folded, variants), dict[Variant, _Made]()
    pairs = sorted(zip(variants, graphs, strict=True), key=lambda pair: _loss(pair[0].precision))
    for variant, graph in pairs:
        grids, turn = calibrated.grids, calibrated.roles.turn
        alike = [m for m in made.values() if grids.are_same(m.variant.base, variant.base)]
        twins = (m for m in alike if m.graph is graph and m.variant.precision == variant.precision)
        if twin := next(twins, None):
            made[variant] = replace(twin, variant=variant)
            continue
        # An earlier turn calibrated on the samples that are now held out.
        others = [m.verified for m in alike if m.turn == turn]
        with _naming(variant):
            if goal.has_size:
                shipped = calibrated.in_precision(variant.precision, goal, progress, graph)
                verified = calibrated.round(shipped, goal, progress, trellis, variant.base, others)
                check_sized(verified, calibrated, goal)
            else:
                calibrated, verified = round_within_drift(
                    calibrated, goal, variant, graph, others, progress, trellis
                )
        allocation, turn = calibrated.allocation, calibrated.roles.turn
        exact = left_exact(calibrated.folded, verified.shipped, verified.rounding, allocation)
        made[variant] = _Made(variant, graph, verified, turn, calibrated.scenes.count, exact)
    return [made[variant] for variant in variants]


@contextmanager
def _naming(variant: Variant) -> Iterator[None]:
    """Say which variant the messages that follow, and any refusal, are about."""
    if variant.target:
        log.info("Packing for %s.", variant.target)
    try:
        yield
    except TargetError as error:
        raise TargetError(f"For {variant.target}: {error}") if variant.target else error from None


def is_from_a_run(source: OnnxFile) -> bool:
    """A run notes what it cost the model or, if it had no original, a budget for it."""
    notes = read_notes(source.model)
    return bool(notes.changes or notes.max_drift)


def round_within_drift(
    calibrated: Calibrated,
    goal: Goal,
    variant: Variant,
    graph: onnx.ModelProto,
    others: Sequence[Verified],
    progress: Progress,
    trellis: bool,
) -> tuple[Calibrated, Verified]:
    """Round until the held-out samples agree. Those that refuse steer the next attempt."""
    aim = budget = calibrated.budget(goal)
    if not goal.max_drift and budget != calibrated.task.measure.default_budget:
        log.info("The model's metadata asks for a drift of at most %g.", budget)
    for attempt in range(1, ATTEMPTS + 1):
        aimed, hint = Goal(max_drift=aim), others if attempt == 1 else ()
        shipped = calibrated.in_precision(variant.precision, aimed, progress, graph)
        if attempt < ATTEMPTS:
            verified = calibrated.round(shipped, aimed, progress, trellis, variant.base, hint)
        else:
            verified = calibrated.verifier(shipped, progress).verify({})
        if verified.drift <= budget:
            return calibrated, verified
        if not verified.rounding and not shipped.int8:
            break
        log.info(
            "The held-out samples drift by %.3g, which is over the budget, so packing again.",
            verified.drift,
        )
        if calibrated.roles.turn:
            aim *= min(max(budget / verified.drift, LOWERING[0]), LOWERING[1])
        if calibrated.roles.turn + 1 < len(CHECKING_QUARTERS):
            progress.plan(*planned_stages(goal, variant.precision))
            calibrated = calibrated.on_next_turn()
    raise TargetError(
        f"Even with its weights unrounded the model drifts by {verified.drift:.3g}, over the "
        f"budget of {budget:g}; raise --max-drift, or use --lossless."
    )


def check_sized(verified: Verified, calibrated: Calibrated, goal: Goal) -> None:
    """Hold a package of a given size to the goal's drift, or else to its task's default limit."""
    if goal.max_drift:
        if verified.drift > goal.max_drift:
            raise TargetError(
                f"At this size the model drifts by {verified.drift:.3g}, over the budget of "
                f"{goal.max_drift:g}; raise --max-drift, or ask for a larger package."
            )
        return
    most, fidelity = goal.most_bytes(verified.description.original_bytes), verified.fidelity
    assert most and fidelity
    if verified.size < (1 - SIZE_TOLERANCE) * most:
        log.info("The package is smaller than asked for, as finer steps gain nothing.")
    if goal.any_loss:
        return
    if calibrated.widening and not calibrated.scenes.same:  # the task's figure is unknown
        disturbance = calibrated.judge("check").disturbance(verified.model)
        if disturbance > RUINOUS_BUDGETS**calibrated.task.guide.power:
            raise TargetError(
                f"This size may ruin the model: from only {calibrated.scenes}, its drift on others "
                f"is estimated at {verified.drift:.3g}. Ask for a larger package, or give more "
                "scenes. To accept this one, add --max-drift inf."
            )
        return
    if fidelity.measure == "custom" and not fidelity.agreement:  # its scale is unknown
        guide = calibrated.task.guide
        fidelity = Evaluator(Task(guide, guide), calibrated.roles.check).fidelity(verified.model)
    if not (gate := Gate.of(fidelity)).passed:
        raise TargetError(
            f"This size ruins the model: on {fidelity.samples} held-out samples, {gate}. Ask for a "
            f"larger package. To accept this one, whose drift is {verified.drift:.3g}, add "
            "--max-drift inf."
        )


def _write(made: Sequence[_Made], output: Path) -> Packed | PackedVariants:
    if any(each.verified.weak_self_test for each in made):
        log.warning(
            "The model's outputs on synthetic input hardly depend on its weights, so the self-test "
            "shows little more than that it runs; its hash still guards the weights."
        )
    targeted = {each.variant.target: each for each in made if each.variant.target}
    if not targeted:
        return _write_package(made[0], output, output)
    built = dict[int, str | None]()  # twins are built once
    for target, each in targeted.items():
        if target.runtime == "tensorrt" and id(each.verified) not in built:
            built[id(each.verified)] = build_on_trial(each.verified, target)
    with tempfile.TemporaryDirectory(prefix="slimcast-") as folder:
        paths = {target: Path(folder, f"{place}.slim") for place, target in enumerate(targeted)}
        packed = {
            str(target): replace(
                _write_package(each, paths[target], output),
                built_by=built[id(each.verified)] if target.runtime == "tensorrt" else None,
            )
            for target, each in targeted.items()
        }
        write_variants(paths, output)
    return PackedVariants(output, output.stat().st_size, packed)


def _write_package(made: _Made, path: Path, output: Path) -> Packed:
    verified, previous = made.verified, made.variant.base
    with atomic_write(path) as out:
        out.writelines(verified.pieces)
        out.flush()
        with Package(out.name) as package, Path(os.devnull).open("wb") as nowhere:
            rebuild(package, nowhere)
            patch_bytes = update_bytes(previous, package) if previous else None
    described = verified.description
    return Packed(
        path=output,
        bytes=verified.size,
        original_bytes=described.original_bytes,
        ratio=described.original_bytes / verified.size,
        model_sha256=package.model_sha256,
        task=described.task,
        scenes=made.scenes,
        runs_in=precision_name(package.manifest),
        int8=described.int8,
        int8_layers=described.int8_layers,
        preprocessing=described.preprocessing,
        drift=described.drift,
        fidelity=verified.fidelity,
        patch_bytes=patch_bytes,
        changes=described.changes,
        exact=made.exact,
    )
