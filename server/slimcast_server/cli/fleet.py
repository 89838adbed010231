"""`fleet`."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING

import click

from slimcast_client.system import (
    echo_json,
    echo_table,
    human_bytes,
    json_option,
    printable,
    secrets_option,
)
from slimcast_codec.releases.records import MAX_LABEL, short
from slimcast_server.cli.publishing import WHEN
from slimcast_server.errors import some_of

if TYPE_CHECKING:
    from slimcast_server.publishing import Fleet, Sighting

NAMED_PER_PROBLEM = 5
PROBLEMS_SHOWN = 20


@click.command()
@click.argument("store")
@click.argument("name", required=False)
@click.option("--devices", "each", is_flag=True, help="List every device, not only the totals.")
@secrets_option("Opens the errors and variants of an encrypted model.")
@json_option
def fleet(
    store: str, name: str | None, each: bool, secrets: tuple[str, ...], as_json: bool
) -> None:
    """Show who runs what, what has failed, the bytes saved and the last contact.

    With no NAME, show every model.
    """
    from slimcast_server import publishing

    if name is not None:
        found = publishing.fleet(store, name, secrets=secrets)
        return echo_json(found) if as_json else _echo_fleet(found, each)
    models = publishing.fleets(store, secrets=secrets)
    if as_json:
        return echo_json({"models": models})
    if not models:
        click.echo("This store has no models and no reports; check the address.")
    for place, found in enumerate(models):
        click.echo(f"\n== {found.name} ==" if place else f"== {found.name} ==")
        _echo_fleet(found, each)


def _echo_fleet(found: Fleet, each: bool) -> None:
    if not found.devices:
        return click.echo(
            f"No device has reported on {found.name}; set `report = true` for the agents."
        )
    click.echo(f"{len(found.devices):,} devices, {human_bytes(found.saved_bytes)} saved\n")
    columns: tuple[str, ...] = ("channel", "release", "label", "state", "runtime", "client")
    varied = any(sighting.report and sighting.report.target for sighting in found.devices)
    columns += ("target", "variant") if varied else ()
    if each or len(found.devices) <= PROBLEMS_SHOWN:
        rows = [(s.device, *_kind(s, varied), f"{s.last_contact:{WHEN}}") for s in found.devices]
        echo_table([("device", *columns, "last contact"), *rows])
    else:
        heading = ("devices", *columns, "last contact, oldest", "newest")
        echo_table([heading, *_totals(found, varied)])
    _echo_problems(found, each)


def _kind(sighting: Sighting, varied: bool) -> tuple[str, ...]:
    """Cut short, since one device's long text would otherwise widen every row."""
    report = sighting.report
    if report is None:
        return ("-", "-", "-", "unreadable", "-", "-", *(("-", "-") if varied else ()))
    variant = sighting.variant or ("encrypted" if report.encrypted_variant else None)
    fields = (
        report.channel,
        short(report.release or ""),
        report.standing,
        report.runtime,
        report.client,
        *((report.target, variant) if varied else ()),
    )
    channel, release, *rest = (printable(field or "-")[:24] for field in fields)
    return (channel, release, printable(sighting.label or "-")[:MAX_LABEL], *rest)


def _totals(found: Fleet, varied: bool) -> list[tuple[object, ...]]:
    groups = defaultdict(list)
    for sighting in found.devices:
        groups[_kind(sighting, varied)].append(sighting.last_contact)
    return [
        (f"{len(times):,}", *kind, f"{min(times):{WHEN}}", f"{max(times):{WHEN}}")
        for kind, times in sorted(groups.items(), key=lambda group: -len(group[1]))
    ]


def _echo_problems(found: Fleet, everything: bool) -> None:
    devices = defaultdict(list)
    for sighting in found.devices:
        if sighting.problem:
            devices[sighting.problem].append(sighting.device)
    commonest = sorted(devices.items(), key=lambda each: -len(each[1]))
    for problem, names in commonest if everything else commonest[:PROBLEMS_SHOWN]:
        named = some_of(names, len(names) if everything else NAMED_PER_PROBLEM)
        click.echo(f"\n{named}:\n  {printable(problem)}")
    if not everything and len(devices) > PROBLEMS_SHOWN:
        click.echo(f"\n--devices shows {len(devices) - PROBLEMS_SHOWN:,} more causes.")


COMMANDS = [fleet]
