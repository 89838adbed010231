"""`pull` and `release`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from slimcast_client.system import (
    echo_json,
    force_option,
    human_bytes,
    json_option,
    printable,
    secrets_option,
)
from slimcast_codec.releases.records import title
from slimcast_server.cli.model_options import PATH
from slimcast_server.cli.progress import progress_bar
from slimcast_server.cli.publishing.options import store_and_name
from slimcast_server.cli.publishing.releases import echo_channel, tidy_if_stopped
from slimcast_server.cli.publishing.rollouts import echo_watched

if TYPE_CHECKING:
    from slimcast_server.releasing import Released


@click.command()
@store_and_name
@click.option(
    "--trust",
    multiple=True,
    required=True,
    metavar="PUB",
    help="A publisher's public key. May be repeated.",
)
@click.option("-o", "--output", type=PATH, required=True, help="The .slim file to write.")
@click.option(
    "--channel", help="The channel to fetch from.  [default: stable, or any channel with --label]"
)
@click.option("--label", help="Fetch the release with this label or id instead of the live one.")
@secrets_option("A .secret file that decrypts the release.")
@force_option
@json_option
@tidy_if_stopped()
def pull(as_json: bool, **options: Any) -> None:
    """Download and verify the live release of model NAME, as the file that was published."""
    from slimcast_server import publishing

    pulled = publishing.pull(**options)
    if as_json:
        return echo_json(pulled)
    release = f"{title(pulled.release, pulled.label)} of {pulled.name}/{pulled.channel}"
    click.echo(printable(f"Wrote {pulled.path}: release {release}, {human_bytes(pulled.bytes)}."))


@click.command()
@click.argument("file", type=PATH)
@click.option("--label", required=True, help="Your version for this release, such as 1.4.2.")
@click.option(
    "--note", metavar="TEXT", help="A note on the release. It is signed, but not encrypted."
)
@click.option(
    "--dry-run",
    is_flag=True,
    help="Pack and check, but do not publish. A later run uses the same package.",
)
@click.option(
    "--reviewed",
    metavar="ID",
    help="Publish only if the release has this id, which a dry run printed.",
)
@json_option
@tidy_if_stopped()
def release(file: Path, as_json: bool, **options: Any) -> None:
    """Pack, check, publish and watch a release, as FILE describes.

    FILE is a slimcast.toml. Nothing is published unless every accuracy check passes. If the
    command is interrupted, run it again.
    """
    from slimcast_server import releasing
    from slimcast_server.cli.release_file import read_plan

    echo, plan = echo_json if as_json else _echo_released, read_plan(file)
    try:
        with progress_bar() as progress:
            released = releasing.release(plan, **options, progress=progress)
    except releasing.GateError as error:
        echo_json(error.released) if as_json else _echo_verdicts(error.released)
        raise
    echo(released)
    if released.watched and released.watched.outcome in ("withdrawn", "waiting"):
        raise click.exceptions.Exit(1)


def _echo_verdicts(released: Released) -> None:
    for each in released.verdicts:
        click.echo(printable(f"{'Passed' if each.passed else 'FAILED'}. {each}."))


def _echo_released(released: Released) -> None:
    _echo_verdicts(released)
    name = f"Release {title(released.release, released.label)}"
    if released.already_published:
        click.echo(printable(f"{name} has already been published to {released.channel}."))
    else:
        state = "is published" if released.published else "has passed, and is not published yet"
        click.echo(printable(f"{name} {state}. It and its reports are in {released.folder}."))
    if released.published:
        echo_channel(released.published, as_json=False)
    if released.watched:
        echo_watched(released.watched)


COMMANDS = [pull, release]
