"""A new release's answers against the live one's, each from its own preprocessing and head."""

from __future__ import annotations

import tempfile
from pathlib import Path

from slimcast_client.vision import Boxes
from slimcast_codec.packages.description import Description
from slimcast_codec.packages.package import Package
from slimcast_server import packing
from slimcast_server.fidelity import Succession, answers_of
from slimcast_server.graphs import read_onnx
from slimcast_server.progress import Progress, silent
from slimcast_server.reporting.errors import ReportError
from slimcast_server.samples import MAX_SAMPLES, SampleFiles, choose_samples, load_samples

ASKING = {"Asking the live release": 1, "Asking the new release": 1}  # stages, with their times


def succession(
    live: Path, new: Path, files: SampleFiles, progress: Progress = silent
) -> Succession | None:
    """Compare two packages' answers, or return None if they share no task that has any."""
    with Package(live) as first, Package(new) as second:
        before, after = first.description, second.description
    if before.task != after.task or not (after.task == "classifier" or after.head or after.maps):
        return None
    files = choose_samples(files, MAX_SAMPLES)
    sides = zip((live, new), (before, after), ASKING, strict=True)
    was, now = (_answers(path, told, files, progress, stage) for path, told, stage in sides)
    return Succession.of(was, now, before.class_names, after.class_names)


def _answers(
    package: Path, described: Description, files: SampleFiles, progress: Progress, stage: str
) -> dict[str, Boxes]:
    if files.are_images and described.preprocessing is None:
        raise ReportError(f"{package.name} has no preprocessing for images; give .npy or .npz.")
    with (
        tempfile.TemporaryDirectory(prefix="slimcast-") as scratch,
        tempfile.TemporaryFile() as spool,
    ):
        model = read_onnx(packing.unpack(package, Path(scratch, "model")).path).model
        feeds = load_samples(files, model, described.preprocessing, spool, silent)
        return answers_of(model, described, feeds, progress, stage)
