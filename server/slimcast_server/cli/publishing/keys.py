"""`keygen` and `keys`."""

from __future__ import annotations

from typing import Any

import click

from slimcast_client.system import (
    echo_json,
    echo_table,
    json_option,
)
from slimcast_codec.releases.records import (
    short,
)
from slimcast_server.cli.publishing.options import (
    key_option,
)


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
