"""The `slimcast-device` command. Its modules import the API inside each command, to start fast."""

import click

from slimcast_client.cli import checking, running, updating
from slimcast_client.system.terminal import Commands


@click.group(cls=Commands, commands=[*updating.COMMANDS, *running.COMMANDS, *checking.COMMANDS])
@click.version_option(package_name="slimcast")
def main() -> None:
    """Fetch, verify and run the models that `slimcast` has published."""
