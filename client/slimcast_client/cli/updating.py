"""`update`, `path`, `status`, `rollback` and `agent`."""

from __future__ import annotations

import shlex
import signal
import sys
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Iterator, Optional

import click

from slimcast_client.device import Device, Status
from slimcast_client.runtimes import RUNTIME_NAMES
from slimcast_client.stores import Link
from slimcast_client.system.terminal import (
    Command,
    echo_json,
    echo_table,
    human_bytes,
    human_milliseconds,
    human_seconds,
    json_option,
    printable,
    prometheus_option,
    secrets_option,
)
from slimcast_client.usage import Figures, Tally
from slimcast_codec.releases.records import DEFAULT_CHANNEL, title

if TYPE_CHECKING:
    from slimcast_client.install.updater import Update

dir_option = click.option(
    "--dir",
    "directory",
    required=True,
    envvar="SLIMCAST_DIR",
    show_envvar=True,
    type=click.Path(file_okay=False, path_type=Path),
    help="The device's folder of models.",
)


def _seconds(flag: str, default: float, text: str) -> Callable[[Command], Command]:
    return click.option(
        flag, default=float(default), show_default=True, metavar="SECONDS", help=text
    )


@click.command()
@click.argument("store")
@click.argument("name")
@click.option(
    "--trust",
    multiple=True,
    metavar="PUB",
    help="A public key whose releases this device accepts. May be repeated.",
)
@click.option(
    "--root",
    multiple=True,
    metavar="PUB",
    help="The public root key. Once it has signed a list of keys, that list replaces --trust.",
)
@secrets_option("A .secret file that decrypts releases.")
@dir_option
@click.option(
    "--channel",
    help=f"The channel to follow. Later updates remember it.  [default: {DEFAULT_CHANNEL}]",
)
@click.option(
    "--runtime",
    type=click.Choice(RUNTIME_NAMES),
    default="auto",
    show_default=True,
    help="The runtime to prepare the model for; auto takes the fastest that works.",
)
@click.option(
    "--target",
    metavar="TARGET,...",
    help="Which variant of a release to take, such as jetpack5 or cpu. Later updates remember "
    "it.  [default: auto, which goes by the hardware]",
)
@click.option(
    "--device-id",
    help="The id that decides whether a rollout includes this device. Later updates remember "
    "it.  [default: the hardware's serial number]",
)
@click.option(
    "--frames",
    metavar="FOLDER",
    help="Run a new release on these images or videos first, and refuse it if it is broken.",
)
@click.option(
    "--health",
    type=shlex.split,
    metavar="COMMAND",
    help="Run this command once a new release is in service, and roll back if it fails.",
)
@_seconds("--health-timeout", 300, "The time limit for the health command.")
@click.option(
    "--on-switch",
    type=shlex.split,
    metavar="COMMAND",
    help="Run this command after every switch of release, rollback and repair. Later updates "
    "remember it, until you give ''.",
)
@_seconds("--on-switch-timeout", 300, "The time limit for the on-switch command.")
@click.option(
    "--ca", metavar="PEM", help="The certificate of the store's private certificate authority."
)
@click.option("--client-cert", metavar="PEM", help="This device's TLS certificate.")
@click.option(
    "--client-key",
    metavar="PEM",
    help="The private key of --client-cert, if it is in a separate file.",
)
@click.option(
    "--max-rate",
    type=click.FloatRange(1),
    metavar="BYTES",
    help="Limit the download to this many bytes a second.",
)
@_seconds("--stall", Link.stall, "Reconnect when no bytes have arrived for this long.")
@_seconds("--patience", Link.patience, "Give up when retries have made no progress for this long.")
@click.option(
    "--retry",
    is_flag=True,
    help="Try again a release that failed or was rolled back on this device.",
)
@json_option
def update(
    directory: Path,
    health: Optional[list[str]],
    health_timeout: float,
    on_switch: Optional[list[str]],
    on_switch_timeout: float,
    as_json: bool,
    **options: Any,
) -> None:
    """Fetch, verify and activate the release of model NAME that STORE offers this device.

    STORE is a folder, s3://bucket/prefix or an HTTP(S) address. Headers for a private CDN go in
    SLIMCAST_HEADERS, with one "Name: value" on each line.
    """
    from slimcast_client.install.health import HealthCheck
    from slimcast_client.install.on_switch import OnSwitch

    if not options["trust"] and not options["root"]:
        raise click.UsageError("Give the publisher's public key with --trust.")
    link = {field.name: options.pop(field.name) for field in fields(Link) if field.name in options}
    with _progress_bar() as progress:
        result = Device(directory).update(
            health=None if health is None else HealthCheck(health, health_timeout),
            on_switch=None if on_switch is None else OnSwitch(on_switch, on_switch_timeout),
            link=Link(**link),
            progress=progress,
            **options,
        )
    if as_json:
        echo_json(result)
    else:
        click.echo(printable(_summary(result)))
        if result.frame_check:
            click.echo(printable(f"The check on frames: {result.frame_check}."))


def _summary(update: Update) -> str:
    variant = f" for {update.variant}" if update.variant else ""
    active = f"release {title(update.release or '', update.label)}{variant} on {update.runtime}"
    if update.outcome == "installed":
        source = "a patch" if update.patched else "the package"
        fetched = f"{human_bytes(update.downloaded_bytes)} of {source}"
        fetched = fetched if update.downloaded_bytes else "nothing"
        return f"{update.name} is now {active} (fetched {fetched})."
    if update.outcome == "current":
        return f"{update.name} is up to date: {active}."
    return f"{update.name} was rolled back here, and stays at {active}; --retry undoes that."


@contextmanager
def _progress_bar() -> Iterator[Optional[Callable[[int, int], None]]]:
    """One bar for each blob, on a terminal only."""
    bar: Any = None

    def show(done: int, size: int) -> None:
        nonlocal bar
        if bar is None or bar.length != size:
            stack.close()
            label = f"Fetching {human_bytes(size)}"
            bar = stack.enter_context(click.progressbar(length=size, label=label, file=sys.stderr))
        bar.update(done - bar.pos)
        if done == size:
            stack.close()

    with ExitStack() as stack:
        yield show if sys.stderr.isatty() else None


@click.command()
@click.argument("name", metavar="NAME[/PART]")
@click.option(
    "--engine",
    is_flag=True,
    help="Print the path of the TensorRT engine instead, and build it if necessary.",
)
@dir_option
@json_option
def path(name: str, engine: bool, directory: Path, as_json: bool) -> None:
    """Print the path of model NAME's active ONNX file, after verifying it.

    For a bundle, NAME gives the bundle's folder, and NAME/PART gives one of its parts or files.
    """
    found = Device(directory).path(name, engine=engine)
    if as_json:
        echo_json({"name": name, "path": found})
    else:
        click.echo(found)


@click.command()
@click.argument("name", required=False)
@dir_option
@json_option
@prometheus_option
def status(name: Optional[str], directory: Path, as_json: bool, prometheus: bool) -> None:
    """Show each model's active release, runtime, latency and failures."""
    if as_json and prometheus:
        raise click.UsageError("Give --json or --prometheus, not both.")
    device = Device(directory)
    statuses = [device.status(each) for each in ([name] if name else device.names())]
    if as_json:
        echo_json({"models": statuses})
    elif prometheus:
        from slimcast_client.diagnosis.metrics import device_metrics

        click.echo(device_metrics(statuses).encode(), nl=False)
    elif not statuses:
        click.echo("There are no models in this folder; `slimcast-device update` installs one.")
    else:
        echo_table([row for each in statuses for row in (("", ""), *_rows(each))][1:])


def _rows(status: Status) -> Iterator[tuple[str, object]]:
    yield status.name, status.standing
    yield "  release", title(status.release or "none", status.label)
    if status.note:
        yield "  note", status.note
    if status.variant:
        yield "  variant", status.variant
    yield from ((f"  not {each.variant}", each.cause) for each in status.passed_over)
    if status.target:
        yield "  target", status.target
    if status.channel:
        yield "  channel", f"{status.channel}, sequence {status.sequence}"
    if status.wanted and status.wanted != status.release:
        yield "  channel has", title(status.wanted, status.wanted_label)
    if status.previous:
        yield "  previous", title(status.previous, status.previous_label)
    if status.release:
        yield "  path", status.path
        yield "  saved", human_bytes(status.saved_bytes)
    for part, prepared in status.parts.items():
        yield f"  part {part}", prepared.runtime
        yield from ((f"    not {each.runtime}", each.reason) for each in prepared.skipped)
    yield from (("  file", file) for file in status.files)
    if status.release and not status.parts:
        yield "  runtime", status.runtime
        yield from ((f"  not {each.runtime}", each.reason) for each in status.skipped)
    if status.figures:
        yield from _figure_rows(status.figures, status.previous_figures)
    if check := status.frame_check:
        yield "  frames", f"{check.release} {check}"
    if status.error:
        yield "  error", status.error


def _figure_rows(now: Figures, before: Optional[Figures]) -> Iterator[tuple[str, object]]:
    if cost := now.update:
        sizes = f"{human_bytes(cost.fetched_bytes)} fetched for {human_bytes(cost.onnx_bytes)}"
        steps = (f"{step} {human_seconds(seconds)}" for step, seconds in cost.seconds.items())
        yield "  update", ", ".join([f"{sizes} of ONNX", *steps])
    for part, usage in now.parts.items():
        yield f"  calls of {part}" if part else "  calls", _calls(usage.total)
        if before and part in before.parts:
            yield "    previous", _calls(before.parts[part].total)


def _calls(tally: Tally) -> str:
    phrases = [f"{tally.calls:,}, of which {tally.errors:,} failed"]
    p50, p99 = tally.latency.quantile_ms(0.5), tally.latency.quantile_ms(0.99)
    if p50 and p99:
        phrases.append(f"p50 {human_milliseconds(p50)} ms, p99 {human_milliseconds(p99)} ms")
    if tally.decoded:
        score = f", mean score {tally.mean_score:.2f}" if tally.answers else ""
        phrases.append(f"{tally.answers_per_call:.2f} answers a call{score}")
    return "; ".join(phrases)


@click.command()
@click.argument("name")
@dir_option
@json_option
def rollback(name: str, directory: Path, as_json: bool) -> None:
    """Return model NAME to its previous release, with no download.

    The device stays there until a newer release is published, or until `update --retry`.
    """
    result = Device(directory).rollback(name)
    if as_json:
        echo_json(result)
    else:
        release = title(result.release or "", result.label)
        click.echo(printable(f"{name} is back at release {release}."))


@click.command()
@click.option(
    "--config",
    required=True,
    type=click.Path(dir_okay=False),
    help="The agent's settings, as a TOML file.",
)
def agent(config: str) -> None:
    """Keep the configured models up to date, until SIGTERM or Ctrl-C."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        from slimcast_client.agent.config import load_config
        from slimcast_client.agent.loop import Agent

        Agent(load_config(config)).run()


COMMANDS = [update, path, status, rollback, agent]
