"""`report`: from a model, its package and samples to figures and a page."""

import logging
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from math import isfinite
from pathlib import Path
from typing import IO

from msgspec import structs

from slimcast_client.system import (
    check_destination,
    local_path,
    opening,
    refuse_inputs,
    this_machine,
)
from slimcast_codec.files import atomic_write
from slimcast_codec.packages.container import MAGIC
from slimcast_codec.packages.description import Description
from slimcast_codec.packages.package import Package
from slimcast_codec.packages.patch import update_bytes
from slimcast_server import packing
from slimcast_server.fidelity import (
    Evaluator,
    Gate,
    Original,
    load_original,
    narrowed,
    succession_gate,
)
from slimcast_server.graphs import OnnxFile, Part, output_ports, read_notes, read_onnx
from slimcast_server.packing import LayerSummary
from slimcast_server.progress import Progress, silent
from slimcast_server.publishing import lost_classes
from slimcast_server.reporting import alternatives, pictures
from slimcast_server.reporting.delivery import deliveries
from slimcast_server.reporting.errors import ReportError
from slimcast_server.reporting.following import ASKING, succession
from slimcast_server.reporting.inference import benches_of, inference, read_benches
from slimcast_server.reporting.links import NAMED_LINKS, Connection
from slimcast_server.reporting.pages.report import Section, is_page, render
from slimcast_server.reporting.results import Download, Report, VariantReports
from slimcast_server.reporting.subjects import Subject, pair_up
from slimcast_server.samples import MAX_SAMPLES, SampleFiles, choose_samples, find_samples

log = logging.getLogger(__name__)

FEWEST_BATCHES = 8  # an interval from fewer says nothing
FLEET = 1000
# Each stage's time, in runs over the samples.
STAGES = {
    "Choosing samples": 0.2,
    "Reading samples": 0.3,
    "Running the original": 1,
    "Checking": 1,
    "Trying FP16 and INT8": 3,
}
TIMING = "Timing", 1.5


def report(
    original: str | Path,
    package: str | Path,
    output: str | Path | None = None,
    *,
    data: str | Path | SampleFiles,
    labels: str | Path | None = None,
    base: str | Path | None = None,
    target: str | None = None,
    links: Sequence[Connection] = NAMED_LINKS,
    fleet: int = FLEET,
    time_links: bool = False,
    benches: Sequence[str | Path] = (),
    show_images: bool = False,
    max_drop: float | None = None,
    gate: bool = False,
    min_kept: float | None = None,
    force: bool = False,
    progress: Progress = silent,
    measure: None = None,
) -> Report | VariantReports:
    """Measure what a package saves and what accuracy it loses, and write the page to `output`.

    `original` is the ONNX file that was packed, the ONNX file from before pruning, or another
    package. `base` is the previous release, from which the patch's size is measured. `time_links`
    also runs the client over each of the `links`, throttled on loopback. `benches` are files from
    `slimcast-device bench --json`.

    A failed gate raises nothing: check the result's `passed`. It is false if accuracy fell by more
    than `max_drop` points, or if `original` is a package and any of its classes have been lost.
    `gate` applies the gates of `release` instead, which without labels require `min_kept` percent
    of the live release's confident answers.

    A package with variants gets a report for each, unless `target` names one. Each variant is
    compared with the variant that its devices have of `base`, and of `original` if that is a
    package.
    """
    if measure is not None:  # which in `pack` is a measure of drift
        raise ReportError("measure= is now time_links=.")
    original, package, benches = (
        local_path(original),
        local_path(package),
        [*map(local_path, benches)],
    )
    page, base, labels = (local_path(path) if path else None for path in (output, base, labels))
    if not links or fleet < 1:
        raise ReportError("A report needs a link, and a fleet of at least one device.")
    if max_drop is not None and not 0 <= max_drop <= 100:
        raise ReportError("--max-drop is in points, from 0 to 100.")
    if min_kept is not None and not 0 <= min_kept <= 100:
        raise ReportError("--min-kept is a percentage, from 0 to 100.")
    gate = gate or min_kept is not None
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slimcast-")))
        is_release = opening(original).startswith((MAGIC["package"], MAGIC["bundle"]))
        packages = stack.enter_context(packing.packages_of(package))
        if target is not None:
            named = packing.named_target(target, packages, package)
            packages = {named: packages[named]}
        lives = stack.enter_context(packing.packages_of(original)) if is_release else {}
        bases = stack.enter_context(packing.packages_of(base)) if base else lives
        source = None if is_release else read_onnx(original)
        files = find_samples(data, labels)
        if page:
            inputs = [original, package, base, *benches, *(source.data_files if source else ())]
            refuse_inputs(page, chain(inputs, files.paths()))
            check_destination(page, is_page, force)
        spool = stack.enter_context(tempfile.TemporaryFile())
        judging = _Judging(original.name, package.name, source, files, spool, progress)
        asked = _Asked(links, fleet, time_links, max_drop, gate, min_kept, bool(page), show_images)
        hashes = {each: packing.inspect(path).model_sha256 for each, path in packages.items()}
        asking = ASKING if is_release and gate else {}
        progress.plan(*[*STAGES.items(), *asking.items(), TIMING] * len(packages))
        sections = {}
        for each, path in packages.items():
            # A new target has no live variant of its own, but must not be worse than the others.
            live = packing.variant_for(each, lives) or next(iter(lives.values()), None)
            own_benches = benches_of(benches, hashes[each], hashes.values())
            with tempfile.TemporaryDirectory(dir=scratch) as folder:
                sections[str(each or "")] = judging.section(
                    path, live, packing.variant_for(each, bases), own_benches, asked, Path(folder)
                )
        if page:
            with atomic_write(page) as out:
                out.write(render(sections))
    reports = {name: section.report for name, section in sections.items()}
    return next(iter(reports.values())) if target or None in packages else VariantReports(reports)


@dataclass(frozen=True)
class _Asked:
    links: Sequence[Connection]
    fleet: int
    time_links: bool
    max_drop: float | None
    gate: bool
    min_kept: float | None
    has_page: bool
    show_images: bool


@dataclass
class _Judging:
    """Variants share the samples and, if it is an ONNX file, all that is known of the original."""

    original_name: str
    package_name: str
    source: OnnxFile | None  # None if the original is a release
    files: SampleFiles
    spool: IO[bytes]
    progress: Progress
    _loaded: Original | None = None
    _settled: dict[tuple[Part, ...], tuple[Evaluator, Description]] = field(default_factory=dict)
    _others: list[Download] = field(default_factory=list)

    @cached_property
    def _chosen(self) -> SampleFiles:
        return choose_samples(self.files, MAX_SAMPLES)

    def section(
        self,
        package: Path,
        live_path: Path | None,
        base: Path | None,
        benches: Sequence[Path],
        asked: _Asked,
        scratch: Path,
    ) -> Section:
        progress, new = self.progress, packing.inspect(package)
        with Package(package) as opened, Package(live_path) if live_path else nullcontext() as live:
            if live:
                _require_comparable(live.description, opened.description)
            patch_bytes = None if base is None else _patch_bytes(base, opened)
            filters = pictures.basis_filters(opened) if asked.has_page else []
        source = self.source or read_onnx(packing.unpack(str(live_path), scratch / "a").path)
        # A release answers for all the classes of the live one, whichever it has given up.
        kept, ports = (live or opened).description.kept_classes, output_ports(source.model)
        described = structs.replace(opened.description, outputs=ports, kept_classes=kept)
        self._loaded = self._loaded or _loaded(source, described, self.files, self.spool, progress)
        loaded = replace(self._loaded, model=source.model, described=described)
        rebuilt = read_onnx(packing.unpack(package, scratch / "b").path)
        judged = loaded if live else _as_narrow(loaded)
        before, after, parts = pair_up(source, rebuilt, loaded.feeds[0])
        if live:
            before = replace(before, bytes=new.original_bytes)
        benched = read_benches(benches, before, opened.model_sha256)

        if live or tuple(parts) not in self._settled:
            self._settled[tuple(parts)] = judged.settle(judged.record(judged.feeds, parts))
        evaluator, described = self._settled[tuple(parts)]
        fidelity = evaluator.fidelity(after.model, progress, after.aliases)
        if not isfinite(fidelity.drift.value):
            raise ReportError("The package's model gives NaN or infinity here; check the samples.")
        ours = Download("Slimcast", opened.size, before.bytes / opened.size, fidelity.drift.value)
        if live:
            ratio = live.description.original_bytes / live.size
            self._others = [Download("Live release", live.size, ratio, 0.0)]
        elif not self._others:
            subject = replace(before, model=judged.model)
            self._others = list(_other_downloads(subject, evaluator, progress))
        lost = lost_classes(live.description, opened.description) if live else None
        followed, verdict = None, None
        if live_path and asked.gate:
            followed = succession(live_path, package, self._chosen, progress)
            verdict = succession_gate(followed, fidelity, asked.max_drop, asked.min_kept)
        elif asked.gate or asked.max_drop is not None:
            verdict = Gate.of(fidelity, asked.max_drop)
        progress.at("Timing", 0)
        result = Report(
            original=self.original_name,
            package=self.package_name,
            model_sha256=opened.model_sha256,
            runs_in=new.runs_in,
            precision=opened.description.precision,
            int8=opened.description.int8,
            machine=this_machine().name,
            original_bytes=before.bytes,
            packed_bytes=new.original_bytes,
            downloads=(*self._others, ours),
            patch_bytes=patch_bytes,
            fleet=asked.fleet,
            fleet_saved_bytes=asked.fleet * (before.bytes - opened.size),
            deliveries=deliveries(before, after, package, asked.links, asked.time_links, scratch),
            inference=inference(before, after, benched, scratch),
            fidelity=fidelity,
            held_out_drift=opened.description.drift,
            changes=described.changes,
            earlier_changes=tuple(
                c for c in read_notes(source.model).changes if c in described.changes
            ),
            kept_classes=described.kept_classes,
            lost_classes=lost,
            against_release=live is not None,
            task=described.task,
            gate=replace(verdict, passed=False) if verdict and lost else verdict,
            succession=followed,
            layers=_with_widths(new.layers, before),
        )
        if not (asked.has_page and asked.show_images):
            return Section(result, filters, {})
        shown = {changed.name for changed in fidelity.most_changed}
        shown &= {each.name for each in loaded.feeds.origins if each.size}
        images = pictures.side_by_side(self.files.root, shown, (before, after), described)
        return Section(result, filters, images)


def _require_comparable(live: Description, new: Description) -> None:
    """Both get the new release's inputs, and are read by its class numbers."""
    old, how = live.preprocessing, new.preprocessing
    if old and how and structs.replace(old, interpolation=how.interpolation) != how:
        raise ReportError("The two packages prepare images differently; report on each by itself.")
    if live.class_names and new.class_names and live.class_names != new.class_names:
        raise ReportError("The two packages have different classes; report on each by itself.")


def _loaded(
    source: OnnxFile,
    described: Description,
    files: SampleFiles,
    spool: IO[bytes],
    progress: Progress,
) -> Original:
    if files.are_images and described.preprocessing is None:
        raise ReportError("The package has no preprocessing for images; give .npy or .npz samples.")
    original = load_original(source, described, files, spool, progress)
    if len(feeds := original.feeds) < FEWEST_BATCHES:
        needed = FEWEST_BATCHES * len(feeds.batches[0])
        raise ReportError(f"There are {feeds.samples} different samples; give at least {needed}.")
    return original


def _as_narrow(original: Original) -> Original:
    """Return the original, silent on any classes that the package's model gave up on purpose."""
    model, described = original.model, original.described
    if described.kept_classes in ((), read_notes(model).kept_classes):
        return original
    return replace(original, model=narrowed(model, described, original.feeds[0]))


def _other_downloads(
    original: Subject, evaluator: Evaluator, progress: Progress
) -> Iterator[Download]:
    size = alternatives.zstd_bytes(original.model)
    yield Download("ONNX", original.bytes, 1.0, 0.0)
    yield Download("zstd", size, original.bytes / size, 0.0)
    makers = {"FP16 + zstd": alternatives.as_fp16, "INT8 + zstd": alternatives.as_int8}
    for name, make in progress(makers.items(), "Trying FP16 and INT8"):
        other = make(original.model)
        if isfinite(drift := evaluator.drift(other.model)):
            yield Download(name, other.bytes, original.bytes / other.bytes, drift)
        else:
            log.warning("Leaving out %s, with which the model gives NaN or infinity.", name)


def _with_widths(layers: Sequence[LayerSummary], original: Subject) -> tuple[LayerSummary, ...]:
    """Take the old widths from the original, since a model pruned elsewhere does not state them."""
    old = {t.name: t.dims[0] for t in original.model.graph.initializer if len(t.dims) > 2}
    narrower = any(layer.shape[0] < old.get(layer.name, 0) for layer in layers)
    if not narrower or any(layer.widths for layer in layers):
        return tuple(layers)
    return tuple(
        replace(layer, widths=(old[layer.name], layer.shape[0])) if layer.name in old else layer
        for layer in layers
    )


def _patch_bytes(base: Path, package: Package) -> int:
    with Package(base) as previous:
        return update_bytes(previous, package)
