"""`report`: from a model, its package and samples to figures and a page."""

import io
import logging
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from math import isfinite
from pathlib import Path
from typing import IO

from slimcast_client.hardware import this_machine
from slimcast_codec.description import Description
from slimcast_codec.files import atomic_write
from slimcast_codec.package import Package
from slimcast_codec.patch import make_patch
from slimcast_server import packing
from slimcast_server.fidelity import Evaluator, record, settle_task
from slimcast_server.graphs import OnnxFile, input_ports, read_onnx
from slimcast_server.output_files import check_destination, spare
from slimcast_server.packing import LayerSummary
from slimcast_server.progress import Progress, silent
from slimcast_server.publishing import PATCH_PAYS
from slimcast_server.reporting import alternatives, pictures
from slimcast_server.reporting.delivery import deliveries
from slimcast_server.reporting.errors import ReportError
from slimcast_server.reporting.inference import inference, read_benches
from slimcast_server.reporting.links import NAMED_LINKS, Connection
from slimcast_server.reporting.page import render
from slimcast_server.reporting.results import Download, Report
from slimcast_server.reporting.subjects import Subject, rebuilt_subject
from slimcast_server.samples import MAX_SAMPLES, Feeds, SampleFiles, find_samples, spool_samples

log = logging.getLogger(__name__)

FEWEST_BATCHES = 8  # an interval from fewer says nothing
FLEET = 1000


def report(
    original: str | Path,
    package: str | Path,
    output: str | Path | None = None,
    *,
    data: str | Path,
    base: str | Path | None = None,
    links: Sequence[Connection] = NAMED_LINKS,
    fleet: int = FLEET,
    measure: bool = False,
    benches: Sequence[str | Path] = (),
    show_images: bool = False,
    progress: Progress = silent,
) -> Report:
    """Compare a package with `original`, which may be the model before pruning.

    `base` is the release before, for the patch's size. `measure` runs the client over each of the
    `links`, throttled on loopback. `benches` are files from `slimcast-device bench --json`.
    """
    original, package = Path(original), Path(package)
    if not links or fleet < 1:
        raise ReportError("A report needs a link, and a fleet of at least one device.")
    if output:
        check_destination(Path(output), original, package, data, base, *benches)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slimcast-")))
        spool = stack.enter_context(tempfile.TemporaryFile())
        opened = stack.enter_context(Package(package))
        patch_bytes = None if base is None else _patch_bytes(Path(base), opened)
        source, files = read_onnx(original), find_samples(Path(data))
        if output:
            spare(Path(output), chain(source.data_files, files.paths()))
        feeds = _feeds(source, files, opened.description, spool, progress)
        recording = record(source.model, feeds, spool, progress)
        before = Subject(source.model, source.size, feeds[0], {})
        rebuilt = packing.unpack(package, scratch / "rebuilt.onnx").path
        after = rebuilt_subject(rebuilt, before, recording)
        benched = read_benches([*map(Path, benches)], before, opened.model_sha256)

        packed = opened.description.drift
        task, _ = settle_task(
            opened.description, recording, bool(packed and packed.measure == "kl")
        )
        evaluator = Evaluator(task, recording)
        fidelity = evaluator.fidelity(after.model, progress, after.aliases)
        if not isfinite(fidelity.drift.value):
            raise ReportError("The package's model gives NaN or infinity here; check the samples.")
        ours = Download("Slimcast", opened.size, before.bytes / opened.size, fidelity.drift.value)
        downloads = (*_other_downloads(before, evaluator), ours)
        log.info("Timing the update and the inference.")
        result = Report(
            original=original.name,
            package=package.name,
            model_sha256=opened.model_sha256,
            precision=opened.description.precision,
            machine=this_machine().name,
            downloads=downloads,
            patch_bytes=patch_bytes,
            fleet=fleet,
            fleet_saved_bytes=fleet * (before.bytes - opened.size),
            deliveries=deliveries(before, after, package, links, measure, scratch),
            inference=inference(before, after, benched, scratch),
            fidelity=fidelity,
            held_out_drift=opened.description.drift,
            layers=_with_widths(packing.inspect(package).layers, before),
        )
        if output:
            shown = {changed.name for changed in fidelity.most_changed} & set(files.names)
            shown = shown if show_images and files.are_images else set()
            thumbnails = {name: pictures.thumbnail(files.root / name) for name in shown}
            with atomic_write(Path(output)) as out:
                out.write(render(result, pictures.basis_filters(opened), thumbnails))
        return result


def _feeds(
    source: OnnxFile,
    files: SampleFiles,
    described: Description,
    spool: IO[bytes],
    progress: Progress,
) -> Feeds:
    if files.are_images and described.preprocessing is None:
        raise ReportError("The package has no preprocessing for images; give .npy or .npz samples.")
    ports = input_ports(source.model)
    samples = files.shuffled(ports, described.preprocessing, MAX_SAMPLES)
    feeds = spool_samples(progress(samples, "Reading samples"), ports, spool)
    if len(feeds) < FEWEST_BATCHES:
        needed = FEWEST_BATCHES * len(feeds.batches[0])
        raise ReportError(f"There are {feeds.samples} different samples; give at least {needed}.")
    return feeds


def _other_downloads(original: Subject, evaluator: Evaluator) -> Iterator[Download]:
    size = alternatives.zstd_bytes(original.model)
    yield Download("ONNX", original.bytes, 1.0, 0.0)
    yield Download("zstd", size, original.bytes / size, 0.0)
    for name, make in (
        ("FP16 + zstd", alternatives.as_fp16),
        ("int8 + zstd", alternatives.as_int8),
    ):
        log.info("Running %s.", name)
        other = make(original.model)
        if isfinite(drift := evaluator.drift(other.model)):
            yield Download(name, other.bytes, original.bytes / other.bytes, drift)
        else:
            log.warning("Leaving out %s, with which the model gives NaN or infinity.", name)


def _with_widths(layers: Sequence[LayerSummary], original: Subject) -> tuple[LayerSummary, ...]:
    """A model pruned elsewhere does not state its old widths, but the original has them."""
    old = {t.name: t.dims[0] for t in original.model.graph.initializer if len(t.dims) > 2}
    narrower = any(layer.shape[0] < old.get(layer.name, 0) for layer in layers)
    if not narrower or any(layer.widths for layer in layers):
        return tuple(layers)
    return tuple(
        replace(layer, widths=(old[layer.name], layer.shape[0])) if layer.name in old else layer
        for layer in layers
    )


def _patch_bytes(base: Path, package: Package) -> int:
    """What a device on `base` fetches: the package itself, where `publish` would keep no patch."""
    with Package(base) as previous:
        make_patch(previous, package, patch := io.BytesIO())
    return patch.tell() if patch.tell() <= PATCH_PAYS * package.size else package.size
