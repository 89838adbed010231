"""The commands that make keys, publish releases, and move and tidy a store's channels."""

from __future__ import annotations

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from slimcast_client.system import (
    echo_json,
    echo_table,
    human_bytes,
    json_option,
    printable,
    secrets_option,
)
from slimcast_codec.releases.records import (
    CANARIES_ONLY,
    DEFAULT_CHANNEL,
    Shipment,
    reach,
    short,
    title,
)

if TYPE_CHECKING:
    from slimcast_server.publishing import Listed, Published, Watched

Command = Callable[..., None]

NOTE_SHOWN = 100  # characters in a table; --json has all
WHEN = "%Y-%m-%d %H:%M UTC"

key_option = click.option(
    "--key",
    required=True,
    metavar="KEY",
    help="The private key to sign with: a .key file, or env:NAME.",
)
channel_option = click.option(
    "--channel", default=DEFAULT_CHANNEL, show_default=True, help="The channel to act on."
)
trust_option = click.option(
    "--trust",
    multiple=True,
    metavar="PUB",
    help="A colleague's public key, so that you can build on what it signed. May be repeated.",
)
plain_option = click.option(
    "--allow-plain",
    is_flag=True,
    help="Allow an unencrypted release of a model that has been encrypted.",
)


def store_and_name(command: Command) -> Command:
    return click.argument("store")(click.argument("name")(command))


def signing_options(command: Command) -> Command:
    return key_option(trust_option(json_option(command)))


def release_options(command: Command) -> Command:
    share = click.option(
        "--rollout",
        type=click.FloatRange(0, 100, min_open=True),
        metavar="PERCENT",
        help="Offer it to this percentage of the devices. The others keep the previous "
        "release.  [default: the channel's canaries, or 100 if it has none]",
    )
    meant = click.option(
        "--allow-interface-change",
        is_flag=True,
        help="Allow the inputs, outputs, classes, task, preprocessing or targets to differ from "
        "the previous release's.",
    )
    secrets = secrets_option(
        "A .secret file that decrypts earlier releases, to patch from or re-encrypt them."
    )
    encrypt = click.option(
        "--encrypt", metavar="FILE", help="Encrypt the release with this .secret file."
    )
    retired = click.option(
        "--allow-retired-secret",
        is_flag=True,
        help="Allow encryption with a secret that has been replaced.",
    )
    return share(meant(encrypt(secrets(plain_option(retired(signing_options(command)))))))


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
@click.argument("prefix")
@click.option("--secret", is_flag=True, help="Write PREFIX.secret instead, to encrypt releases.")
@json_option
def keygen(prefix: str, secret: bool, as_json: bool) -> None:
    """Write a private key for signing, PREFIX.key, and its public key for devices, PREFIX.pub."""
    from slimcast_server import publishing

    if secret:
        made = publishing.make_secret(prefix)
        rows = [("secret", made.id), ("for publishers and devices only", made.secret)]
        return echo_json(made) if as_json else echo_table(rows)
    pair = publishing.keygen(prefix)
    if as_json:
        echo_json(pair)
    else:
        echo_table([("key", pair.id), ("keep secret", pair.private), ("for devices", pair.public)])


@click.command()
@click.argument("store")
@click.option(
    "--root", required=True, metavar="KEY", help="The root key, which signs the list of keys."
)
@key_option
@click.option(
    "--allow",
    multiple=True,
    metavar="PUB",
    help="Another public key that may sign. May be repeated.",
)
@click.option(
    "--retire",
    multiple=True,
    metavar="PUB",
    help="Remove this key from the list, and sign its channels again with --key.",
)
@click.option(
    "--discard",
    is_flag=True,
    help="Empty the channels last signed by any other key, such as a stolen one.",
)
@json_option
def keys(as_json: bool, **options: Any) -> None:
    """Tell STORE's devices to trust --key and each --allow, and no other key."""
    from slimcast_server import publishing

    change = publishing.set_keys(**options)
    if as_json:
        return echo_json(change)
    echo_table(
        [
            *(("trusted", short(key)) for key in change.keys),
            *(("revoked", short(key)) for key in change.revoked),
            *(("signed again", channel) for channel in change.signed_again),
            *(("emptied", f"{channel}: publish to it again") for channel in change.emptied),
        ]
    )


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
@click.argument("devices", nargs=-1)
@channel_option
@click.option("--clear", is_flag=True, help="Remove all of the channel's canaries.")
@click.option("--key", metavar="KEY", help="The private key, which is needed to change the list.")
@trust_option
@json_option
def canaries(
    devices: tuple[str, ...], clear: bool, key: str | None, trust: Any, as_json: bool, **place: Any
) -> None:
    """Set or list the canaries: the devices that get each of a channel's releases first.

    DEVICES are device ids, and they replace the whole list. Without any, the list is printed.
    """
    from slimcast_server import publishing

    ids = " ".join(devices).replace(",", " ").split()
    if devices and (clear or not ids):
        raise click.UsageError("Give either the devices' ids, or --clear.")
    if not (ids or clear):
        group = publishing.canaries(**place)
    elif key:
        group = publishing.set_canaries(devices=ids, key=key, trust=trust, **place)
    else:
        raise click.UsageError("Changing the canaries needs --key.")
    if as_json:
        return echo_json(group)
    count = len(group.devices) + group.unheard
    noun = "canary" if count == 1 else "canaries"
    click.echo(f"{group.name}/{group.channel} has {count} {noun}.")
    for device in group.devices:
        click.echo(f"  {device}")
    if group.unheard:
        click.echo(f"  {group.unheard} with no report here; `slimcast fleet` shows the ids in use.")


def percentages(text: str) -> tuple[float, ...]:
    return tuple(map(float, text.replace(",", " ").replace("%", " ").split()))


@click.command()
@store_and_name
@click.argument("percent", type=click.FloatRange(0, 100), required=False)
@channel_option
@click.option(
    "--watch",
    is_flag=True,
    help="Widen the rollout while devices report healthy, and withdraw it if they do not.",
)
@click.option(
    "--steps",
    type=percentages,
    metavar="P,P,...",
    help="The percentages to widen to, in turn.  [default: 10,25,50,100]",
)
@click.option(
    "--min-healthy",
    type=float,
    metavar="PERCENT",
    help="Widen once this percentage of the step's devices is healthy.  [default: 90]",
)
@click.option(
    "--max-failed",
    type=float,
    metavar="PERCENT",
    help="Withdraw if more than this percentage of the step's devices fail.  [default: 5]",
)
@click.option(
    "--min-devices", type=int, help="The number of healthy devices that a step needs.  [default: 1]"
)
@click.option(
    "--soak",
    type=float,
    metavar="SECONDS",
    help="How long a device must run the release to count as healthy.  [default: 300]",
)
@click.option(
    "--max-slowdown",
    type=float,
    metavar="FACTOR",
    help="Withdraw if inference takes over this many times as long as before.  [default: 1.5]",
)
@click.option(
    "--min-answers",
    type=float,
    metavar="PERCENT",
    help="Withdraw if the answers per call, such as boxes, fall below this percentage of what "
    "they were. 0 turns the check off.  [default: 25]",
)
@click.option(
    "--max-errors",
    type=float,
    metavar="PERCENT",
    help="Withdraw if the share of calls that fail rises by over this many points.  [default: 2]",
)
@click.option(
    "--min-calls",
    type=int,
    help="The calls that a device must make before its latency, errors and answers "
    "count.  [default: 20]",
)
@click.option(
    "--ignore-figures",
    is_flag=True,
    default=None,
    help="Ignore latency, errors and answers, and judge only whether the updates succeeded.",
)
@click.option(
    "--interval",
    type=float,
    metavar="SECONDS",
    help="How often to read the reports.  [default: 30]",
)
@click.option(
    "--timeout",
    type=float,
    metavar="SECONDS",
    help="Stop watching after this long, and leave the rollout where it is.",
)
@signing_options
def rollout(percent: float | None, watch: bool, as_json: bool, **options: Any) -> None:
    """Move a rollout to PERCENT of the devices: 100 completes it and 0 withdraws it.

    With --watch, the devices' reports decide whether to widen or withdraw it, and the exit code
    is 1 unless it passes every step.
    """
    from slimcast_server import publishing

    place = {name: options.pop(name) for name in ("store", "name", "channel", "key", "trust")}
    given = {name: value for name, value in options.items() if value is not None}
    if watch == (percent is not None) or (not watch and given):
        raise click.UsageError("Give either PERCENT, or --watch with its options.")
    if percent is not None:
        return echo_channel(publishing.rollout(percent=percent, **place), as_json)
    watched = publishing.watch(**place, **watch_keywords(given))
    echo_json(watched) if as_json else echo_watched(watched)
    if watched.outcome in ("withdrawn", "waiting"):
        raise click.exceptions.Exit(1)


def watch_keywords(options: dict[str, Any]) -> dict[str, Any]:
    from slimcast_server.publishing import Policy

    pace: dict[str, Any] = {
        name: options.pop(name) for name in ("interval", "timeout") if name in options
    }
    return {"policy": Policy(**options), **pace}


def echo_watched(watched: Watched) -> None:
    ending = {
        "complete": "is on offer to every device",
        "withdrawn": "has been withdrawn",
        "paused": f"has passed the last step, and stays at {reach(watched.percent)}",
        "waiting": f"is still at {reach(watched.percent)}",
    }[watched.outcome]
    release = f"{title(watched.release, watched.label)} of {watched.name}/{watched.channel}"
    tally = f" Last seen: {watched.tally}." if watched.tally else ""
    click.echo(printable(f"Release {release} {ending}.{tally}"))
    if cause := watched.cause or (watched.tally and watched.tally.cause):
        click.echo(printable(f"  {cause}"))
    for each in watched.findings:
        if each.state in ("well", "waiting") and watched.outcome != "withdrawn":
            click.echo(printable(f"  {each.state.capitalize()}, {each}."))
    for text in watched.unchecked:
        click.echo(printable(f"  Not checked, {text}."))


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


COMMANDS = [keygen, keys, publish, promote, rollout, canaries, rollback, releases, gc, export]
