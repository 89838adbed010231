"""`bundle`, and what `unpack` and `inspect` print for one."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import click

from slimcast_client.system import (
    echo_json,
    echo_table,
    force_option,
    human_bytes,
    json_option,
    printable,
)

if TYPE_CHECKING:
    from slimcast_server.packing import Bundled, BundleInspection, Inspection


@click.command()
@click.argument("members", nargs=-1, required=True, metavar="PART=PACKAGE... [FILE]...")
@click.option("-o", "--output", required=True, metavar="OUT.slim", help="The bundle to write.")
@force_option
@json_option
def bundle(members: tuple[str, ...], output: str, force: bool, as_json: bool) -> None:
    """Join packages and plain files into one release, which devices switch to as a whole."""
    from slimcast_server import packing

    parts: dict[str, str] = {}
    files = []
    for word in members:
        part, equals, package = word.partition("=")
        if not equals or Path(word).exists():
            files.append(word)
        elif part in parts:
            raise click.UsageError(printable(f"The part {part} is given twice."))
        else:
            parts[part] = package
    if not parts:
        raise click.UsageError("Give at least one package, as PART=A.slim.")
    bundled = packing.bundle(parts, output, files=files, force=force)
    echo_json(bundled) if as_json else echo_bundled(bundled)


def echo_bundled(bundled: Bundled) -> None:
    click.echo(printable(f"Wrote {bundled.path}: {human_bytes(bundled.bytes)}."))
    echo_table(
        (
            f"  {kind}",
            "/".join(filter(None, (each.name, each.target))),
            f"{human_bytes(each.bytes)} on a device",
        )
        for kind, listed in (("part", bundled.parts), ("file", bundled.files))
        for each in listed
    )


def echo_bundle(found: BundleInspection, echo_part: Callable[[Inspection], None]) -> None:
    is_bundle = found.parts or any("/" in name for name in found.variants)
    echo_table(
        [
            (
                "bundle" if is_bundle else "package",
                f"format version {found.format_version}",
                human_bytes(found.bytes),
            ),
            *(("part", name, human_bytes(part.bytes)) for name, part in found.parts.items()),
            *(("variant", name, human_bytes(each.bytes)) for name, each in found.variants.items()),
            *(("file", file.name, human_bytes(file.bytes)) for file in found.files),
        ]
    )
    for name, part in (found.parts | found.variants).items():
        click.echo(f"\n== {printable(name)} ==")
        echo_part(part)


COMMANDS = [bundle]
