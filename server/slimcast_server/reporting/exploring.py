"""`explore`: from one calibration to six ways of packing a model, each measured."""

from __future__ import annotations

import math
import shlex
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

import numpy as np
import onnx

from slimcast_client.system import check_destination, local_path, refuse_inputs, this_machine
from slimcast_codec.errors import SlimcastError
from slimcast_codec.files import atomic_write
from slimcast_codec.packages.description import TaskName
from slimcast_codec.releases.targets import TARGETS, Target
from slimcast_server import packing
from slimcast_server.errors import ModelError, OptionError, TargetError, UsageError
from slimcast_server.fidelity import Gate, Spec, load_original
from slimcast_server.graphs import (
    computes_in_half,
    find_layers,
    is_quantised,
    read_onnx,
    timed_in_turns,
)
from slimcast_server.packing import Calibrated, Goal, Variant, Verified
from slimcast_server.progress import Progress, silent
from slimcast_server.reporting.choices import Choice, Choices
from slimcast_server.reporting.pages.choices import is_page, render
from slimcast_server.samples import MAX_SAMPLES, ImageOptions, find_samples, with_tested

# Times fewer bits than the default's. Most models lose little at the first, and much at the last.
SMALLER = {"small": 1.25, "smaller": 1.55, "smallest": 2.0}
WORTH_SHOWING = 0.97  # of the size of the choice before
NEAR_LIMIT = 0.75  # of a limit: `pack` calibrates for a size on more samples, so its loss differs
MANY_DEPTHWISE = 0.25  # of a model's layers
TIMING_SECONDS = 1
# Each stage's time, in hundredths of a `pack`.
STAGES = {"Calibrating": 65, "Packing the default": 35, "Packing smaller": 40}
STAGES |= {"Packing in other floats": 25, "Packing in INT8": 80, "Timing": 10}
FLAGS = {"preset": "preprocess", "size": "image-size", "scale": "pixel-scale"}  # of `ImageOptions`

RETRIED = (
    "The first held-out samples refused it, so `pack` takes longer, and its figures are from other "
    "held-out samples."
)
REFUSED = "`pack` refuses so large a loss, so the command overrides that with --max-drift inf."
NEARLY_REFUSED = "Its loss is near the limit, so `pack` may refuse it without --max-drift inf."


def explore(
    model: str | Path,
    output: str | Path | None = None,
    *,
    data: str | Path,
    labels: str | Path | None = None,
    target: str | None = None,
    task: TaskName | None = None,
    head: str | Path | None = None,
    preprocess: ImageOptions | str | None = None,
    class_names: str | Path | None = None,
    same_scenes: bool = False,
    force: bool = False,
    progress: Progress = silent,
) -> Choices:
    """Measure the default package, three smaller ones, FP16 and INT8, without writing any of them.

    `output` is an HTML page, and `target` one name such as "jetpack6". The other options are
    `pack`'s. A choice that cannot be made is listed with its cause, unless none can be.
    """
    spec = Spec.of_options(task, head, preprocess, class_names)
    if target is not None and (target := target.lower()) not in TARGETS:
        raise UsageError(
            f"--for takes one of {', '.join(TARGETS)}, with no precision, since all are tried."
        )
    model, page = local_path(model), local_path(output) if output else None
    source, files = read_onnx(model), find_samples(data, labels)
    if page:
        refuse_inputs(page, chain([model, *source.data_files, spec.names_file], files.paths()))
        check_destination(page, is_page, force)
    given = {"data": data, "labels": labels, "task": task, "head": head, "class_names": class_names}
    arguments = _arguments(model, given | vars(ImageOptions.of(preprocess)), same_scenes)
    ways = _ways(source.model, TARGETS[target] if target else None)

    progress.plan(*STAGES.items())
    with tempfile.TemporaryFile() as scratch:
        loading, tested = _part(progress, "Calibrating"), set[str]()
        if files.are_images and not same_scenes and packing.is_from_a_run(source):
            files, tested = with_tested(files, MAX_SAMPLES, loading)
        original = load_original(source, spec, files, scratch, loading)
        packing.require_lowerable(original, [ways[0].variant])
        options, not_made = ((), None, same_scenes, tested), {}
        try:
            calibrated = packing.calibrate(original, Goal(), ways[-1].variant.precision, *options)
        except (ModelError, OptionError) as error:  # if INT8 is not the cause, it is raised again
            calibrated = packing.calibrate(original, Goal(), ways[0].variant.precision, *options)
            not_made[ways.pop().name] = str(error)
        trials = _Trials(calibrated, arguments, f"{model.stem}.slim", not_made, progress)
        trials.make_all(*ways)
        progress.at("Timing", 0)
        found = trials.timed(model.name, target)
    if page:
        with atomic_write(page) as out:
            out.write(render(found))
    return found


@dataclass(frozen=True)
class _Way:
    """A precision, and the options that ask `pack` for it."""

    name: str
    variant: Variant
    options: Sequence[str]


def _ways(model: onnx.ModelProto, target: Target | None) -> list[_Way]:
    """Return the default, the other floats, and INT8."""
    if target is None:
        return [
            _Way("default", Variant(None, packing.Precision(), None), []),
            _Way("FP16", Variant(None, packing.Precision(fp16=True), None), ["--fp16"]),
            _Way("INT8", Variant(None, packing.Precision(int8="cpu"), None), ["--int8", "cpu"]),
        ]
    other = "fp16" if target.precision == "fp32" else "fp32"
    targets = packing.read_targets(f"{target},{target}:{other},{target}:int8", Goal())
    variants = packing.plan_variants(model, targets, Goal(), None, None, {})
    named = zip(("default", other.upper(), "INT8"), variants, strict=True)
    return [_Way(name, variant, ["--for", str(variant.target)]) for name, variant in named]


@dataclass
class _Trials:
    calibrated: Calibrated
    arguments: Sequence[str]  # the model and its options
    package: str
    not_made: dict[str, str]
    progress: Progress
    made: list[Choice] = field(default_factory=list)
    _first: dict[str, Verified] = field(default_factory=dict)  # of each precision

    def make_all(self, default: _Way, *others: _Way) -> None:
        graph = default.variant.lowered(self.calibrated.folded)
        self._within_drift(default, graph, "Packing the default")
        for step, (name, factor) in enumerate(SMALLER.items()):
            self.progress.at("Packing smaller", step / len(SMALLER))
            with self._trying(name):
                self._at_size(name, default, self._smaller(default, graph, factor))
        for way, stage in zip(others, ("Packing in other floats", "Packing in INT8"), strict=False):
            self._within_drift(way, graph, stage)

    def _within_drift(self, way: _Way, graph: onnx.ModelProto, stage: str) -> None:
        """Take the very steps of `pack`, so that its command gives the same weights."""
        progress = _part(self.progress, stage, way.variant.precision)
        with self._trying(way.name):
            calibrated, verified = packing.round_within_drift(
                self.calibrated, Goal(), way.variant, graph, (), progress, True
            )
            if (precision := _precision(verified)) in self._first:
                raise TargetError(f"`pack` would leave this model in {precision}.")
            self.calibrated.stand_in = verified.description.self_test
            self._add(way.name, way, verified, [], [RETRIED] if calibrated.roles.turn else [])

    def _smaller(self, way: _Way, graph: onnx.ModelProto, factor: float) -> Verified:
        """Round once, with no search, since the command can ask for whatever size comes of it."""
        if not self.calibrated.grids.new:  # the default leaves a quantised model as it is
            self.calibrated = self.calibrated.fitted()
        calibrated, first = self.calibrated, next(iter(self._first.values()), None)
        allocation, precision = calibrated.allocation(), way.variant.precision
        shipped = (
            first.shipped if first else calibrated.in_precision(precision, Goal(), silent, graph)
        )
        # The default's bits by the same estimate as the others', so that its bias cancels.
        known = first.rounding if first else {}
        layers = ((q, s) for q, s in allocation.sensitivities.items() if q.layer in known)
        loss = sum(s * q.error(known[q.layer].quantised) for q, s in layers)
        bits = allocation.likely_bits(allocation.level_for(loss or 1.0))
        rounding = allocation.at(allocation.level_for_bits(bits / factor), silent)
        verified = calibrated.verifier(shipped).verify(rounding)
        if self.made and verified.size > WORTH_SHOWING * self.made[-1].bytes:
            raise TargetError("Coarser rounding makes this model's package no smaller.")
        # `pack` prefers the grids that a model was trained on, wherever they fit.
        return (
            calibrated.round(shipped, Goal(size=verified.size))
            if calibrated.grids.trained
            else verified
        )

    def _at_size(self, name: str, way: _Way, verified: Verified) -> None:
        ratio = math.floor(10 * verified.description.original_bytes / verified.size) / 10
        goal, cautions = ["--ratio", f"{ratio:g}"], []
        try:
            packing.check_sized(verified, self.calibrated, Goal(size=verified.size))
        except TargetError:
            goal, cautions = [*goal, "--max-drift", "inf"], [REFUSED]
        else:
            cautions = [NEARLY_REFUSED] if _is_near_limit(verified, self.calibrated) else []
        self._add(name, way, verified, goal, cautions)

    @contextmanager
    def _trying(self, name: str) -> Iterator[None]:
        try:
            yield
        except SlimcastError as error:
            self.not_made[name] = str(error)

    def _add(
        self, name: str, way: _Way, verified: Verified, goal: list[str], cautions: list[str]
    ) -> None:
        assert verified.fidelity
        precision, target = _precision(verified), way.variant.target
        words = ["slimcast", "pack", *self.arguments, "-o", self.package, *way.options, *goal]
        self._first.setdefault(precision, verified)
        self.made.append(
            Choice(
                name=name,
                command=shlex.join(words),
                precision=precision,
                for_gpu=target.runtime != "cpu" if target else precision == "FP16",
                bytes=verified.size,
                ratio=verified.description.original_bytes / verified.size,
                fidelity=verified.fidelity,
                cautions=tuple(cautions),
            )
        )

    def timed(self, model: str, target: str | None) -> Choices:
        """Time one graph of each precision, since a smaller package rebuilds to the same work."""
        if not self.made:
            raise TargetError(next(iter(self.not_made.values())))
        original, first = self.calibrated.original, next(iter(self._first.values())).description
        models = [original.model, *(each.model for each in self._first.values())]
        times = timed_in_turns(models, [original.feeds[0]] * len(models), TIMING_SECONDS)
        before, *after = np.median(times, 1).tolist()
        by_precision = dict(zip(self._first, after, strict=True))
        made = [replace(each, milliseconds=by_precision[each.precision]) for each in self.made]
        advice = _pruning(self.calibrated)
        prune = ["slimcast", "prune", *self.arguments, "--macs", "0.5", "-o", "pruned"]
        assert first.drift
        return Choices(
            model=model,
            target=target,
            machine=this_machine().name,
            original_bytes=first.original_bytes,
            original_milliseconds=before,
            drift=first.drift,
            changes=first.changes,
            made=tuple(replace(c, unbeaten=not any(o.beats(c) for o in made)) for c in made),
            not_made=self.not_made,
            pruning=advice
            or "`prune` takes only FP32 classifiers, detectors and segmenters of images.",
            prune_command=shlex.join(prune) if advice else None,
        )


def _part(progress: Progress, stage: str, *precisions: packing.Precision) -> Progress:
    part = progress.part(stage)
    part.plan(*packing.planned_stages(Goal(), *precisions))
    return part


def _precision(verified: Verified) -> str:
    return "INT8" if verified.description.int8_layers else verified.description.precision.upper()


def _is_near_limit(verified: Verified, calibrated: Calibrated) -> bool:
    if calibrated.widening and not calibrated.scenes.same:
        budgets = verified.drift / calibrated.task.measure.default_budget
        return budgets > NEAR_LIMIT * packing.RUINOUS_BUDGETS
    assert verified.fidelity
    gate = Gate.of(verified.fidelity)
    return any(each.drop > NEAR_LIMIT * each.max_drop for each in (gate, *gate.others))


def _pruning(calibrated: Calibrated) -> str | None:
    """Say when pruning would pay for this model. None is for a model that `prune` cannot take."""
    described, files, folded = calibrated.described, calibrated.original.files, calibrated.folded
    if (
        described.task == "other"
        or not (files and files.are_images)
        or is_quantised(folded)
        or computes_in_half(folded)
    ):
        return None
    classes, layers = (
        len(described.kept_classes or described.class_names or ()),
        find_layers(folded),
    )
    narrow = f"need only a few of its {classes} classes (--classes) or " if classes > 2 else ""
    advice = (
        f"Pruning is worth a try if the fastest choice is still too slow, and you {narrow}see only "
        "one kind of scene. It trains the model, so it needs thousands of frames and the train "
        "extra, and it costs more accuracy than INT8 does."
    )
    if sum(layer.role.groups > 1 for layer in layers) > MANY_DEPTHWISE * len(layers):
        advice += " This model has many depthwise layers, so it gains less speed than most."
    return advice


def _arguments(model: Path, options: Mapping[str, object], same_scenes: bool) -> list[str]:
    """Spell the model and what describes it as `pack` and `prune` take them."""
    words = [f"./{model}" if str(model).startswith("-") else str(model)]
    for name, value in options.items():
        if value is not None:
            text = ",".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
            words += [f"--{FLAGS.get(name, name).replace('_', '-')}", text]
    return [*words, "--same-scenes"] if same_scenes else words
