"""The commands that change and list a channel's releases."""

from __future__ import annotations

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from slimcast_client.system import (
    echo_json,
    echo_table,
    human_bytes,
    json_option,
)
from slimcast_codec.releases.records import (
    CANARIES_ONLY,
    DEFAULT_CHANNEL,
    Shipment,
    reach,
    short,
)
from slimcast_server.cli.publishing.options import (
    channel_option,
    plain_option,
    release_options,
    signing_options,
    store_and_name,
)

if TYPE_CHECKING:
    from slimcast_server.publishing import Listed, Published

NOTE_SHOWN = 100  # characters in a table; --json has all
WHEN = "%Y-%m-%d %H:%M UTC"


@contextmanager
def tidy_if_stopped() -> Iterator[None]:
    """Unwind on SIGTERM, which cancels a CI job, so that no lease or decrypted copy is left."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


@click.command()
@click.argument("package", type=click.Path(dir_okay=False))
@store_and_name
@channel_option
@click.option(
    "--label",
    help="Your version for this release, such as 1.4.2. It cannot be used again for a "
    "different package.",
)
@click.option(
    "--note", metavar="TEXT", help="A note on the release. It is signed, but not encrypted."
)
@click.option(
    "--allow-finding-less",
    is_flag=True,
    help="Tell devices that check releases with --frames that this one finds far fewer objects "
    "on purpose.",
)
@release_options
@tidy_if_stopped()
def publish(as_json: bool, **options: Any) -> None:
    """Sign PACKAGE, or a bundle, and release it to STORE as model NAME.

    STORE is a folder or s3://bucket/prefix.
    """
    from slimcast_server import publishing

    echo_channel(publishing.publish(**options), as_json)


@click.command()
@store_and_name
@click.option("--from", "source", metavar="CHANNEL", help="Take this channel's release.")
@click.option(
    "--label",
    help="Take the release with this label or id, from any channel unless you give --from.",
)
@click.option(
    "--to",
    "channel",
    default=DEFAULT_CHANNEL,
    show_default=True,
    metavar="CHANNEL",
    help="The channel to publish to.",
)
@release_options
@tidy_if_stopped()
def promote(as_json: bool, **options: Any) -> None:
    """Publish one channel's release to another."""
    from slimcast_server import publishing

    if options["source"] is None and options["label"] is None:
        raise click.UsageError("Say which release, with --from CHANNEL or --label LABEL.")
    echo_channel(publishing.promote(**options), as_json)


@click.command()
@store_and_name
@channel_option
@click.option(
    "--to",
    metavar="LABEL",
    help="Go back to this label or id, and withdraw every release after it.",
)
@plain_option
@signing_options
def rollback(as_json: bool, **options: Any) -> None:
    """Withdraw a channel's newest release, so that its devices return to the one before."""
    from slimcast_server import publishing

    echo_channel(publishing.rollback(**options), as_json)


def echo_channel(channel: Published, as_json: bool) -> None:
    if as_json:
        return echo_json(channel)
    unchanged = "" if channel.changed else " (no change)"
    click.echo(f"{channel.name}/{channel.channel} is at sequence {channel.sequence}{unchanged}.")
    share = channel.candidate.percent if channel.candidate else 0
    offers = (
        (channel.candidate and channel.candidate.release, share),
        (channel.stable, 100 - share),
    )
    echo_table(
        (
            f"  {reach(percent)}",
            release.title,
            human_bytes(release.package.size),
            _form(release.shipment) if release.shipment else "",
            _patches(release.patch_bytes),
        )
        for release, percent in offers
        if release
    )
    if channel.canaries and share > CANARIES_ONLY:
        click.echo("The rollout also includes the channel's canaries.")


def _form(stored: Shipment | Listed) -> str:
    variants = f"for {','.join(stored.targets)}" if stored.targets else "variants"
    forms = {
        "bundle": stored.bundle,
        variants: stored.varied,
        f"secret {stored.secret}": stored.secret,
    }
    return ", ".join(form for form, applies in forms.items() if applies)


def _patches(sizes: dict[str, int]) -> str:
    return ", ".join(f"{human_bytes(size)} from {short(base)}" for base, size in sizes.items())


@click.command()
@store_and_name
@click.option("--channel", help="List only this channel.")
@json_option
def releases(as_json: bool, **options: Any) -> None:
    """List the releases of each channel, newest first."""
    from slimcast_server import publishing

    listing = publishing.releases(**options)
    if as_json:
        return echo_json({"releases": listing})
    rows = [
        (
            each.channel,
            short(each.release),
            each.label or "-",
            f"{each.role} {reach(each.percent)}" if each.percent else each.role,
            f"{each.published:{WHEN}}",
            human_bytes(each.package_bytes) if each.stored else "removed",
            _form(each) or "plain",
            _patches(each.patch_bytes) if each.stored else "",
            _shortened(each.note or ""),
        )
        for each in listing
    ]
    heading = (
        "channel",
        "release",
        "label",
        "role",
        "published",
        "size",
        "form",
        "patches",
        "note",
    )
    echo_table([heading, *rows])


def _shortened(note: str) -> str:
    return note if len(note) <= NOTE_SHOWN else f"{note[:NOTE_SHOWN]}..."
