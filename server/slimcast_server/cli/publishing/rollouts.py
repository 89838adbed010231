"""`canaries` and `rollout`, which decide who gets a release first."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from slimcast_client.system import (
    echo_json,
    json_option,
    printable,
)
from slimcast_codec.releases.records import (
    reach,
    title,
)
from slimcast_server.cli.publishing.options import (
    channel_option,
    signing_options,
    store_and_name,
    trust_option,
)
from slimcast_server.cli.publishing.releases import echo_channel

if TYPE_CHECKING:
    from slimcast_server.publishing import Watched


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
