"""`run`."""

from __future__ import annotations

from pathlib import Path
from typing import Optional

import click

from slimcast_client.cli.updating import dir_option
from slimcast_client.device import Device
from slimcast_client.runtimes import RUNTIME_NAMES
from slimcast_client.system.paths import local_path
from slimcast_client.system.terminal import force_option, json_option


@click.command()
@click.argument("name")
@click.argument("inputs", nargs=-1, required=True, metavar="INPUT...")
@dir_option
@click.option(
    "-o",
    "--output",
    type=local_path,
    metavar="OUT.npz",
    help="Save the raw outputs, keyed by their names.",
)
@click.option(
    "--draw",
    type=local_path,
    metavar="FOLDER|VIDEO",
    help="Save each image or frame with its answer drawn on it.",
)
@force_option
@click.option(
    "--runtime",
    type=click.Choice(RUNTIME_NAMES),
    default="auto",
    show_default=True,
    help="The runtime to use; auto takes the fastest that works.",
)
@click.option(
    "--top",
    type=click.IntRange(1),
    default=5,
    show_default=True,
    help="How many classes to print for a classifier.",
)
@click.option(
    "--threshold",
    type=click.FloatRange(0, 1),
    default=0.25,
    show_default=True,
    help="Show only the boxes that score over this.",
)
@json_option
def run(
    name: str,
    inputs: tuple[str, ...],
    directory: Path,
    output: Optional[Path],
    draw: Optional[Path],
    force: bool,
    runtime: str,
    top: int,
    threshold: float,
    as_json: bool,
) -> None:
    """Run model NAME, or a bundle's NAME/PART, on images, or on tensors in .npy or .npz files.

    An INPUT may also be a folder, a video, a camera such as /dev/video0, or an RTSP address. Each
    frame then gets one line, and the frame rate follows on standard error.

    If a file cannot be used, the command names it, goes on with the others, and exits with 1.
    """
    from slimcast_client.cli.run_files import plan_files, run_on_files
    from slimcast_client.cli.run_frames import has_frames, plan_frames, run_on_frames
    from slimcast_client.serving.streams.pipeline import located

    device = Device(directory)
    with device.load(name, runtime) as model:
        own = device.folder(name.partition("/")[0]).path
        if has_frames(inputs, draw):
            if output:
                raise click.UsageError("-o is for image and tensor files; use --json for frames.")
            source = located(inputs)
            destinations = plan_frames(model, source, draw, own, force) if draw else {}
            run_on_frames(model, source, destinations, threshold, top, as_json)
        else:
            paths = [Path(each) for each in inputs]
            drawings = plan_files(model, paths, output, draw, own, force)
            run_on_files(name, model, paths, output, drawings, threshold, top, as_json)


COMMANDS = [run]
