"""`fleet`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING

import click
from msgspec import structs

from slimcast_client.system import (
    echo_json,
    echo_table,
    force_option,
    human_bytes,
    human_milliseconds,
    human_seconds,
    json_option,
    printable,
    prometheus_option,
    secrets_option,
)
from slimcast_codec.releases.records import MAX_LABEL, short, title
from slimcast_server.cli.publishing.releases import WHEN
from slimcast_server.errors import some_of

if TYPE_CHECKING:
    from slimcast_server.publishing import Checked, Cohort, Fleet, Sighting

NAMED_PER_PROBLEM = 5
PROBLEMS_SHOWN = 20
FIGURES = ("p50 ms", "p99 ms", "answers", "score")
CHECKS = ("checked on frames", "devices", "refused", "unchecked", "agreement", "objects kept")

_printable = lru_cache(printable)  # most devices say the same


@click.command()
@click.argument("store")
@click.argument("name", required=False)
@click.option("--devices", "each", is_flag=True, help="List every device, not only the totals.")
@click.option("-o", "--output", metavar="PAGE.html", help="Also write an HTML page with plots.")
@force_option
@secrets_option("A .secret file, to show an encrypted model's errors and variants.")
@json_option
@prometheus_option
def fleet(
    store: str,
    name: str | None,
    each: bool,
    output: str | None,
    force: bool,
    secrets: tuple[str, ...],
    as_json: bool,
    prometheus: bool,
) -> None:
    """Show who runs what, what has failed, the savings, and each release's latency and answers.

    With no NAME, show every model.
    """
    from slimcast_server import publishing

    if prometheus and (as_json or output):
        raise click.UsageError("--prometheus prints metrics alone; leave out --json and -o.")
    if name is None:
        models = publishing.fleets(store, secrets=secrets)
    else:
        models = [publishing.fleet(store, name, secrets=secrets)]
    if output:
        from slimcast_server.reporting import fleet_page

        fleet_page(models, output, force=force)
    if prometheus:
        return click.echo(publishing.fleet_metrics(models).encode(), nl=False)
    if as_json:
        brief = [replace(m, devices=tuple(map(_brief, m.devices))) for m in models]
        return echo_json({"models": brief} if name is None else brief[0])
    if not models:
        click.echo("This store has no models and no reports; check the address.")
    for place, found in enumerate(models):
        if name is None:
            click.echo(f"\n== {found.name} ==" if place else f"== {found.name} ==")
        _echo_fleet(found, each)
    if output:
        click.echo(f"\nWrote {printable(output)}.")


def _brief(sighting: Sighting) -> Sighting:
    """Leave out the raw histograms, which would be nine tenths of the JSON."""
    if not (report := sighting.report):
        return sighting
    both = (report.figures, report.previous_figures)
    now, before = (each and structs.replace(each, parts={}) for each in both)
    return replace(sighting, report=structs.replace(report, figures=now, previous_figures=before))


def _echo_fleet(found: Fleet, each: bool) -> None:
    if not found.devices:
        return click.echo(
            f"No device has reported on {found.name}; set `report = true` for the agents."
        )
    _echo_savings(found)
    if found.comparisons:
        echo_table([("channel", "target", "release", "devices", *FIGURES), *_cohorts(found)])
        click.echo()
    if found.frame_checks:
        echo_table([("channel", "target", *CHECKS), *map(_checked, found.frame_checks)])
        click.echo()
    columns: tuple[str, ...] = ("channel", "release", "label", "state", "runtime", "client")
    varied = any(sighting.report and sighting.report.target for sighting in found.devices)
    columns += ("target", "variant") if varied else ()
    if each or len(found.devices) <= PROBLEMS_SHOWN:
        shown = slice(None if found.comparisons else 0)
        rows = [
            (s.device, *_kind(s, varied), *_figures(s)[shown], f"{s.last_contact:{WHEN}}")
            for s in found.devices
        ]
        echo_table([("device", *columns, *FIGURES[shown], "last contact"), *rows])
    else:
        heading = ("devices", *columns, "last contact, oldest", "newest")
        echo_table([heading, *_totals(found, varied)])
    _echo_problems(found, each)


def _echo_savings(found: Fleet) -> None:
    click.echo(f"{len(found.devices):,} devices, {human_bytes(found.saved_bytes)} saved")
    if latest := found.latest_updates:
        fetched, onnx = map(human_bytes, (latest.fetched_bytes, latest.onnx_bytes))
        text = f"The latest updates fetched {fetched} in place of {onnx}"
        if (seconds := latest.saved_seconds) is not None:
            verb = "lost" if seconds < 0 else "saved"
            text += f", and {verb} about {human_seconds(abs(seconds))}"
        click.echo(f"{text}.")
    if found.doubted:
        named = some_of(found.doubted, NAMED_PER_PROBLEM)
        click.echo(f"The totals leave out {named}, whose sizes are far beyond the others'.")
    click.echo()


def _cohorts(found: Fleet) -> Iterator[tuple[object, ...]]:
    for each in found.comparisons:
        target = f"{each.target}, {each.part}" if each.part else each.target
        for cohort in filter(None, (each.this, each.last)):
            release = title(cohort.release, cohort.label)
            yield each.channel, target, release, f"{cohort.devices:,}", *_figures(cohort)


def _checked(each: Checked) -> tuple[object, ...]:
    counts = (f"{count:,}" for count in (each.devices, each.refused, each.unchecked))
    shares = ("-" if share is None else f"{share:.1%}" for share in (each.agreement, each.kept))
    return each.channel, each.target, title(each.release, each.label), *counts, *shares


def _figures(of: Sighting | Cohort) -> tuple[str, ...]:
    times = (human_milliseconds(ms) if ms else "-" for ms in (of.latency_p50_ms, of.latency_p99_ms))
    answers = ("-" if n is None else f"{n:.3g}" for n in (of.answers_per_call, of.mean_score))
    return (*times, *answers)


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
    channel, release, *rest = (_printable(field or "-")[:24] for field in fields)
    return (channel, release, _printable(sighting.label or "-")[:MAX_LABEL], *rest)


def _totals(found: Fleet, varied: bool) -> list[tuple[object, ...]]:
    groups = defaultdict(list)
    for sighting in found.devices:
        groups[_kind(sighting, varied)].append(sighting.last_contact)
    return [
        (f"{len(times):,}", *kind, f"{min(times):{WHEN}}", f"{max(times):{WHEN}}")
        for kind, times in sorted(groups.items(), key=lambda group: -len(group[1]))
    ]


def _echo_problems(found: Fleet, everything: bool) -> None:
    commonest = found.problems
    for problem, names in commonest if everything else commonest[:PROBLEMS_SHOWN]:
        named = some_of(names, len(names) if everything else NAMED_PER_PROBLEM)
        click.echo(f"\n{named}:\n  {printable(problem)}")
    if not everything and len(commonest) > PROBLEMS_SHOWN:
        click.echo(f"\n--devices shows {len(commonest) - PROBLEMS_SHOWN:,} more causes.")


COMMANDS = [fleet]
