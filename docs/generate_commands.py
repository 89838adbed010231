"""Write docs/reference/commands.md from the two programs' own help."""

import inspect
import re
from pathlib import Path

import click

from slimcast_client.cli import main as device
from slimcast_server.cli import main as server

PAGE = Path(__file__).parent / "reference" / "commands.md"
PROGRAMS = {"slimcast": server, "slimcast-device": device}
OPENING = """\
<!-- Do not edit. Change the command's help, and run: python docs/generate_commands.py -->

# Commands

`slimcast` runs on the machine that packs and publishes, and `slimcast-device` runs on a device.
This page has the same text as each command's `--help`. Results go to standard output and progress
to standard error. The exit code is 1 for a failure, and 2 for wrong usage."""


def page():
    indexes = (index(program, group) for program, group in PROGRAMS.items())
    sections = (
        section(f"{program} {name}", command)
        for program, group in PROGRAMS.items()
        for name, command in group.commands.items()
    )
    return "\n\n".join([OPENING, *indexes, *sections]) + "\n"


def index(program, group):
    rows = (
        (f"[`{name}`](#{program}-{name})", paragraphs(command)[0])
        for name, command in group.commands.items()
    )
    return table((f"`{program}`", "what it does"), rows)


def section(title, command):
    usage = " ".join([title, *command.collect_usage_pieces(click.Context(command))])
    options = (each for each in command.params if isinstance(each, click.Option))
    listed = table(("option", "meaning", "default"), map(row, options))
    return "\n\n".join([f"## {title}", f"```\n{usage}\n```", *paragraphs(command), listed])


def paragraphs(command):
    return [prose(each) for each in inspect.cleandoc(command.help).split("\n\n")]


def row(option):
    flags = " / ".join([", ".join(option.opts), *option.secondary_opts])
    assert option.help, f"{flags} needs a help text."
    meaning, _, stated = option.help.partition("  [default: ")
    default = stated.removesuffix("]")
    if option.required:
        default = f"required, unless {option.envvar} is set" if option.envvar else "required"
    elif option.show_default:
        default = f"{option.default:g}" if isinstance(option.default, float) else option.default
    return f"`{flags}{value(option)}`", prose(meaning), prose(str(default))


def value(option):
    """Spelled here, so that the page does not change with click's version."""
    if option.is_flag:
        return ""
    if isinstance(option.type, click.Choice):
        return " " + "|".join(option.type.choices)
    return " " + (option.metavar or option.type.name.split()[0].upper())


def prose(text):
    """Put the text on one line, and set its options as code unless they already are."""
    code_or_option = r"`[^`]*`|(--[a-z][a-z0-9-]*)"
    return re.sub(code_or_option, lambda m: f"`{m[1]}`" if m[1] else m[0], " ".join(text.split()))


def table(heading, rows):
    lines = [heading, ["---"] * len(heading), *rows]
    escaped = (" | ".join(cell.replace("|", r"\|") for cell in line) for line in lines)
    return "\n".join(f"| {line} |" for line in escaped)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
