"""What both commands share: exit codes, one-sentence failures and output that stays text."""

from __future__ import annotations

import json
import logging
from contextlib import contextmanager
from typing import Any, Callable, Iterable, Iterator, Sequence

import click
import msgspec

from slimcast_codec.errors import SlimcastError
from slimcast_codec.memory import OUT_OF_MEMORY
from slimcast_codec.redaction import redacted, refuse_private_key

Command = Callable[..., None]

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
prometheus_option = click.option("--prometheus", is_flag=True, help="Print Prometheus metrics.")
force_option = click.option(
    "--force", is_flag=True, help="Overwrite the output even if it is a different kind of file."
)


def secrets_option(purpose: str) -> Callable[[Command], Command]:
    text = f"{purpose} May be repeated."
    return click.option("--secret", "secrets", multiple=True, metavar="FILE", help=text)


class Commands(click.Group):
    """A group of commands that log to stderr, and fail with one sentence and exit code 1."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _one_sentence():
            refuse_private_key(" ".join(args))  # a shell splits an unquoted key into words
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        handler = logging.StreamHandler()
        handler.setFormatter(_PrintableFormatter())
        loggers = [logging.getLogger(name) for name in ("slimcast_client", "slimcast_server")]
        for logger in loggers:
            logger.addHandler(handler)
            logger.setLevel(logging.INFO)
        try:
            with _one_sentence():
                return super().invoke(ctx)
        finally:
            for logger in loggers:
                logger.removeHandler(handler)


@contextmanager
def _one_sentence() -> Iterator[None]:
    """Turn the block's expected failures into errors that click prints, with no secret in them."""
    try:
        yield
    except SlimcastError as error:
        raise click.ClickException(printable(str(error))) from error
    except BrokenPipeError:
        raise  # click ends quietly when the reader has gone
    except OSError as error:
        where = f": {error.filename}" if error.filename else ""
        raise click.ClickException(printable(f"{error.strerror or error}{where}.")) from error
    except click.UsageError as error:
        message = error.format_message()
        if redacted(message) == message:
            raise
        raise click.UsageError(redacted(message), error.ctx) from None
    except click.ClickException:
        raise
    except Exception as error:
        if not (isinstance(error, MemoryError) or OUT_OF_MEMORY.search(str(error))):
            raise
        raise click.ClickException("Memory ran out; free some, and run it again.") from error


class _PrintableFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(record.message)


def printable(text: str) -> str:
    """Hide secrets, and escape whatever a terminal would obey rather than show."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in redacted(text))


def echo_json(result: object) -> None:
    """Print dataclasses, structs and plain values. Paths become strings."""
    plain = msgspec.to_builtins(result, enc_hook=str)
    try:  # `json` escapes all that a terminal might obey, but is ten times slower if it indents
        click.echo(msgspec.json.format(json.dumps(plain), indent=2))
    except msgspec.DecodeError:  # at a NaN, an infinity or half a surrogate pair
        click.echo(json.dumps(plain, indent=2))


def echo_table(rows: Iterable[Sequence[object]]) -> None:
    """Print rows of equal length in aligned columns."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    for row in cells:
        click.echo("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip())


def human_bytes(count: float) -> str:
    """Decimal units, as networks are billed: 1 MB is 1,000,000 bytes."""
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if abs(count) >= size:
            return f"{count / size:.2f} {unit}"
    return f"{count:.0f} B"


def human_milliseconds(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def human_seconds(seconds: float) -> str:
    if abs(seconds) >= 120:
        return f"{seconds / 60:,.{1 if abs(seconds) < 60_000 else 0}f} min"
    return f"{seconds:.{2 if abs(seconds) < 10 else 1}f} s"
