"""`demo`."""

from __future__ import annotations

from pathlib import Path

import click

from slimcast_client.system import echo_json, echo_table, human_bytes, json_option, printable
from slimcast_server.cli.model_options import PATH
from slimcast_server.cli.packing import echo_packed
from slimcast_server.cli.progress import progress_bar

POOR_WIFI_BITS = 2e6  # a second


@click.command()
@click.option("--data", type=PATH, help="Use these photos of your own as samples: 64 or more.")
@click.option(
    "--dir",
    "folder",
    type=PATH,
    default="slimcast-demo",
    show_default=True,
    help="The folder to work in.",
)
@click.option(
    "--files-only", is_flag=True, help="Only write the models and photos that the tutorial uses."
)
@json_option
def demo(data: Path | None, folder: Path, files_only: bool, as_json: bool) -> None:
    """Pack a pretrained ResNet-18, update a device, classify a photo, and ship a patch."""
    from slimcast_server.demo import NAME, NUDGE, demo, tutorial_files

    if files_only:
        if data:
            raise click.UsageError("--files-only packs nothing, so leave out --data.")
        files = tutorial_files(folder)
        rows = [
            (files.model, "a pretrained ResNet-18"),
            (files.nudged, f"the same, with every weight moved by about {NUDGE:.0%}"),
            (files.samples, "images to pack with"),
            (files.unseen, "other images, to check the package on"),
            (files.photo, "a photo to classify"),
        ]
        return echo_json(files) if as_json else echo_table(rows)
    with progress_bar() as progress:
        shown = demo(folder, data, progress)
    if as_json:
        echo_json(shown)
        return
    echo_packed(shown.packed)
    after, before = (
        8 * n / POOR_WIFI_BITS for n in (shown.packed.bytes, shown.packed.original_bytes)
    )
    answers = ", ".join(f"{each.name} {each.probability:.0%}" for each in shown.predictions)
    click.echo()
    echo_table(
        [
            ("download", f"{after:.0f} s in place of {before:.0f} s, computed for 2 Mbit/s"),
            ("update", f"{shown.update_seconds:.1f} s to verify, rebuild and self-test, measured"),
            ("inference", f"{shown.times_faster:.1f} times as fast as the original, measured"),
            (shown.photo.name, answers),
            (
                "patch",
                f"{human_bytes(shown.patch_bytes)}, once every weight has moved by {NUDGE:.0%}",
            ),
        ]
    )
    if not shown.own_data:
        click.echo(
            "\nThe samples were crops of six photos, so the drift above is no fair measure of "
            "accuracy.\nFor that, give a folder of varied photos: make demo DATA=folder"
        )
    click.echo("\nNext, try:")
    click.echo(printable(f"  slimcast inspect {shown.packed.path}"))
    click.echo(printable(f"  slimcast-device run {NAME} {shown.photo} --dir {shown.device}"))


COMMANDS = [demo]
