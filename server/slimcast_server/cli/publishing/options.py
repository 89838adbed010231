"""The arguments and options that the commands of a store share."""

from __future__ import annotations

from collections.abc import Callable

import click

from slimcast_client.system import (
    json_option,
    secrets_option,
)
from slimcast_codec.releases.records import (
    DEFAULT_CHANNEL,
)

Command = Callable[..., None]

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
