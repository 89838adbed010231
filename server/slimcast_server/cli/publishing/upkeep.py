"""`gc` and `export`, which tidy and copy a store's files."""

from __future__ import annotations

from typing import Any

import click

from slimcast_client.system import (
    echo_json,
    human_bytes,
    json_option,
    printable,
)
from slimcast_server.cli.publishing.options import (
    channel_option,
    store_and_name,
)


@click.command()
@store_and_name
@click.option(
    "--keep",
    type=click.IntRange(0),
    default=5,
    show_default=True,
    help="The number of earlier releases to keep for each channel.",
)
@click.option("--dry-run", is_flag=True, help="Only say what would be removed.")
@json_option
def gc(as_json: bool, **options: Any) -> None:
    """Remove the files of model NAME that no channel needs."""
    from slimcast_server import publishing

    result = publishing.gc(**options)
    if as_json:
        return echo_json(result)
    verb = "Would remove" if result.dry_run else "Removed"
    click.echo(f"{verb} {len(result.removed)} files, {human_bytes(result.freed_bytes)}.")


@click.command()
@store_and_name
@click.option(
    "-o",
    "--output",
    required=True,
    metavar="FOLDER",
    help="The folder to copy into, such as one on a USB stick.",
)
@channel_option
@json_option
def export(as_json: bool, **options: Any) -> None:
    """Copy a channel's current releases into a folder that devices can update from offline."""
    from slimcast_server import publishing

    done = publishing.export(**options)
    if as_json:
        return echo_json(done)
    releases = " and ".join(release.title for release in done.releases)
    size = human_bytes(done.bytes)
    click.echo(printable(f"{done.folder} has {done.name}/{done.channel}: {releases}, {size}."))
