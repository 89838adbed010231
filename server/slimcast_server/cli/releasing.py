"""`pull` and `release`."""

from __future__ import annotations

from typing import Any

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
from slimcast_server.cli.publishing import store_and_name, tidy_if_stopped


@click.command()
@store_and_name
@click.option("--trust", multiple=True, required=True, metavar="PUB", help="A publisher's key.")
@click.option("-o", "--output", type=PATH, required=True, help="The .slim file to write.")
@click.option("--channel", help="[default: stable, or with --label, any]")
@click.option("--label", help="The release with this label or id, and not the stable one.")
@secrets_option("Opens an encrypted release.")
@force_option
@json_option
@tidy_if_stopped()
def pull(as_json: bool, **options: Any) -> None:
    """Fetch the live release of model NAME, verified, as the very file that was published."""
    from slimcast_server import publishing

    pulled = publishing.pull(**options)
    if as_json:
        return echo_json(pulled)
    release = f"{title(pulled.release, pulled.label)} of {pulled.name}/{pulled.channel}"
    click.echo(printable(f"Wrote {pulled.path}: release {release}, {human_bytes(pulled.bytes)}."))


COMMANDS = [pull]
