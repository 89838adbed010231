"""`keygen`, `keys`, `publish`, `promote`, `rollout`, `rollback`, `releases`, `gc` and `fleet`."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from slimcast_client.terminal import echo_json, echo_table, human_bytes, json_option, printable
from slimcast_codec.records import DEFAULT_CHANNEL, short

if TYPE_CHECKING:
    from slimcast_server.publishing import Fleet, Published, Sighting

Command = Callable[..., None]

NAMED_PER_PROBLEM = 5
PROBLEMS_SHOWN = 20
WHEN = "%Y-%m-%d %H:%M UTC"

key_option = click.option("--key", required=True, metavar="KEY", help="The key to sign with.")
channel_option = click.option("--channel", default=DEFAULT_CHANNEL, show_default=True)


def store_and_name(command: Command) -> Command:
    return click.argument("store")(click.argument("name")(command))


def signing_options(command: Command) -> Command:
    trust = click.option(
        "--trust", multiple=True, metavar="PUB", help="A colleague's key, whose records you accept."
    )
    return key_option(trust(json_option(command)))


def release_options(command: Command) -> Command:
    share = click.option(
        "--rollout",
        type=click.FloatRange(0, 100, min_open=True),
        default=100,
        metavar="PERCENT",
        help="Give it to this share of the devices; the others keep the release before.",
    )
    meant = click.option(
        "--allow-interface-change",
        is_flag=True,
        help="Accept other inputs, outputs, class names, task or preprocessing than the channel's.",
    )
    return share(meant(signing_options(command)))


@click.command()
@click.argument("prefix")
@json_option
def keygen(prefix: str, as_json: bool) -> None:
    """Write a signing key, PREFIX.key, and its public half for devices, PREFIX.pub."""
    from slimcast_server import publishing

    pair = publishing.keygen(prefix)
    if as_json:
        echo_json(pair)
    else:
        echo_table([("key", pair.id), ("keep secret", pair.private), ("for devices", pair.public)])


@click.command()
@click.argument("store")
@click.option("--root", required=True, metavar="KEY", help="The offline key that signs the list.")
@key_option
@click.option("--allow", multiple=True, metavar="PUB", help="Another key for the list.")
@click.option("--retire", multiple=True, metavar="PUB", help="Drop a key but keep what it signed.")
@click.option("--discard", is_flag=True, help="Empty the channels that any other key signed.")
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
@release_options
def publish(as_json: bool, **options: Any) -> None:
    """Sign PACKAGE and release it as model NAME, to a folder or to s3://bucket/prefix."""
    from slimcast_server import publishing

    _echo_channel(publishing.publish(**options), as_json)


@click.command()
@store_and_name
@click.option("--from", "source", required=True, metavar="CHANNEL")
@click.option("--to", "channel", default=DEFAULT_CHANNEL, show_default=True, metavar="CHANNEL")
@release_options
def promote(as_json: bool, **options: Any) -> None:
    """Publish one channel's release to another."""
    from slimcast_server import publishing

    _echo_channel(publishing.promote(**options), as_json)


@click.command()
@store_and_name
@click.argument("percent", type=click.FloatRange(0, 100))
@channel_option
@signing_options
def rollout(as_json: bool, **options: Any) -> None:
    """Move a rollout to PERCENT of the devices: 100 completes it and 0 withdraws it."""
    from slimcast_server import publishing

    _echo_channel(publishing.rollout(**options), as_json)


@click.command()
@store_and_name
@channel_option
@signing_options
def rollback(as_json: bool, **options: Any) -> None:
    """Withdraw a channel's newest release, so that its devices return to the one before."""
    from slimcast_server import publishing

    _echo_channel(publishing.rollback(**options), as_json)


def _echo_channel(channel: Published, as_json: bool) -> None:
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
            f"  {percent:g}%",
            short(release.id),
            human_bytes(release.package.size),
            _patches({patch.base: patch.blob.size for patch in release.patches}),
        )
        for release, percent in offers
        if release
    )


def _patches(sizes: dict[str, int]) -> str:
    return ", ".join(f"{human_bytes(size)} from {short(base)}" for base, size in sizes.items())


@click.command()
@store_and_name
@click.option("--channel", help="Only this channel.")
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
            f"{each.role} {each.percent:g}%" if each.percent else each.role,
            f"{each.published:{WHEN}}",
            human_bytes(each.package_bytes) if each.stored else "removed",
            _patches(each.patch_bytes) if each.stored else "",
        )
        for each in listing
    ]
    echo_table([("channel", "release", "role", "published", "size", "patches"), *rows])


@click.command()
@store_and_name
@click.option(
    "--keep",
    type=click.IntRange(0),
    default=5,
    show_default=True,
    help="Earlier releases to keep for each channel.",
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
@click.option("--devices", "each", is_flag=True, help="List every device, not only the totals.")
@json_option
def fleet(store: str, name: str, each: bool, as_json: bool) -> None:
    """Show who runs what, what has failed, the bytes saved and the last contact."""
    from slimcast_server import publishing

    found = publishing.fleet(store, name)
    if as_json:
        return echo_json(found)
    if not found.devices:
        return click.echo(f"No device has reported on {name}; set `report = true` for the agents.")
    click.echo(f"{len(found.devices):,} devices, {human_bytes(found.saved_bytes)} saved\n")
    columns = ("channel", "release", "state", "runtime", "client")
    if each or len(found.devices) <= PROBLEMS_SHOWN:
        rows = [(s.device, *_kind(s), f"{s.last_contact:{WHEN}}") for s in found.devices]
        echo_table([("device", *columns, "last contact"), *rows])
    else:
        echo_table([("devices", *columns, "last contact, oldest", "newest"), *_totals(found)])
    _echo_problems(found, each)


def _kind(sighting: Sighting) -> tuple[str, ...]:
    """Cut short, since one device's long text would otherwise widen every row."""
    report = sighting.report
    if report is None:
        return ("-", "-", "unreadable", "-", "-")
    fields = (
        report.channel,
        short(report.release or ""),
        report.standing,
        report.runtime,
        report.client,
    )
    return tuple(printable(field or "-")[:24] for field in fields)


def _totals(found: Fleet) -> list[tuple[object, ...]]:
    groups = defaultdict(list)
    for sighting in found.devices:
        groups[_kind(sighting)].append(sighting.last_contact)
    return [
        (f"{len(times):,}", *kind, f"{min(times):{WHEN}}", f"{max(times):{WHEN}}")
        for kind, times in sorted(groups.items(), key=lambda group: -len(group[1]))
    ]


def _echo_problems(found: Fleet, everything: bool) -> None:
    counts = Counter(sighting.problem for sighting in found.devices if sighting.problem)
    devices = defaultdict(list)
    for sighting in found.devices:
        devices[sighting.problem].append(sighting.device)
    for problem, count in counts.most_common(None if everything else PROBLEMS_SHOWN):
        named = devices[problem] if everything else devices[problem][:NAMED_PER_PROBLEM]
        more = f" and {count - len(named):,} more" if count > len(named) else ""
        click.echo(f"\n{', '.join(named)}{more}:\n  {printable(problem)}")
    if not everything and len(counts) > PROBLEMS_SHOWN:
        click.echo(f"\n--devices shows {len(counts) - PROBLEMS_SHOWN:,} more causes.")


COMMANDS = [keygen, keys, publish, promote, rollout, rollback, releases, gc, fleet]
